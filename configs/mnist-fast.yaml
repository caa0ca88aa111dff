# Over 99% test accuracy in one epoch, with batch normalization, a high one-cycle learning rate and label smoothing.
data: {source: mnist, validation: 0}  # a single epoch needs no checkpoint selection
model:
  blocks:
    stage:
      args: {filters: null, kernel: 3}
      layers:
        - conv2d: {filters: $filters, kernel: $kernel, bias: false}
        - maxpool2d: 2                # pooling before batchnorm leaves a quarter of the values to normalize
        - batchnorm
        - relu
  layers:
    - stage: {filters: 16, kernel: 5}
    - stage: 32
    - flatten
    - dense: {units: 128, bias: false}
    - batchnorm
    - relu
    - dense: 10
train:
  optimizer: adam
  lr: 1e-2
  schedule: one_cycle
  loss: {cross_entropy: {label_smoothing: 0.1}}
  batch_size: 128
  epochs: 1
