# The poem model with causal self-attention instead of LSTMs: no position attends to a later one.
extends: poem
model:
  blocks:
    attention:
      layers:
        - layernorm
        - dense: 576
        - slice: {axis: -1, outputs: [query, key, value]}
        - matmul: {from: [query, key], transpose_b: true, coeff: 0.072}   # 1 / sqrt(192)
        - softmax: {causal: true, name: weights}
        - matmul: {from: [weights, value]}
        - dense: 192
    transformer:
      layers:
        - residual: [attention, dropout: 0.1]
        - residual: [layernorm, dense: {units: 512, activation: gelu}, dense: 192, dropout: 0.1]
  layers:
    - embedding: {dim: 192, name: characters, init: {normal: 0.05}}
    - positions
    - transformer: {repeat: 3}
    - layernorm
    - dense: {units: vocab, tie: characters, activation: softmax}
train: {lr: 3e-3, epochs: 4}
