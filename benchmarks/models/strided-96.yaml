model:
  input: [3, 96, 96]
  layers:
    - conv2d: {filters: 32, kernel: 7, stride: 2, padding: 3, activation: relu}
    - maxpool2d: {kernel: 3, stride: 2, padding: 1}
    - conv2d: {filters: 64, kernel: 3, padding: 1, activation: relu}
    - conv2d: {filters: 96, kernel: 3, stride: 2, padding: 1, activation: relu}
    - conv2d: {filters: 96, kernel: 3, dilation: 2, padding: 2, activation: relu}
    - globalavgpool
    - dense: 10
train: {batch_size: 16}
