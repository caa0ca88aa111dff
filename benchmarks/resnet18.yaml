# ResNet-18 on 112x112 images: a typical imported model, whose weights far exceed the CPU cache.
model:
  input: [3, 112, 112]
  blocks:
    pair:
      args: {filters: null, stride: 1}
      layers:
        - conv2d: {filters: $filters, kernel: 3, stride: $stride, padding: 1, activation: relu}
        - conv2d: {filters: $filters, kernel: 3, padding: 1}
    same:
      args: {filters: null}
      layers: [residual: [pair: $filters], relu]
    down:
      args: {filters: null}
      layers:
        - residual:
            layers: [pair: {filters: $filters, stride: 2}]
            shortcut: [conv2d: {filters: $filters, kernel: 1, stride: 2}]
        - relu
        - same: $filters
  layers:
    - conv2d: {filters: 64, kernel: 7, stride: 2, padding: 3, activation: relu}
    - maxpool2d: {kernel: 3, stride: 2, padding: 1}
    - same: {filters: 64, repeat: 2}
    - down: 128
    - down: 256
    - down: 512
    - globalavgpool
    - dense: 1000
