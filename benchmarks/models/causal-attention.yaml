model:
  input: [64]
  blocks:
    attention:
      layers:
        - layernorm: {name: x}
        - dense: 384
        - slice: {axis: -1, outputs: [query, key, value]}
        - matmul: {from: [query, key], transpose_b: true, coeff: 0.088}
        - softmax: {causal: true, name: weights}
        - matmul: {from: [weights, value]}
        - dense: 128
    transformer:
      layers:
        - residual: [attention, dropout: 0.1]
        - residual: [layernorm, dense: {units: 512, activation: gelu}, dense: 128]
  layers: [embedding: {dim: 128, vocab: 500}, positions, transformer: {repeat: 2}, layernorm, dense: 500]
train: {batch_size: 32}
