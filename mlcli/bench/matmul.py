"""Benchmark of one matrix multiplication with each implementation, from a triple loop to the tuned kernel."""

import functools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from mlcli.backends import Backend, open_backend
from mlcli.backends.threads import resolve_thread_count
from mlcli.bench.timing import COOLDOWN_SECONDS, make_synchronous, measure_median_seconds
from mlcli.errors import InputError, suggest_names
from mlcli.utils import memory, progress
from mlcli.utils.shapes import get_element_strides

DTYPES = ("float32", "float64", "int32", "int64")

# Per method. A slower method is timed on a slice of the problem.
TIME_BUDGET_SECONDS = 1.0
_MAX_SLICE_GROWTH = 8
_VERIFIED_SIZE = 64  # the number of trailing rows and columns that are compared with float64
_BYTES_PER_ELEMENT = 16  # covers a 64-bit operand and the temporaries that generate it

MatmulFunction = Callable[[], np.ndarray]


@dataclass(frozen=True)
class MatmulProblem:
    """The multiplication (batch_size, m, k) @ (batch_size, k, n). A transposed operand is stored column-major."""

    m: int
    k: int
    n: int
    batch_size: int
    dtype: str
    transpose_a: bool
    transpose_b: bool


class MatmulResult(NamedTuple):
    method: str
    dtype: str
    threads: int
    seconds: float
    gflops: float
    error: float  # max |result - float64 result| / max |float64 result|
    extrapolated: bool  # whether `seconds` was scaled up from a slice of the problem


class _MatmulMethod(NamedTuple):
    name: str
    dtype: str
    threads: int
    prepare: Callable[[np.ndarray, np.ndarray], MatmulFunction]  # does the untimed setup for operands a and b


def benchmark_matmul(problem: MatmulProblem, device: str = "cpu", threads: int | None = None) -> list[MatmulResult]:
    """Time NumPy's implementations and those of `device`.

    Raises:
        InputError: If the dtype or a size is invalid, or the operands do not fit in memory.
    """
    _validate_problem(problem)
    max_threads = resolve_thread_count(threads)
    methods = _list_methods(problem.dtype, open_backend(device, max_threads), max_threads)
    with threadpool_limits(max_threads, "blas"):
        return [_benchmark_method(problem, method) for method in progress.track_items("Timing", methods)]


def _validate_problem(problem: MatmulProblem) -> None:
    if problem.dtype not in DTYPES:
        raise InputError(f"Unknown dtype '{problem.dtype}'. {suggest_names(problem.dtype, DTYPES)}")
    if min(problem.m, problem.k, problem.n, problem.batch_size) < 1:
        sizes = f"--size {problem.m} {problem.k} {problem.n} --batch {problem.batch_size}"
        raise InputError(f"--size and --batch must be at least 1; got {sizes}.")
    element_count = problem.batch_size * (problem.m * problem.k + problem.k * problem.n + problem.m * problem.n)
    hint = "Choose a smaller --size or --batch."
    memory.require_memory(element_count * _BYTES_PER_ELEMENT, "The matrix multiplication", hint)


def _list_methods(dtype: str, ops: Backend, max_threads: int) -> list[_MatmulMethod]:
    """List the methods from slowest to fastest, each with the supported dtype that is closest to `dtype`."""
    cpu_thread_counts = sorted({1, max_threads}) if ops.name == "cpu" else []
    integer_dtype = dtype if dtype.startswith("int") else "int32"
    blas_dtype = "float64" if dtype.endswith("64") else "float32"

    methods = []
    for threads in cpu_thread_counts:
        methods.append(_MatmulMethod("triple loop", dtype, threads, functools.partial(_prepare_triple_loop, threads)))
    methods.append(_MatmulMethod("NumPy on integers", integer_dtype, 1, _prepare_numpy))
    methods.append(_MatmulMethod("NumPy's BLAS", blas_dtype, max_threads, _prepare_numpy))
    for threads in cpu_thread_counts:
        methods.append(_MatmulMethod("mlcli's kernel", "float32", threads, functools.partial(_prepare_kernel, threads)))
    if ops.name == "cuda":
        methods.append(_MatmulMethod("cuBLAS on the GPU", "float32", 1, functools.partial(_prepare_cublas, ops)))
    return methods


