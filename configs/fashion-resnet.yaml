# A small ResNet, built from nested blocks. Fashion-MNIST is downloaded on first use.
data: {source: fashion-mnist}
model:
  input: [1, 28, 28]
  blocks:
    conv:                             # a convolution followed by batch normalization
      args: {filters: null, kernel: 3, stride: 1, padding: 1}
      layers:
        - conv2d: {filters: $filters, kernel: $kernel, stride: $stride, padding: $padding, bias: false}
        - batchnorm
    basic:
      args: {filters: null, stride: 1, shortcut: []}
      layers:
        - residual:
            layers:
              - conv: {filters: $filters, stride: $stride}
              - relu
              - conv: $filters
            shortcut: $shortcut       # an empty list is the identity shortcut
        - relu
    down:                             # halves the height and width, with a strided 1x1 projection shortcut
      args: {filters: null}
      layers:
        - basic:
            filters: $filters
            stride: 2
            shortcut: [conv: {filters: $filters, kernel: 1, stride: 2, padding: 0}]
  layers:
    - conv: 16
    - relu
    - basic: 16
    - down: 32
    - down: 64
    - globalavgpool
    - dense: 10
train:
  optimizer: {adamw: {weight_decay: 0.05}}
  lr: 1e-2
  schedule: one_cycle
  loss: {cross_entropy: {label_smoothing: 0.1}}
  batch_size: 128
  epochs: 5
