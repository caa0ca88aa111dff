extends: autoencoder
model: {input: [1, 28, 28]}
