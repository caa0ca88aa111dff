model:
  input: [13]
  layers: [dense: {units: 32, activation: tanh, repeat: 2}, dense: 3]
train: {batch_size: 1}
