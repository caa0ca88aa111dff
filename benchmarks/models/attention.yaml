extends: attention
model: {input: [1, 28, 28]}
