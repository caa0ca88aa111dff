"""Convolution of (N, H, W, C) images with (KH, KW, C / groups, F) weights.

`dispatch` converts operands to that layout, `fused` tiles the output and fuses the neighboring operations, and
`direct`, `winograd` or `depthwise` plans the kernel calls of each tile.
"""
