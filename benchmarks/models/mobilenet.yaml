model:
  input: [3, 32, 32]
  blocks:
    separable:
      args: {channels: null, filters: null, stride: 1}
      layers:
        - conv2d: {filters: $channels, groups: $channels, stride: $stride, padding: 1, bias: false}
        - batchnorm
        - relu
        - conv2d: {filters: $filters, kernel: 1, bias: false}
        - batchnorm
        - relu
  layers:
    - conv2d: {filters: 24, padding: 1, activation: relu}
    - separable: {channels: 24, filters: 48, stride: 2}
    - separable: {channels: 48, filters: 48}
    - separable: {channels: 48, filters: 96, stride: 2}
    - separable: {channels: 96, filters: 96}
    - globalavgpool
    - dense: 10
train: {batch_size: 64}
