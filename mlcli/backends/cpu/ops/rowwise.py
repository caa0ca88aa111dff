"""Operations that threads split by rows: gather, scatter-add and cross-entropy. All arrays must be contiguous."""

import numpy as np

from mlcli.backends.cpu.jit.target import LANES
from mlcli.backends.cpu.kernels.cross_entropy import softmax_cross_entropy
from mlcli.backends.cpu.kernels.gather import gather_rows, scatter_add_rows
from mlcli.backends.cpu.runtime.partition import get_length, partition_range
from mlcli.backends.cpu.runtime.runtime import CpuRuntime

_COPIED_FLOATS_PER_CYCLE = 4
_SOFTMAX_CYCLES_PER_ROW = 100
_SOFTMAX_CYCLES_PER_VECTOR = 20


def run_gather_rows(runtime: CpuRuntime, table: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return `table[indices]`, for one-dimensional `indices`."""
    row_length = table.shape[1]
    rows = runtime.empty((len(indices), row_length))
    thread_count = runtime.choose_thread_count(rows.size / _COPIED_FLOATS_PER_CYCLE, len(indices))
    phase = [
        [gather_rows(table, indices[chunk], rows[chunk], get_length(chunk), row_length)]
        for chunk in partition_range(len(indices), thread_count)
    ]
    runtime.run(*phase)
    return rows


def run_scatter_add_rows(runtime: CpuRuntime, table: np.ndarray, indices: np.ndarray, rows: np.ndarray) -> None:
    """Compute `np.add.at(table, indices, rows)`. Threads split `table`, not `indices`, because an index may repeat."""
    table_row_count, row_length = table.shape
    thread_count = runtime.choose_thread_count(rows.size / _COPIED_FLOATS_PER_CYCLE, table_row_count)
    phase = [
        [scatter_add_rows(table, indices, rows, indices.size, row_length, chunk.start, chunk.stop)]
        for chunk in partition_range(table_row_count, thread_count)
    ]
    runtime.run(*phase)


def run_cross_entropy(
    runtime: CpuRuntime, logits: np.ndarray, labels: np.ndarray, label_smoothing: float, row_weights: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """Implement `Backend.cross_entropy`: return (losses, is_correct, dlogits), with no dlogits if no `row_weights`."""
    row_count, class_count = logits.shape
    losses = runtime.empty((row_count,))
    is_correct = runtime.empty((row_count,))
    dlogits = None if row_weights is None else runtime.empty(logits.shape)
    if row_weights is None:
        row_weights = labels  # a placeholder: the kernel always computes a gradient, which is then discarded
    smoothing_array = np.array([label_smoothing], np.float32)

    cycles = row_count * (_SOFTMAX_CYCLES_PER_ROW + _SOFTMAX_CYCLES_PER_VECTOR * class_count / LANES)
    thread_count = runtime.choose_thread_count(cycles, row_count)
    phase = []
    for thread_index, chunk in enumerate(partition_range(row_count, thread_count)):
        if dlogits is None:  # every row overwrites one scratch row
            thread_dlogits = runtime.empty((class_count,), thread_index=thread_index)
            dlogits_row_stride = 0
        else:
            thread_dlogits = dlogits[chunk]
            dlogits_row_stride = class_count
        call = softmax_cross_entropy(
            logits[chunk], labels[chunk], row_weights[chunk], smoothing_array,
            losses[chunk], is_correct[chunk], thread_dlogits, dlogits_row_stride,
            get_length(chunk), class_count,
        )  # fmt: skip
        phase.append([call])
    runtime.run(*phase)
    return losses, is_correct, dlogits
