# Caffe's variant of LeNet: two convolutions with pooling, then two dense layers.
data: {source: mnist}
model:
  layers:
    - conv2d: {filters: 20, kernel: 5}
    - maxpool2d: 2
    - conv2d: {filters: 50, kernel: 5}
    - maxpool2d: 2
    - flatten
    - dense: {units: 500, activation: relu}
    - dense: {units: 10, name: head}  # named for use in overrides: model.layers.head.units=26
train: {optimizer: adam, lr: 2e-3, schedule: one_cycle, batch_size: 64, epochs: 4}
