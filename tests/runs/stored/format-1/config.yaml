name: format-1
seed: 0
data: {source: csv, path: ../table.csv, validation: 0.2, normalize: true}
model:
  layers:
  - {dense: 3}
  - batchnorm
  - relu
  - {dense: 2}
train:
  optimizer:
    adam:
      weight_decay: 0.0
      betas: [0.9, 0.999]
      eps: 1.0e-08
  lr: 0.05
  schedule:
    constant: {warmup: 0}
  loss:
    cross_entropy: {target: label, weight: 1.0, label_smoothing: 0.0}
  batch_size: 16
  epochs: 3
  precision: fp32
