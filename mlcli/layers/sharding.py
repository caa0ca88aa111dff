"""One worker's shard of a batch in data-parallel training, and reductions across all shards."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from mlcli.backends import Backend
from mlcli.utils.shapes import Array


class ShardReducer(Protocol):
    """Sums arrays across the workers that share a batch. All workers must make the same calls in the same order."""

    def all_reduce(self, flat: np.ndarray, /) -> None:
        """Replace the 1-D array `flat` in place by its sum over all workers."""

    def all_reduce_step_results(self, *arrays: np.ndarray) -> None:
        """Replace a step's metrics and gradients in place by their sums. Called once, at the end of the step."""


@dataclass(frozen=True)
class BatchShard:
    """The rows of a batch that one worker computes. The default instance is a full batch of any size.

    Attributes:
        row_count: The number of samples in this shard.
        total_row_count: The number of samples in the full batch.
        reducer: The connection to the other workers, or None if there are none.
        has_padded_labels: Whether labels may be padding, so that rows differ in how many labels they count.
    """

    row_count: int = 1
    total_row_count: int = 1
    reducer: ShardReducer | None = None
    has_padded_labels: bool = False

    def scale_to_full_batch(self, count: int) -> int:
        """Convert an element count of this shard to that of the full batch."""
        return count * self.total_row_count // self.row_count

    def sum_across_shards(self, ops: Backend, *arrays: Array) -> tuple[Array, ...]:
        """Sum each of `arrays`, which have equal shapes, over all shards in one all-reduce."""
        reducer = self.reducer
        if reducer is None:
            return arrays
        stacked = _stack_arrays(ops, arrays)
        flat = stacked.reshape(-1)

        def reduce_sums() -> tuple[()]:
            reducer.all_reduce(flat)
            return ()

        ops.python(reduce_sums)
        return tuple(stacked)

    def combine_moments(self, ops: Backend, mean: Array, variance: Array) -> tuple[Array, Array]:
        """Return the mean and variance of the full batch, given those of this shard."""
        reducer = self.reducer
        if reducer is None:
            return mean, variance
        stacked = _stack_arrays(ops, (mean, variance))
        flat = stacked.reshape(-1)
        moments = np.empty(stacked.size, np.float64)  # float64 keeps E[x²] - E[x]² accurate
        first_moment, second_moment = moments.reshape(2, -1)
        batch_fraction = self.row_count / self.total_row_count

        def reduce_moments() -> tuple[()]:
            moments[:] = flat
            np.add(second_moment, first_moment * first_moment, out=second_moment)  # variance -> E[x²]
            np.multiply(moments, batch_fraction, out=moments)
            reducer.all_reduce(moments)
            np.subtract(second_moment, first_moment * first_moment, out=second_moment)  # E[x²] -> variance
            flat[:] = moments
            return ()

        ops.python(reduce_moments)
        batch_mean, batch_variance = stacked
        return batch_mean, ops.map(lambda variance: np.maximum(variance, 0), batch_variance)


FULL_BATCH = BatchShard()


def _stack_arrays(ops: Backend, arrays: Sequence[Array]) -> Array:
    """Copy `arrays` into one persistent buffer.

    Kernels do the copying, because Python runs with cold caches between kernels and each call costs microseconds.
    """
    stacked = ops.persistent((len(arrays), *arrays[0].shape))
    for array, destination in zip(arrays, stacked, strict=True):
        ops.copy(array, destination)
    return stacked
