name: orders
seed: 0
data: {source: csv, path: ../orders.csv, validation: 0.15, normalize: true, encoding: cp1252}
model:
  layers:
  - {dense: 4}
  - tanh
  - {dense: 3}
train:
  optimizer:
    sgd: {weight_decay: 0.0, momentum: 0.0, nesterov: false}
  lr: 0.1
  schedule:
    constant: {warmup: 0}
  loss:
    cross_entropy: {target: label, weight: 1.0, label_smoothing: 0.0}
  batch_size: 16
  epochs: 2
  precision: fp32
