# The shipped model of `mlcli poem`: a wider version of the poem config, also trained on the irregular poems.
# The width is chosen so that the float16 weights stay under 8 MB.
extends: poem
data: {extra: true}
model:
  layers:
    - embedding: {dim: 328, name: characters, init: {normal: 0.05}}
    - layernorm
    - dropout: 0.1
    - residual:
        repeat: 2
        layers: [lstm: 328, layernorm, dropout: 0.15]
    - dense: 328
    - layernorm
    - dense: {units: vocab, tie: characters, activation: softmax}
train:
  optimizer: {adamw: {weight_decay: 0.1, betas: [0.9, 0.99]}}
  lr: 5e-3
  schedule: {one_cycle: {warmup: 0.1}}
  precision: bf16
  epochs: 7
