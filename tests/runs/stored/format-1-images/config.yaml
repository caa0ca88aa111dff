name: images
seed: 0
data: {source: images, path: ../stripes, validation: 0.2, normalize: true}
model:
  layers:
  - conv2d: {filters: 3, kernel: 3, bias: false}
  - batchnorm
  - relu
  - {maxpool2d: 2}
  - flatten
  - {dropout: 0.25}
  - {dense: 2}
train:
  optimizer:
    adam:
      weight_decay: 0.0
      betas: [0.9, 0.999]
      eps: 1.0e-08
  lr: 0.02
  schedule:
    cosine: {warmup: 0, final: 0.0}
  loss:
    cross_entropy: {target: label, weight: 1.0, label_smoothing: 0.0}
  batch_size: 4
  epochs: 3
  precision: fp32
