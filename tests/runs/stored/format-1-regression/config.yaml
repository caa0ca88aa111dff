name: regression
seed: 0
data:
  source: csv
  path: ../homes.csv
  validation: 0.2
  normalize: true
  label: [price]
model:
  layers:
  - {dense: 4}
  - relu
  - {dense: 1}
train:
  optimizer:
    sgd: {weight_decay: 0.01, momentum: 0.9, nesterov: false}
  lr: 0.02
  schedule:
    constant: {warmup: 0}
  loss:
    mse: {target: label, weight: 1.0}
  metrics: [mae, mse]
  batch_size: 12
  epochs: 2
  clip_norm: 1.0
  precision: fp32
  early_stopping: {patience: 3}
