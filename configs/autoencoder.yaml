# A convolutional autoencoder with a 32-dimensional latent vector. The loss compares the reconstruction with the input.
data: {source: mnist, normalize: false}   # keeps pixels in [0, 1], the range of the sigmoid output
model:
  layers:
    - sequential:
        name: encoder
        layers:
          - conv2d: {filters: 16, kernel: 4, stride: 2, padding: 1, activation: relu}
          - conv2d: {filters: 32, kernel: 4, stride: 2, padding: 1, activation: relu}
          - flatten
          - dense: 32
    - sequential:
        name: decoder
        layers:
          - dense: {units: 1568, activation: relu}
          - reshape: [32, 7, 7]
          - deconv2d: {filters: 16, kernel: 4, stride: 2, padding: 1, activation: relu}
          - deconv2d: {filters: 1, kernel: 4, stride: 2, padding: 1, activation: sigmoid}
train:
  lr: 5e-3
  schedule: one_cycle
  loss: {bce: {target: input}}
  metrics: [mse]
  batch_size: 128
  epochs: 3
