# A small convolutional network for handwritten digits. MNIST is included with mlcli.
name: mnist
seed: 0
data: {source: mnist}
model:
  layers:
    - conv2d: {filters: 64, kernel: 5, activation: relu}
    - maxpool2d: 2
    - flatten
    - dense: {units: 20, activation: relu}
    - dropout: 0.2
    - dense: {units: 10, activation: softmax}
train:
  optimizer: adam
  lr: 1e-3
  schedule: {constant: {warmup: 40}}  # without warmup, Adam's first steps leave dead ReLUs among the 20 units
  loss: cross_entropy
  batch_size: 625
  epochs: 5
