# A character-level LSTM for Tang poems in the four regular forms. The corpus is downloaded on first use.
data: {source: tang, regular: true}
model:
  layers:
    - embedding: {dim: 256, name: characters}
    - dropout: 0.1
    - lstm: 256
    - dropout: 0.1
    - lstm: 256
    - dropout: 0.1
    - dense: {units: vocab, tie: characters, activation: softmax}
train:
  optimizer: {adamw: {weight_decay: 0.05}}
  lr: 6e-3
  schedule: one_cycle
  clip_norm: 1
  batch_size: 64                      # batches are bucketed by poem length
  epochs: 8
