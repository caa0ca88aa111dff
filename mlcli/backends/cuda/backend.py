"""The NumPy backend's code on CuPy arrays. Operations only enqueue work; the host synchronizes to read results."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from mlcli.backends.base import ElementwiseFunction, Precision, Reduction
from mlcli.backends.codegen.tracer import UntraceableError
from mlcli.backends.cuda import elementwise
from mlcli.backends.cuda.capture import CapturedGraphs, GraphCapturer
from mlcli.backends.cuda.convolutions import CudaConvolutions
from mlcli.backends.cuda.cublas import CublasGemm
from mlcli.backends.cuda.libraries import INSTALL_HINT, import_cupy
from mlcli.backends.numpy.backend import NumpyBackend
from mlcli.errors import InputError, TrainingError
from mlcli.utils.memory import get_total_memory
from mlcli.utils.shapes import Array, Shape

_AMPERE = 8  # the first major compute capability with bf16 tensor cores
_FLOAT_BYTES = 4


class _PendingCheck(NamedTuple):
    failed: Array  # one element on the device: 1 if any value was invalid
    get_message: Callable[[], str]


class CudaBackend(NumpyBackend):
    name = "cuda"

    def __init__(self, threads: int) -> None:
        super().__init__(np.float32, threads)
        self.xp = import_cupy()
        self._device_properties = self.xp.cuda.runtime.getDeviceProperties(self.xp.cuda.runtime.getDevice())
        self.has_bf16 = self._device_properties["major"] >= _AMPERE
        self.convolutions = CudaConvolutions(self)
        self._pending_checks: list[_PendingCheck] = []
        self._pinned_scalars = np.empty(0, np.float32)
        try:
            self._capturer = GraphCapturer(self.xp)
            self._gemm = CublasGemm(self)
            ones = self.xp.zeros((2, 2), np.float32) + 1  # loads NVRTC
            self.to_numpy(self.matmul(ones, ones, ones[0]))  # loads cuBLAS
        except Exception as error:  # each missing library raises its own type
            hint = f"Free its memory if it is full, or install CUDA's libraries with {INSTALL_HINT}."
            raise InputError(f"CuPy cannot compute on the GPU ({error}). {hint}") from None

    def describe(self) -> dict[str, str | int]:
        return super().describe() | {"gpu": self._device_properties["name"].decode()}

    # Memory

    def persistent(self, shape: Shape, dtype: npt.DTypeLike | None = None) -> Array:
        with self._report_out_of_memory():
            return self._capturer.create_outside_graph(functools.partial(super().persistent, shape, dtype))

    def constant(self, values: npt.ArrayLike) -> Array:
        return self._capturer.create_outside_graph(functools.partial(super().constant, values))

    def write(self, out: Array, values: Any) -> None:
        if isinstance(values, self.xp.ndarray) or not out.flags.c_contiguous:
            super().write(out, values)
        else:  # one host-to-device copy, with no temporary on the device
            host_values = np.asarray(values, out.dtype)
            out.set(host_values if host_values.shape == out.shape else np.broadcast_to(host_values, out.shape))

    def can_store_dataset(self, byte_count: int) -> bool:
        """Half of the free GPU memory is left for the model, and the upload needs a copy in host memory."""
        free_bytes = self.xp.cuda.runtime.memGetInfo()[0] + self.xp.get_default_memory_pool().free_bytes()
        return byte_count <= min(free_bytes / 2, get_total_memory() / 4)

    def read_scalars(self, arrays: Sequence[Array]) -> list[float]:
        checks = self._pending_checks
        self._pending_checks = []
        values = self._download_scalars([*arrays, *(check.failed for check in checks)])
        for failed, check in zip(values[len(arrays) :], checks, strict=True):
            if failed:
                raise InputError(check.get_message())
        return values[: len(arrays)]

    def _download_scalars(self, arrays: Sequence[Array]) -> list[float]:
        """Copies into pinned memory are asynchronous, so all of them share one synchronization."""
        if not arrays:
            return []
        if len(arrays) > len(self._pinned_scalars):
            pinned_memory = self.xp.cuda.alloc_pinned_memory(_FLOAT_BYTES * len(arrays))
            self._pinned_scalars = np.frombuffer(pinned_memory, np.float32)
        address = self._pinned_scalars.ctypes.data
        for index, array in enumerate(arrays):
            array.data.copy_to_host_async(address + _FLOAT_BYTES * index, _FLOAT_BYTES)
        self.synchronize()
        return self._pinned_scalars[: len(arrays)].tolist()

    def to_numpy(self, array: Array) -> np.ndarray:
        self.read_scalars([])  # raises if a pending check failed
        return self.xp.asnumpy(array)

    # Execution

    def capture[Result](
        self, function: Callable[[], Result], separate_arena: bool = False, inference_only: bool = False
    ) -> Callable[[], Result]:
        return super().capture(CapturedGraphs(self._capturer, function, separate_arena))

    @contextlib.contextmanager
    def execution_context(self) -> Iterator[None]:
        self._pending_checks.clear()  # left by a pass that raised
        with self._report_out_of_memory():
            yield

    @contextlib.contextmanager
    def use_precision(self, name: Precision) -> Iterator[None]:
        previous = self._gemm.use_bf16
        self._gemm.use_bf16 = name == "bf16" and self.has_bf16
        try:
            yield
        finally:
            self._gemm.use_bf16 = previous

    def python(self, function: Callable[[], tuple[Array | None, ...]]) -> tuple[Array | None, ...]:
        return self._capturer.run_python(function)

    def check_values(self, is_invalid: ElementwiseFunction, values: Array, get_message: Callable[[], str]) -> None:
        """The pass can safely continue with invalid values, because CuPy wraps out-of-range indices."""
        check = _PendingCheck(self.reduce("maximum", is_invalid, values, axes=range(values.ndim)), get_message)
        self._capturer.run_on_host(lambda: self._pending_checks.append(check))

    def synchronize(self) -> None:
        self.xp.cuda.Stream.null.synchronize()

    # Arithmetic. What the generated kernel does not support falls back to CuPy's own operations.

    def map(self, function: ElementwiseFunction, *operands: Array, out: Array | tuple[Array | None, ...] = None) -> Any:
        destinations = out if isinstance(out, tuple) else (out,)
        if elementwise.supports_arrays([*operands, *(array for array in destinations if array is not None)]):
            with contextlib.suppress(UntraceableError):
                return elementwise.map_arrays(function, operands, out)
        return super().map(function, *operands, out=out)

    def reduce(self, reduction: Reduction, function: ElementwiseFunction, *operands: Array, axes: Sequence[int]) -> Any:
        if elementwise.supports_arrays(operands):
            with contextlib.suppress(UntraceableError):
                return elementwise.reduce_arrays(reduction, function, operands, axes)
        return super().reduce(reduction, function, *operands, axes=axes)

    def copy(self, source: Array, out: Array) -> Array:
        if source.dtype == out.dtype and elementwise.supports_arrays([source, out]):
            return elementwise.map_arrays(lambda value: value, [source], out)
        return super().copy(source, out)

    def matmul(self, a: Array, b: Array, bias: Array = None, out: Array = None) -> Array:
        out = self._allocate_matmul_output(a, b, out)
        self._gemm.multiply(a, b, out)
        return out if bias is None else self.map(np.add, out, bias, out=out)

    @contextlib.contextmanager
    def _report_out_of_memory(self) -> Iterator[None]:
        try:
            yield
        except self.xp.cuda.memory.OutOfMemoryError:
            total_gigabytes = self.xp.cuda.runtime.memGetInfo()[1] / 1e9
            hint = "Lower the batch size, make the model smaller, close other programs on it, or use --device cpu."
            raise TrainingError(f"The GPU is out of memory ({total_gigabytes:.1f} GB in total). {hint}") from None
