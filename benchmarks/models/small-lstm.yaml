model:
  input: [30, 8]
  layers: [lstm: {units: 50, sequences: false}, dense: 1]
train: {batch_size: 8, loss: mse}
