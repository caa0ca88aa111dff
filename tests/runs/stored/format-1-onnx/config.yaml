name: net
seed: 0
data:
  source: images
  size: [6, 6]
  channels: 3
  path: data
model:
  input: [3, 6, 6]
  layers:
  - conv2d: {filters: 2, kernel: 3, activation: relu, name: conv}
  - flatten
  - dense: {units: 2, name: head}
train: {loss: cross_entropy}
