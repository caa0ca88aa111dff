model:
  input: [48]
  layers:
    - embedding: {dim: 256, vocab: 6000}
    - lstm: {units: 256, repeat: 2}
    - dense: 6000
train: {batch_size: 64}
