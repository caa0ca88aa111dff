name: poet
seed: 0
data: {source: tang, validation: 0.05, normalize: true, regular: true, extra: true}
model:
  layers:
  - embedding:
      dim: 328
      name: characters
      init: {normal: 0.05}
  - layernorm
  - {dropout: 0.1}
  - residual:
      repeat: 2
      layers:
      - {lstm: 328}
      - layernorm
      - {dropout: 0.15}
  - {dense: 328}
  - layernorm
  - dense: {units: vocab, tie: characters, activation: softmax}
train:
  optimizer:
    adamw:
      weight_decay: 0.1
      betas: [0.9, 0.99]
      eps: 1.0e-08
  lr: 0.005
  schedule:
    one_cycle: {warmup: 0.1, initial: 0.04, final: 4.0e-06}
  loss:
    cross_entropy: {target: label, weight: 1.0, label_smoothing: 0.0}
  batch_size: 64
  epochs: 7
  clip_norm: 1.0
  precision: bf16
