# A small vision transformer that splits a digit into 16 patches. Self-attention is built from matmul layers.
data: {source: mnist}
model:
  blocks:
    heads:                            # (N, 16, 64) to (N, 4 heads, 16, 16)
      layers:
        - dense: 64
        - reshape: [16, 4, 16]
        - transpose: [0, 2, 1, 3]
    attention:
      layers:
        - layernorm: {name: x}
        - heads: {from: x, name: query}
        - heads: {from: x, name: key}
        - heads: {from: x, name: value}
        - matmul: {from: [query, key], transpose_b: true, coeff: 0.25}   # 1 / sqrt(head size 16)
        - softmax: {name: weights}
        - matmul: {from: [weights, value]}
        - transpose: [0, 2, 1, 3]
        - reshape: [16, 64]
        - dense: 64
    transformer:
      layers:
        - residual: [attention]
        - residual: [layernorm, {dense: {units: 128, activation: gelu}}, {dense: 64}]
  layers:
    - conv2d: {filters: 64, kernel: 7, stride: 7}   # embeds each 7x7 patch
    - reshape: [64, 16]
    - transpose: [0, 2, 1]                          # a sequence: (N, 16 patches, 64)
    - positions
    - transformer: {repeat: 2}
    - layernorm
    - flatten
    - dense: 10
train: {optimizer: adamw, lr: 3e-3, schedule: one_cycle, clip_norm: 1, batch_size: 128, epochs: 3}
