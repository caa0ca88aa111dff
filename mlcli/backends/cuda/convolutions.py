"""A convolution with its pooling and elementwise layers, in fewer kernels than the separate layers launch."""

from typing import Any

import numpy as np

from mlcli.backends.base import Backend, LazyMap
from mlcli.backends.window import Window
from mlcli.utils.shapes import Array


class CudaConvolutions:
    """Implements `FusedConvolutions`. The bias is added in the epilogue, after pooling has shrunk the output."""

    def __init__(self, ops: Backend) -> None:
        self._ops = ops

    def forward(
        self,
        x: Array,
        weight: Array,
        bias: Array | None,
        window: Window,
        pool: Window | None,
        epilogue: LazyMap | None,
        return_indices: bool,
    ) -> tuple[Array, Any]:
        ops = self._ops
        y = ops.conv2d(x, weight, None, window)
        argmax_indices = None
        if pool:
            y, argmax_indices = ops.max_pool(y, pool, return_indices)
        function, operands = epilogue or LazyMap(lambda y: y, ())
        if bias is not None:
            ops.map(lambda y, bias, *others: function(y + bias, *others), y, bias[:, None, None], *operands, out=y)
        elif epilogue:
            ops.map(function, y, *operands, out=y)
        return y, argmax_indices

    def backward(
        self,
        x: Array,
        weight: Array,
        window: Window,
        pool: Window | None,
        argmax_indices: Any,
        dy: Array | LazyMap,
        dweight: Array | None,
        dbias: Array | None,
        needs_dx: bool,
        dx_addend: Array | None = None,
    ) -> Array | None:
        ops = self._ops
        if isinstance(dy, LazyMap):
            dy = ops.map(dy.function, *dy.operands)
        if dbias is not None:
            ops.sum(dy, [0, 2, 3], out=dbias)
        if pool:
            dy = ops.max_pool_gradient(dy, argmax_indices, pool, window.compute_output_size(*x.shape[2:]))
        if dweight is not None:
            ops.conv2d_weight_gradient(x, dy, window, dweight)
        if not needs_dx:
            return None
        dx = ops.conv2d_input_gradient(dy, weight, window, x.shape[2:])
        return dx if dx_addend is None else ops.map(np.add, dx, dx_addend)
