model:
  input: [100, 20]
  layers: [gru: 96, gru: {units: 96, sequences: false}, dense: 5]
train: {batch_size: 32}
