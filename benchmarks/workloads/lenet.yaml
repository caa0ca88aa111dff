extends: lenet
model: {input: [1, 28, 28]}
