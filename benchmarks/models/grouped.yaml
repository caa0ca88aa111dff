model:
  input: [3, 32, 32]
  layers:
    - conv2d: {filters: 64, kernel: 3, stride: 2, padding: 1, activation: gelu}
    - residual:
        repeat: 2
        layers:
          - conv2d: {filters: 64, groups: 8, padding: 1, activation: relu}
          - conv2d: {filters: 64, kernel: 1}
    - avgpool2d: 4
    - flatten
    - dense: 10
train: {batch_size: 32}
