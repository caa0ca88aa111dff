model:
  input: [300]
  layers:
    - sequential: {repeat: 3, layers: [dense: 1000, batchnorm, relu, dropout: 0.2]}
    - dense: 30
train: {batch_size: 1024}