def _benchmark_method(problem: MatmulProblem, method: _MatmulMethod) -> MatmulResult:
    """Time growing slices of the problem, until the slice is complete or a larger one would exceed the budget."""
    rng = np.random.default_rng(0)
    a = _create_operand(problem.batch_size, problem.m, problem.k, problem.transpose_a, method.dtype, rng)
    b = _create_operand(problem.batch_size, problem.k, problem.n, problem.transpose_b, method.dtype, rng)
    time.sleep(COOLDOWN_SECONDS)

    # Shapes of the output. The first slice has two rows per thread, and about 10⁷ multiply-adds per row at most.
    full_shape = [problem.batch_size, problem.m, problem.n]
    slice_shape = [1, min(problem.m, 2 * method.threads), min(problem.n, max(64, 10**7 // problem.k))]
    while True:
        matrix_count, row_count, column_count = slice_shape
        a_slice = a[:matrix_count, :row_count]
        b_slice = b[:matrix_count, :, :column_count]
        multiply = method.prepare(a_slice, b_slice)
        result = multiply()  # untimed, because the first call may compile
        seconds = measure_median_seconds(multiply, 0)
        growth = min(_MAX_SLICE_GROWTH, int(0.6 * TIME_BUDGET_SECONDS / seconds))
        if slice_shape == full_shape or growth < 2:
            break
        axis = max(axis for axis in range(3) if slice_shape[axis] < full_shape[axis])
        slice_shape[axis] = min(full_shape[axis], slice_shape[axis] * growth)
    if seconds < TIME_BUDGET_SECONDS / 4:
        seconds = measure_median_seconds(multiply, TIME_BUDGET_SECONDS / 2)

    seconds *= math.prod(full_shape) / math.prod(slice_shape)
    gflops = 2 * math.prod(full_shape) * problem.k / seconds / 1e9
    error = _compute_error(result, a_slice, b_slice)
    return MatmulResult(method.name, method.dtype, method.threads, seconds, gflops, error, slice_shape != full_shape)


def _create_operand(
    matrix_count: int, row_count: int, column_count: int, is_transposed: bool, dtype: str, rng: np.random.Generator
) -> np.ndarray:
    """Create a random (matrix_count, row_count, column_count) array, as a transposed view if `is_transposed`."""
    if is_transposed:
        return _create_operand(matrix_count, column_count, row_count, False, dtype, rng).mT
    shape = (matrix_count, row_count, column_count)
    if dtype.startswith("int"):
        return rng.integers(-9, 10, shape, np.int8).astype(dtype)
    return (rng.random(shape, np.float32) - 0.5).astype(dtype, copy=False)


def _compute_error(result: np.ndarray, a: np.ndarray, b: np.ndarray) -> float:
    """Compare the bottom right corner of the last matrix of `result` with a float64 computation."""
    a_rows = a[-1, -_VERIFIED_SIZE:].astype(float)
    b_columns = b[-1, :, -_VERIFIED_SIZE:].astype(float)
    expected = np.einsum("ik,kj->ij", a_rows, b_columns)
    actual = np.array(result[-1, -_VERIFIED_SIZE:, -_VERIFIED_SIZE:].tolist())  # `tolist` also copies from a GPU
    return float(np.abs(actual - expected).max() / (np.abs(expected).max() or 1))


def _allocate_output(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.empty((*a.shape[:2], b.shape[2]), a.dtype)


def _prepare_numpy(a: np.ndarray, b: np.ndarray) -> MatmulFunction:
    c = _allocate_output(a, b)
    return lambda: np.matmul(a, b, out=c)


def _prepare_kernel(threads: int, a: np.ndarray, b: np.ndarray) -> MatmulFunction:
    ops = open_backend("cpu", threads)
    return ops.capture(lambda: ops.matmul(a, b))


def _prepare_cublas(ops: Backend, a: np.ndarray, b: np.ndarray) -> MatmulFunction:
    """Transfers are not timed: the operands are uploaded here, and the result stays on the GPU."""
    device_a = ops.persistent(a.shape)
    device_b = ops.persistent(b.shape)
    ops.write(device_a, a)
    ops.write(device_b, b)
    return make_synchronous(ops.capture(lambda: ops.matmul(device_a, device_b)), ops)


def _prepare_triple_loop(threads: int, a: np.ndarray, b: np.ndarray) -> MatmulFunction:
    """Partition the rows of `a` across the threads."""
    from mlcli.backends.cpu.kernels.gemm import naive_gemm
    from mlcli.backends.cpu.runtime.capture import CapturedFunction
    from mlcli.backends.cpu.runtime.partition import get_length, partition_range
    from mlcli.backends.cpu.runtime.runtime import CpuRuntime

    cpu_runtime = CpuRuntime(threads)
    c = _allocate_output(a, b)
    a_strides = get_element_strides(a)[1:]
    b_strides = get_element_strides(b)[1:]
    matrix_count, m, k = a.shape
    n = b.shape[2]

    def multiply() -> np.ndarray:
        thread_calls = []
        for rows in partition_range(m, threads):
            calls = [
                naive_gemm(a[index, rows], *a_strides, b[index], *b_strides, c[index, rows], get_length(rows), k, n)
                for index in range(matrix_count)
            ]
            thread_calls.append(calls)
        cpu_runtime.run(*thread_calls)
        return c

    return CapturedFunction(cpu_runtime, multiply)
