extends: mnist
model: {input: [1, 28, 28]}
