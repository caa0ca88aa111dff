name: text
seed: 0
data: {source: text, path: ../corpus.txt, validation: 0.15, normalize: true, length: 12}
model:
  layers:
  - {embedding: 4}
  - {lstm: 5}
  - {dense: vocab}
train:
  optimizer:
    adamw:
      weight_decay: 0.01
      betas: [0.9, 0.999]
      eps: 1.0e-08
  lr: 0.02
  schedule:
    constant: {warmup: 0}
  loss:
    cross_entropy: {target: label, weight: 1.0, label_smoothing: 0.0}
  batch_size: 16
  epochs: 2
  precision: fp32
