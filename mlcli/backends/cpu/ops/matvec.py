"""Products of a matrix and a few vectors, which are bound by reading the matrix once."""

import numpy as np

from mlcli.backends.cpu.jit.target import LANES
from mlcli.backends.cpu.kernels.dot import MAX_DOT_COLUMNS, DotSpec, dot_products
from mlcli.backends.cpu.ops.elementwise import make_contiguous
from mlcli.backends.cpu.ops.strides import has_contiguous_rows
from mlcli.backends.cpu.runtime.partition import get_length, partition_range
from mlcli.backends.cpu.runtime.runtime import CpuRuntime
from mlcli.utils.shapes import get_element_strides


def can_use_dot_products(a: np.ndarray, b: np.ndarray) -> bool:
    """Return whether `run_dot_products` supports a (m, k) · b (k, n)."""
    k, n = b.shape
    return n <= MAX_DOT_COLUMNS and k >= LANES and has_contiguous_rows(a)


def run_dot_products(runtime: CpuRuntime, a: np.ndarray, b: np.ndarray, bias: np.ndarray | None, c: np.ndarray) -> None:
    """Compute c (m, n) = a (m, k) · b (k, n) + bias. `c` has any strides, and `bias` broadcasts to it."""
    m, n = c.shape
    b_columns = make_contiguous(runtime, b.T)
    k = b_columns.shape[1]
    bias = np.broadcast_to(np.float32(0) if bias is None else bias, c.shape)
    thread_count = runtime.choose_thread_count(a.size * n / LANES, m)
    phase = []
    for rows in partition_range(m, thread_count):
        call = dot_products(
            DotSpec(n),
            a[rows], get_element_strides(a)[0],
            b_columns, k,
            c[rows], *get_element_strides(c),
            bias[rows], *get_element_strides(bias),
            get_length(rows), k,
        )  # fmt: skip
        phase.append([call])
    runtime.run(*phase)
