"""Row gather and scatter-add: the forward and backward passes of an embedding.

All arrays are contiguous, and `rows` has shape (index_count, row_length). `indices` is float32, like every value in a
graph.
"""

from mlcli.backends.cpu.jit.kernel import Kernel
from mlcli.backends.cpu.jit.language import Pointer
from mlcli.backends.cpu.jit.target import LANES
from mlcli.backends.cpu.kernels.simd import add, load, store


@Kernel
def gather_rows(table: Pointer, indices: Pointer, rows: Pointer, index_count: int, row_length: int) -> None:
    """rows[i] = table[indices[i]]"""
    for i in range(index_count):
        table_row = table + int(indices[i]) * row_length
        for j in range(0, row_length, LANES):
            store(rows + (i * row_length + j), load(table_row + j, row_length - j), row_length - j)


@Kernel
def scatter_add_rows(
    table: Pointer, indices: Pointer, rows: Pointer, index_count: int, row_length: int, start: int, stop: int
) -> None:
    """table[indices[i]] += rows[i], only where start <= indices[i] < stop, so that threads write disjoint rows."""
    for i in range(index_count):
        index = int(indices[i])
        if start <= index < stop:
            for j in range(0, row_length, LANES):
                destination = table + (index * row_length + j)
                total = add(load(destination, row_length - j), load(rows + (i * row_length + j), row_length - j))
                store(destination, total, row_length - j)
