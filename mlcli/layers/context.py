"""The per-call state that the executor passes to a layer's forward and backward passes."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from mlcli.backends import Backend
from mlcli.layers.rng import CounterRng
from mlcli.layers.sharding import FULL_BATCH, BatchShard
from mlcli.utils.shapes import Array, Shape


@dataclass
class Context:
    """The state of one layer during one forward pass and the matching backward pass.

    Attributes:
        ops: The backend that runs the operations.
        path: The layer's dotted path in the model, such as `residual_0.conv2d_1`.
        training: False in evaluation and prediction.
        input_shapes: The shape of each input, with the actual batch size.
        output_shapes: The shape of each output, with the actual batch size.
        params: The layer's parameters, by the keys of `Layer.parameters`.
        grads: The gradient buffer of each learned parameter. `backward` overwrites all of them.
        needs: For each input, whether its gradient is required. If not, `backward` may return None for it.
        frozen: The keys of the parameters that training must not change.
        rng: The source of `get_rng_operands`.
        shard: The rows of the batch that this worker computes. Only layers with batch statistics need it.
        state: In a layer that `carries_state`, the state after the preceding time steps, or None at the start of a
            sequence. `forward` replaces it with the new state.
        pop_input_gradient: Removes and returns the gradient accumulated so far for the first input, or None. A
            backward pass that calls it must add the result to the gradient that it returns.
        saved: The arguments of the last `save` call.
    """

    ops: Backend
    path: str
    training: bool
    input_shapes: Sequence[Shape]
    output_shapes: Sequence[Shape]
    params: dict[str, Array]
    grads: dict[str, Array]
    needs: Sequence[bool]
    frozen: Collection[str]
    rng: CounterRng
    shard: BatchShard = FULL_BATCH
    state: Any = None
    pop_input_gradient: Callable[[], Array | None] = lambda: None
    saved: tuple[Any, ...] = field(default=(), init=False)

    @property
    def trainable_keys(self) -> list[str]:
        """The keys of the parameters that are learned and not frozen."""
        return [key for key in self.grads if key not in self.frozen]

    @property
    def needs_backward(self) -> bool:
        return bool(self.trainable_keys) or any(self.needs)

    def save(self, *values: Any) -> None:
        """Store `values` in `saved` for the backward pass. Does nothing unless `training` is True."""
        if self.training:
            self.saved = values

    def get_rng_operands(self, like: Array) -> tuple[Array, Array]:
        """Return the arguments of `mlcli.layers.rng.draw_uniform`, which broadcast to the shape of `like`.

        They are equal in the forward and backward passes of one step, and differ between steps.
        """
        return self.rng.get_operands(self.path, like)
