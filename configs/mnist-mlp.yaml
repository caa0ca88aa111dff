# A multilayer perceptron: three dense layers on the flattened pixels.
data: {source: mnist}
model:
  layers:
    - flatten
    - dense: {units: 256, activation: relu}
    - dense: {units: 128, activation: relu}
    - dense: 10                       # outputs logits; cross_entropy applies the softmax
train: {optimizer: adam, lr: 2e-3, schedule: cosine, batch_size: 128, epochs: 10}
