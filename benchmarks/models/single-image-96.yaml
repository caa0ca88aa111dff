extends: strided-96.yaml
train: {batch_size: 1}
