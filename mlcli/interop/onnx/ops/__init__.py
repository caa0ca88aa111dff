"""Export and import functions, in one module per family of layers. Importing this package registers all of them.

`write_*` functions export a layer (see `writes`), and `read_*` functions import an operator (see `register_reader`).
"""

from mlcli.interop.onnx.ops import (
    activations,
    arithmetic,
    convolution,
    embedding,
    linear,
    normalization,
    pooling,
    recurrent,
    reductions,
    reshaping,
    slicing,
)

__all__ = [
    "activations",
    "arithmetic",
    "convolution",
    "embedding",
    "linear",
    "normalization",
    "pooling",
    "recurrent",
    "reductions",
    "reshaping",
    "slicing",
]
