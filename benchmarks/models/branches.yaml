extends: branches
model: {input: [1, 28, 28]}
