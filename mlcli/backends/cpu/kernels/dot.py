"""Matrix multiplication by dot products, for a result with too few columns to fill a vector of the GEMM kernel."""

from dataclasses import dataclass

from mlcli.backends.cpu.jit.kernel import Kernel
from mlcli.backends.cpu.jit.language import Pointer, Specialization
from mlcli.backends.cpu.jit.target import LANES
from mlcli.backends.cpu.kernels.simd import allocate_zeros, load, multiply_add, reduce_sum, store

MAX_DOT_COLUMNS = 3

_ROW_COUNT = 4  # rows in registers at a time


@dataclass(frozen=True)
class DotSpec(Specialization):
    n: int  # at most MAX_DOT_COLUMNS

    @property
    def accumulator_count(self) -> int:
        return _ROW_COUNT * self.n


@Kernel
def dot_products(
    spec: DotSpec,
    a: Pointer, a_row_stride: int,
    b: Pointer, b_column_stride: int,
    c: Pointer, c_row_stride: int, c_column_stride: int,
    bias: Pointer, bias_row_stride: int, bias_column_stride: int,
    m: int, k: int,
) -> None:  # fmt: skip
    """c (m, n) = a (m, k) · b (k, n) + bias (m, n). The rows of `a` and the columns of `b` are contiguous."""
    for i in range(0, m, _ROW_COUNT):
        accumulators = allocate_zeros(spec)  # (_ROW_COUNT, n, LANES)
        for p in range(0, k, LANES):
            for row in range(_ROW_COUNT):
                a_vector = load(a + (min(i + row, m - 1) * a_row_stride + p), k - p)
                for j in range(spec.n):
                    accumulator = accumulators + (row * spec.n + j) * LANES
                    b_vector = load(b + (j * b_column_stride + p), k - p)
                    store(accumulator, multiply_add(a_vector, b_vector, load(accumulator, LANES)), LANES)
        for row in range(_ROW_COUNT):
            if i + row < m:
                for j in range(spec.n):
                    total = reduce_sum(load(accumulators + (row * spec.n + j) * LANES, LANES))
                    total += bias[(i + row) * bias_row_stride + j * bias_column_stride]
                    c[(i + row) * c_row_stride + j * c_column_stride] = total
