model:
  input: [3, 31, 29]
  layers:
    - conv2d: {filters: 13, kernel: 5, activation: relu}
    - conv2d: {filters: 27, kernel: 3, padding: 1, activation: relu}
    - maxpool2d: {kernel: 3, stride: 2}
    - conv2d: {filters: 41, kernel: 3, activation: leaky_relu}
    - flatten
    - dense: {units: 77, activation: tanh}
    - dense: 7
train: {batch_size: 50}
