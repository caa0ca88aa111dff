"""`train.ema`: an exponential moving average of the weights and the running statistics."""

from collections.abc import Sequence

from mlcli.backends import Backend
from mlcli.graph.parameters import ParameterStore
from mlcli.utils.shapes import Array

# In the warm-up, the mean age of the averaged weights is the step count divided by this.
_WARMUP_DIVISOR = 10


def compute_decay(max_decay: float, step: int) -> float:
    """Return the decay of `step`, counted from 1. It starts at 0, so the initial weights have no influence."""
    return min(max_decay, (step - 1) / (step + _WARMUP_DIVISOR - 2))


class WeightAverage:
    """average += (1 - decay) · (weight - average), after each step.

    The store holds either the raw weights, which the optimizer updates, or their average. Training steps switch to the
    first, and the training loop switches to the second before anything else reads the model.

    Args:
        store: The parameters. The average starts at their current values.
        ops: The backend.
        trainable_spans: The parts of `store.flat_values` that training changes.
        max_decay: The decay after the warm-up.

    Attributes:
        buffer: The average, with the layout of `store.flat_parameters`.
        mutable_views: The parts of `buffer` that `update` changes.
    """

    def __init__(self, store: ParameterStore, ops: Backend, trainable_spans: Sequence[slice], max_decay: float) -> None:
        self._store = store
        self._ops = ops
        self._max_decay = max_decay
        self._spans = list(trainable_spans)
        if store.flat_statistics.size:
            self._spans.append(slice(store.flat_values.size, None))
        self._update_rate = ops.persistent((1,))
        self._raw_backup = ops.persistent(store.flat_parameters.shape)  # valid while the store holds the average
        self._is_applied = False
        self.buffer = ops.persistent(store.flat_parameters.shape)
        self.mutable_views = [self.buffer[span] for span in self._spans]
        self.reset()

    @property
    def raw_views(self) -> dict[str, Array]:
        """A view of each parameter's raw values, wherever they currently are."""
        return self._store.get_views(self._raw_backup) if self._is_applied else self._store.values

    def reset(self) -> None:
        """Take the store's values as both the raw weights and their average."""
        self._is_applied = False
        self._ops.write(self.buffer, self._store.flat_parameters)

    def apply(self) -> None:
        """Put the average into the store."""
        if not self._is_applied:
            self._ops.write(self._raw_backup, self._store.flat_parameters)
            self._write_store(self.buffer)
            self._is_applied = True

    def restore_raw_weights(self) -> None:
        """Undo `apply`."""
        if self._is_applied:
            self._write_store(self._raw_backup)
            self._is_applied = False

    def prepare_step(self, step: int) -> None:
        """Restore the raw weights, and set the decay for `step`, counted from 1."""
        self.restore_raw_weights()
        self._ops.write(self._update_rate, [1 - compute_decay(self._max_decay, step)])

    def update(self) -> None:
        """Move the average toward the raw weights. This is part of the captured step."""
        for span, average in zip(self._spans, self.mutable_views, strict=True):
            self._ops.map(_interpolate, average, self._store.flat_parameters[span], self._update_rate, out=average)

    def _write_store(self, values: Array) -> None:
        self._ops.write(self._store.flat_parameters, values)
        self._ops.invalidate_weight_cache(self._store.flat_values)


def _interpolate(average: Array, weight: Array, rate: Array) -> Array:
    return average + rate * (weight - average)
