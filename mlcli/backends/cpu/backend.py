"""The optimized CPU backend. Each method converts its operands to the layout of a planner in `ops`, and runs it."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from mlcli.backends.base import Backend, ElementwiseFunction, Precision, Reduction
from mlcli.backends.codegen.tracer import UntraceableError
from mlcli.backends.cpu.jit import target
from mlcli.backends.cpu.ops.convolution.dispatch import CpuConvolutions
from mlcli.backends.cpu.ops.elementwise import make_contiguous, run_copy, run_map, run_reduce
from mlcli.backends.cpu.ops.loop import run_loop
from mlcli.backends.cpu.ops.matmul import PrepackedMatrix, run_matmul, run_prepack, run_prepacked_matmul
from mlcli.backends.cpu.ops.pooling import run_max_pool, run_max_pool_backward
from mlcli.backends.cpu.ops.rowwise import run_cross_entropy, run_gather_rows, run_scatter_add_rows
from mlcli.backends.cpu.ops.strides import has_contiguous_rows
from mlcli.backends.cpu.runtime.arena import BufferPool, allocate_aligned
from mlcli.backends.cpu.runtime.capture import CapturedFunction
from mlcli.backends.cpu.runtime.runtime import CpuRuntime
from mlcli.backends.cpu.runtime.thread_pool import get_thread_pool
from mlcli.backends.numpy.backend import NumpyBackend
from mlcli.backends.window import Pair, Window
from mlcli.utils.shapes import CHANNELS_FIRST, CHANNELS_LAST, Array, Shape

_MIN_POOLED_RESULT_BYTES = 1 << 20


class CpuBackend(Backend):
    """Runs operations with JIT-compiled SIMD kernels on a thread pool. See `Backend` for the methods.

    Args:
        threads: The maximum number of threads for one operation.
        use_winograd: Forces Winograd convolution on or off where it is applicable. If None, a cost model decides.

    Raises:
        ImportError: If Numba is not installed, or is disabled while the kernel cache is empty.
    """

    name = "cpu"
    dtype = np.dtype(np.float32)
    has_bf16 = target.HAS_BF16
    convolutions: CpuConvolutions

    def __init__(self, threads: int, use_winograd: bool | None = None) -> None:
        self.threads = threads
        self._runtime = CpuRuntime(threads)
        self._result_pool = BufferPool()
        self.convolutions = CpuConvolutions(self._runtime, use_winograd)
        get_thread_pool()  # loads the first kernels, so that a missing compiler fails here and not in an operation

    def describe(self) -> dict[str, str | int]:
        return super().describe() | {"cpu": target.CPU_NAME, "lanes": target.LANES}

    # Memory

    def empty(self, shape: Shape, order: Sequence[int] | None = None) -> Array:
        return self._runtime.empty(shape, order)

    def persistent(self, shape: Shape, dtype: npt.DTypeLike | None = None) -> Array:
        element_type = np.dtype(dtype or self.dtype)
        array = allocate_aligned(math.prod(shape) * element_type.itemsize).view(element_type).reshape(shape)
        array[...] = 0
        return array

    def to_numpy(self, array: Array) -> np.ndarray:
        if array.nbytes < _MIN_POOLED_RESULT_BYTES:
            return super().to_numpy(array)
        result = self._result_pool.allocate(array.nbytes).view(array.dtype).reshape(array.shape)
        return self.copy(array, result)

    # Execution

    @contextlib.contextmanager
    def use_precision(self, name: Precision) -> Iterator[None]:
        previous = self._runtime.use_bf16
        self._runtime.use_bf16 = name == "bf16" and self.has_bf16
        try:
            yield
        finally:
            self._runtime.use_bf16 = previous

    def capture[Result](
        self, function: Callable[[], Result], separate_arena: bool = False, inference_only: bool = False
    ) -> Callable[[], Result]:
        return CapturedFunction(self._runtime, function, separate_arena, inference_only)

    def invalidate_weight_cache(self, weights: Array) -> None:
        self._runtime.mark_constant(weights)
        self._runtime.invalidate_weight_cache()

    def python(self, function: Callable[[], tuple[Array | None, ...]]) -> tuple[Array | None, ...]:
        return self._runtime.run_python(function)

    def loop(self, body: Callable[..., None], *sequences: Array, reverse: bool = False) -> None:
        run_loop(self._runtime, body, [sequence[::-1] if reverse else sequence for sequence in sequences])

    # Elementwise operations and reductions

    def map(self, function: ElementwiseFunction, *operands: Array, out: Array | tuple[Array | None, ...] = None) -> Any:
        try:
            return run_map(self._runtime, function, operands, out)
        except UntraceableError:
            if self._runtime.is_recording():  # a replay would skip the NumPy fallback
                raise
            return NumpyBackend().map(function, *operands, out=out)  # a user's layer may use any NumPy function

    def reduce(self, reduction: Reduction, function: ElementwiseFunction, *operands: Array, axes: Sequence[int]) -> Any:
        return run_reduce(self._runtime, reduction, function, operands, axes)

    def copy(self, source: Array, out: Array) -> Array:
        return run_copy(self._runtime, source, out)

    def reshape(self, array: Array, shape: Shape) -> Array:
        try:
            return array.reshape(shape, copy=False)
        except ValueError:  # the copy must be a kernel call, so that a replay repeats it
            return self.copy(array, self.empty(array.shape)).reshape(shape)

    # Matrix multiplication and convolution

    def matmul(self, a: Array, b: Array, bias: Array = None, out: Array = None) -> Array:
        out = self._allocate_matmul_output(a, b, out)
        if bias is not None:
            bias = self._make_contiguous(bias)
        # The GEMM kernel writes contiguous rows.
        if has_contiguous_rows(out) and isinstance(b, PrepackedMatrix):
            run_prepacked_matmul(self._runtime, a, b, bias, out)
        elif has_contiguous_rows(out):
            run_matmul(self._runtime, a, b, bias, out)
        elif bias is None and isinstance(b, np.ndarray) and has_contiguous_rows(out.mT):
            run_matmul(self._runtime, b.mT, a.mT, None, out.mT)  # Cᵀ = Bᵀ · Aᵀ
        else:
            self.copy(self.matmul(a, b, bias), out)
        return out

    def pack_matrix(self, b: Array) -> Any:
        return self._runtime.memoize("prepacked", b, lambda: run_prepack(self._runtime, b))

    def conv2d(self, x: Array, weight: Array, bias: Array | None, window: Window) -> Array:
        y, _ = self.convolutions.forward(x, weight, bias, window)
        return y

    def conv2d_input_gradient(self, dy: Array, weight: Array, window: Window, size: Pair) -> Array:
        input_shape = (len(dy), weight.shape[1] * window.groups, *size)
        placeholder_x = np.broadcast_to(np.float32(0), input_shape)  # only its shape is read
        return self.convolutions.backward(placeholder_x, weight, window, None, None, dy, None, None, needs_dx=True)

    def conv2d_weight_gradient(self, x: Array, dy: Array, window: Window, out: Array) -> None:
        placeholder_weight = out  # only its shape is read
        self.convolutions.backward(x, placeholder_weight, window, None, None, dy, out, None, needs_dx=False)

    # Pooling, indexing and loss

    def max_pool(self, x: Array, window: Window, return_indices: bool) -> tuple[Array, Any]:
        y, indices = run_max_pool(self._runtime, self._to_channels_last(x), window, return_indices)
        return y.transpose(CHANNELS_FIRST), indices

    def max_pool_gradient(self, dy: Array, argmax_indices: Any, window: Window, size: Pair) -> Array:
        batch_size, channels = dy.shape[:2]
        dx = self.empty((batch_size, *size, channels))
        run_max_pool_backward(self._runtime, self._to_channels_last(dy), argmax_indices, window, dx)
        return dx.transpose(CHANNELS_FIRST)

    def take_rows(self, table: Array, indices: Array) -> Array:
        rows = run_gather_rows(self._runtime, self._make_contiguous(table), self._make_contiguous(indices).reshape(-1))
        return rows.reshape(*indices.shape, table.shape[1])

    def add_rows(self, table: Array, indices: Array, rows: Array) -> None:
        contiguous_table = self._make_contiguous(table)
        run_scatter_add_rows(
            self._runtime, contiguous_table, self._make_contiguous(indices), self._make_contiguous(rows)
        )
        if contiguous_table is not table:
            self.copy(contiguous_table, table)

    def cross_entropy(
        self, logits: Array, labels: Array, smoothing: float, loss_weights: Array | None
    ) -> tuple[Array, Array, Array | None]:
        if loss_weights is not None:
            loss_weights = self._make_contiguous(loss_weights)
        logits = self._make_contiguous(logits)
        labels = self._make_contiguous(labels)
        return run_cross_entropy(self._runtime, logits, labels, smoothing, loss_weights)

    def _make_contiguous(self, array: Array) -> Array:
        return make_contiguous(self._runtime, array)

    def _to_channels_last(self, images: Array) -> Array:
        """Convert (N, C, H, W) to contiguous (N, H, W, C)."""
        return self._make_contiguous(images.transpose(CHANNELS_LAST))
