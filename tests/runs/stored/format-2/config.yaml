name: copies
seed: 0
data: {source: npz, path: ../copies.npz, validation: 0.15, normalize: true}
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
