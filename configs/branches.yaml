# A branching graph: it splits the channels, gates one half with the other, and concatenates two parallel convolutions.
data: {source: mnist}
model:
  layers:
    - conv2d: {filters: 32, kernel: 5}
    - maxpool2d: 2
    - slice: {parts: 2, outputs: [value, gate]}
    - sigmoid: {from: gate, name: open}
    - eltwise: {op: prod, from: [value, open], name: gated}
    - conv2d: {from: gated, name: narrow, filters: 16, kernel: 3, padding: same, activation: relu}
    - conv2d: {from: gated, name: wide, filters: 16, kernel: 3, dilation: 2, padding: same, activation: relu}
    - concat: {from: [narrow, wide]}
    - maxpool2d: 2
    - flatten
    - dropout: 0.2
    - dense: 10
train: {lr: 1e-2, schedule: one_cycle, batch_size: 128, epochs: 3}
