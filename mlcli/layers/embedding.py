"""Token embeddings and learned positional embeddings."""

from typing import ClassVar

import numpy as np
from pydantic import Field

from mlcli.backends import Backend
from mlcli.config.fields import PositiveInt
from mlcli.errors import InputError
from mlcli.layers.base import GraphScope, Layer, Parameter, ShapeError, ValueId, check_sequence_shape
from mlcli.layers.context import Context
from mlcli.layers.initializers import InitializerField, Normal
from mlcli.utils.shapes import Array, Shape

_MAX_VOCABULARY_SIZE = 2**24  # token ids are stored as float32, which represents integers exactly up to this


def check_indices(ops: Backend, indices: Array, size: int, message_template: str) -> None:
    """Check indices before a kernel uses them to compute addresses.

    Args:
        ops: The backend. A GPU defers the error until the next read.
        indices: The indices, as floats.
        size: The exclusive upper bound.
        message_template: The error message, with `{}` for the first invalid index.

    Raises:
        InputError: If an index is not an integer from 0 to size - 1.
    """

    def is_invalid(index: Array) -> Array:
        return np.minimum(np.maximum(np.rint(index), 0), size - 1) != index

    def format_message() -> str:
        invalid_index = indices[is_invalid(indices)][0].item()
        return message_template.format(f"{invalid_index:g}")

    ops.check_values(is_invalid, indices, format_message)


class Embedding(Layer):
    """Looks up a learned vector for each token id.

    y = weight[x]

    Shape: (N, T) → (N, T, dim). The weight is (vocab, dim), and `vocab` defaults to the vocabulary size of the data.
    """

    kind: ClassVar = "embedding"
    positional: ClassVar = ("dim", "vocab")
    takes_token_ids: ClassVar = True
    dim: PositiveInt = Field(description="The size of each vector.")
    vocab: PositiveInt | None = Field(default=None, description="The number of token ids.")
    init: InitializerField = Field(default=Normal(std=0.1), description="The initializer of the weight.")

    def get_vocabulary_size(self) -> int | None:
        return self.vocab

    def add_to_graph(self, scope: GraphScope, *inputs: ValueId) -> list[ValueId]:
        vocabulary_size = self.vocab or scope.get_vocabulary_size()
        return scope.add_node(self.model_copy(update={"vocab": vocabulary_size}), inputs)

    def output_shape(self, x: Shape) -> Shape:
        return (*x, self.dim)

    def parameters(self, x: Shape) -> dict[str, Parameter]:
        if self.vocab is None or self.vocab > _MAX_VOCABULARY_SIZE:
            raise ShapeError(
                f"vocab={self.vocab} must be at most {_MAX_VOCABULARY_SIZE:,}, "
                "above which float32 cannot represent every token id."
            )
        return {"weight": Parameter((self.vocab, self.dim), self.init)}

    def forward(self, ctx: Context, x: Array) -> Array:
        weight = ctx.params["weight"]
        message_template = (
            f"Token id {{}} is not an integer from 0 to {len(weight) - 1}. Check the data, or increase 'vocab'."
        )
        check_indices(ctx.ops, x, len(weight), message_template)
        ctx.save(x)
        return ctx.ops.take_rows(weight, x)

    def backward(self, ctx: Context, dy: Array) -> None:
        (token_ids,) = ctx.saved
        dweight = ctx.ops.fill(ctx.grads["weight"], 0)
        ctx.ops.add_rows(dweight, token_ids, dy)


class Positions(Layer):
    """Adds a learned positional embedding to each time step.

    y[t] = x[t] + weight[t]

    Shape: (N, T, C) → (N, T, C). The weight is (length, C), and `length` defaults to the T of the declared input.
    """

    kind: ClassVar = "positions"
    positional: ClassVar = ("length",)
    carries_state: ClassVar = True  # the number of time steps processed so far
    limits_sequence_length: ClassVar = True
    length: PositiveInt | None = Field(default=None, description="The maximum sequence length.")
    init: InitializerField = Field(default=Normal(std=0.02), description="The initializer of the weight.")

    def add_to_graph(self, scope: GraphScope, *inputs: ValueId) -> list[ValueId]:
        shape = scope.get_shape(inputs[0])
        check_sequence_shape(shape)
        return scope.add_node(self.model_copy(update={"length": self.length or shape[1]}), inputs)

    def output_shape(self, x: Shape) -> Shape:
        check_sequence_shape(x)
        if self.length and x[1] > self.length:
            raise ShapeError(f"the input {x} has {x[1]} time steps, but length={self.length}. Increase 'length'.")
        return x

    def parameters(self, x: Shape) -> dict[str, Parameter]:
        _, step_count, channels = x
        return {"weight": Parameter((self.length or step_count, channels), self.init)}

    def forward(self, ctx: Context, x: Array) -> Array:
        weight = ctx.params["weight"]
        start = 0 if ctx.state is None else int(ctx.state)
        stop = start + x.shape[1]
        if stop > len(weight):
            raise InputError(f"Layer {ctx.path}: the sequence has reached {stop} time steps, but length={len(weight)}.")
        ctx.state = ctx.ops.constant(stop)
        return ctx.ops.map(lambda x, embedding: x + embedding, x, weight[start:stop])

    def backward(self, ctx: Context, dy: Array) -> Array:
        step_count = dy.shape[1]
        dweight = ctx.ops.fill(ctx.grads["weight"], 0)
        ctx.ops.sum(dy, [0], out=dweight[:step_count])
        return dy
