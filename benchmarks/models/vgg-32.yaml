model:
  input: [3, 32, 32]
  blocks:
    stage:
      args: {filters: null}
      layers:
        - sequential: {repeat: 2, layers: [conv2d: {filters: $filters, padding: 1, bias: false}, batchnorm, relu]}
        - maxpool2d: 2
  layers: [stage: 32, stage: 64, stage: 128, flatten, dropout: 0.3, dense: 10]
train: {batch_size: 64}
