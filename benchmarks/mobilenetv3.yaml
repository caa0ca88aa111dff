# MobileNetV3-Large as it is imported, with batchnorm folded into the convolutions.
model:
  input: [3, 224, 224]
  blocks:
    squeeze_excite:
      args: {channels: null, squeezed: null}
      layers:
        - globalavgpool: {from: input}
        - dense: {units: $squeezed, activation: relu}
        - dense: $channels
        - power: {scale: 0.16666667, shift: 0.5}
        - clip: {min: 0, max: 1, name: gate}
        - scale: {from: [input, gate], axis: 0}
    bottleneck:
      args: {expanded: null, filters: null, stride: 1, activation: hardswish}
      layers:
        - conv2d: {filters: $expanded, kernel: 1, activation: $activation}
        - conv2d: {filters: $expanded, groups: $expanded, stride: $stride, padding: 1, activation: $activation}
        - conv2d: {filters: $filters, kernel: 1}
    gated_bottleneck:
      args: {expanded: null, squeezed: null, filters: null, kernel: 5, padding: 2, stride: 1, activation: hardswish}
      layers:
        - conv2d: {filters: $expanded, kernel: 1, activation: $activation}
        - conv2d:
            {filters: $expanded, groups: $expanded, kernel: $kernel, stride: $stride, padding: $padding, activation: $activation}
        - squeeze_excite: {channels: $expanded, squeezed: $squeezed}
        - conv2d: {filters: $filters, kernel: 1}
  layers:
    - conv2d: {filters: 16, stride: 2, padding: 1, activation: hardswish}
    - residual:
        - conv2d: {filters: 16, groups: 16, padding: 1, activation: relu}
        - conv2d: {filters: 16, kernel: 1}
    - bottleneck: {expanded: 64, filters: 24, stride: 2, activation: relu}
    - residual: [bottleneck: {expanded: 72, filters: 24, activation: relu}]
    - gated_bottleneck: {expanded: 72, squeezed: 24, filters: 40, stride: 2, activation: relu}
    - residual: {layers: [gated_bottleneck: {expanded: 120, squeezed: 32, filters: 40, activation: relu}], repeat: 2}
    - bottleneck: {expanded: 240, filters: 80, stride: 2}
    - residual: [bottleneck: {expanded: 200, filters: 80}]
    - residual: {layers: [bottleneck: {expanded: 184, filters: 80}], repeat: 2}
    - gated_bottleneck: {expanded: 480, squeezed: 120, filters: 112, kernel: 3, padding: 1}
    - residual: [gated_bottleneck: {expanded: 672, squeezed: 168, filters: 112, kernel: 3, padding: 1}]
    - gated_bottleneck: {expanded: 672, squeezed: 168, filters: 160, stride: 2}
    - residual: {layers: [gated_bottleneck: {expanded: 960, squeezed: 240, filters: 160}], repeat: 2}
    - conv2d: {filters: 960, kernel: 1, activation: hardswish}
    - globalavgpool
    - dense: {units: 1280, activation: hardswish}
    - dense: 1000
