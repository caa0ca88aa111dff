extends: fashion-resnet
train: {optimizer: adam, lr: 1e-3, loss: cross_entropy}
