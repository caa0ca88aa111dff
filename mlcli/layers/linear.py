"""Matrix multiplication layers, and the base class of layers with a weight, a bias and an activation."""

import math
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, PlainValidator, WrapValidator

from mlcli.config.fields import Number, PositiveInt, create_schema_reference
from mlcli.layers.activations import Softmax
from mlcli.layers.base import GraphScope, Layer, Parameter, ShapeError, ValueId
from mlcli.layers.context import Context
from mlcli.layers.initializers import ZEROS, FanIn, InitializerField
from mlcli.utils.shapes import Array, Shape, is_batched

_MIN_CONTIGUOUS_UNITS = 64  # kernels vectorize along a weight's contiguous axis, so that axis must not be short


def _parse_activation(spec: Any) -> Layer | None:
    if spec is None or spec in ("none", "linear"):
        return None
    layer = Layer.from_spec(spec)
    # A user's layer that is not recordable need not declare itself an activation.
    if layer.recordable and not (layer.is_activation or isinstance(layer, Softmax)):
        raise ValueError("must be an activation such as relu, tanh or softmax")
    if layer.model_fields_set & set(Layer.model_fields):
        raise ValueError("cannot set name, from, outputs or repeat; write it as a separate layer")
    return layer


def _parse_units(value: Any, parse_count: Callable[[Any], int]) -> int | str:
    if isinstance(value, str) and value == "vocab":
        return value
    return parse_count(value)


_ActivationField = Annotated[
    Layer | None, PlainValidator(_parse_activation, json_schema_input_type=create_schema_reference("layer"))
]
_UnitsField = Annotated[PositiveInt, WrapValidator(_parse_units, json_schema_input_type=int | Literal["vocab"])]


class WeightedLayer(Layer):
    """The base class of layers with a weight, an optional bias and an optional activation."""

    channel_axis: ClassVar[int] = -1  # the default axis of `activation: softmax`
    bias: bool = Field(default=True, description="Add a learned bias.")
    activation: _ActivationField = Field(default=None, description="An activation to apply to the output.")
    init: InitializerField = Field(default=FanIn(), description="The initializer of the weight.")
    bias_init: InitializerField = Field(default=ZEROS, description="The initializer of the bias.")

    def add_to_graph(self, scope: GraphScope, *inputs: ValueId) -> list[ValueId]:
        outputs = scope.add_node(self, inputs)
        activation = self.activation
        if activation is None:
            return outputs
        if isinstance(activation, Softmax) and "axis" not in activation.model_fields_set:
            activation = activation.model_copy(update={"axis": self.channel_axis})
        return scope.add_node(activation, outputs)

    def declare_weight_and_bias(self, weight: Parameter, bias_size: int) -> dict[str, Parameter]:
        parameters = {"weight": weight}
        if self.bias:
            parameters["bias"] = Parameter((bias_size,), self.bias_init)
        return parameters


class Dense(WeightedLayer):
    """Fully connected layer on the last axis.

    y = x · weightᵀ + bias

    Shape: (N, …, C) → (N, …, units). The weight is (units, C). `units: vocab` gives one unit for each token of the
    data's vocabulary, and `tie` shares the weight of an earlier dense or embedding layer.
    """

    kind: ClassVar = "dense"
    positional: ClassVar = ("units",)
    has_filters: ClassVar = True
    units: _UnitsField = Field(description="The number of output features.")
    tie: str | None = Field(default=None, description="The name of an earlier layer whose weight to share.")

    def add_to_graph(self, scope: GraphScope, *inputs: ValueId) -> list[ValueId]:
        if isinstance(self.units, int):
            return super().add_to_graph(scope, *inputs)
        resolved_layer = self.model_copy(update={"units": scope.get_vocabulary_size()})
        return resolved_layer.add_to_graph(scope, *inputs)

    def output_shape(self, x: Shape) -> Shape:
        if not x or (len(x) == 1 and is_batched(x)):
            raise ShapeError(f"the input shape {x} has no feature axis. Add `reshape: [1]` before this layer.")
        return (*x[:-1], self.units)

    def parameters(self, x: Shape) -> dict[str, Parameter]:
        feature_count = x[-1]
        units_are_contiguous = self.units >= min(feature_count, _MIN_CONTIGUOUS_UNITS)
        memory_order = (1, 0) if units_are_contiguous else (0, 1)
        weight = Parameter((self.units, feature_count), self.init, order=memory_order, tie=self.tie)
        return self.declare_weight_and_bias(weight, bias_size=self.units)

    def count_multiply_adds(self, x: Shape) -> int:
        return math.prod(x) * self.units

    def forward(self, ctx: Context, x: Array) -> Array:
        x_rows = ctx.ops.reshape(x, (-1, x.shape[-1]))  # (rows, C)
        ctx.save(x_rows)
        y_rows = ctx.ops.matmul(x_rows, ctx.params["weight"].T, ctx.params.get("bias"))  # (rows, units)
        return y_rows.reshape(ctx.output_shapes[0])

    def backward(self, ctx: Context, dy: Array) -> Array:
        ops = ctx.ops
        (x_rows,) = ctx.saved
        dy_rows = ops.reshape(dy, (-1, self.units))
        ops.matmul(dy_rows.T, x_rows, out=ctx.grads["weight"])
        if self.bias:
            ops.sum(dy_rows, [0], out=ctx.grads["bias"])
        if not ctx.needs[0]:
            return None
        return ops.matmul(dy_rows, ctx.params["weight"]).reshape(ctx.input_shapes[0])


class MatMul(Layer):
    """Batched matrix multiplication of two inputs.

    y = coeff · a b

    Shape: (…, M, K) and (…, K, P) → (…, M, P), after any transposition. The leading axes broadcast.
    """

    kind: ClassVar = "matmul"
    mixes_time_steps: ClassVar = True  # as in attention
    transpose_a: bool = Field(default=False, description="Swap the last two axes of the first input.")
    transpose_b: bool = Field(default=False, description="Swap the last two axes of the second input.")
    coeff: Number = Field(default=1.0, description="A factor for the result.")

    def output_shape(self, a: Shape, b: Shape) -> Shape:
        if min(len(a), len(b)) < 2:
            raise ShapeError(f"both inputs need at least 2 axes; got the shapes {a} and {b}. Add a reshape.")
        a_rows, a_columns = _get_matrix_shape(a, self.transpose_a)
        b_rows, b_columns = _get_matrix_shape(b, self.transpose_b)
        if a_columns != b_rows:
            raise ShapeError(
                f"cannot multiply {a} by {b}: the first matrix has {a_columns} columns, but the second has {b_rows} "
                "rows. Set 'transpose_a' or 'transpose_b', or change a size."
            )
        # np.broadcast_shapes would convert the symbolic batch size to a plain int.
        rank = max(len(a), len(b))
        padded_a = (1,) * (rank - len(a)) + a
        padded_b = (1,) * (rank - len(b)) + b
        leading_shape = []
        for a_size, b_size in zip(padded_a[:-2], padded_b[:-2], strict=True):
            if a_size != b_size and 1 not in (a_size, b_size):
                raise ShapeError(
                    f"the leading axes of {a} and {b} do not broadcast: sizes must be equal or 1. Add a reshape."
                )
            leading_shape.append(max(a_size, b_size))
        return (*leading_shape, a_rows, b_columns)

    def count_multiply_adds(self, a: Shape, b: Shape) -> int:
        _, inner_size = _get_matrix_shape(a, self.transpose_a)
        return math.prod(self.output_shape(a, b)) * inner_size

    def forward(self, ctx: Context, a: Array, b: Array) -> Array:
        if self.transpose_a:
            a = a.mT
        if self.transpose_b:
            b = b.mT
        ctx.save(a, b)
        return self._multiply_by_coeff(ctx, ctx.ops.matmul(a, b))

    def backward(self, ctx: Context, dy: Array) -> tuple[Array, Array]:
        ops = ctx.ops
        a, b = ctx.saved  # already transposed
        a_shape, b_shape = ctx.input_shapes
        dy = self._multiply_by_coeff(ctx, dy)
        da = db = None
        if ctx.needs[0]:
            da = ops.matmul(b, dy.mT) if self.transpose_a else ops.matmul(dy, b.mT)
            da = ops.sum_to(da, a_shape)
        if ctx.needs[1]:
            db = ops.matmul(dy.mT, a) if self.transpose_b else ops.matmul(a.mT, dy)
            db = ops.sum_to(db, b_shape)
        return da, db

    def _multiply_by_coeff(self, ctx: Context, array: Array) -> Array:
        if self.coeff == 1:
            return array
        return ctx.ops.map(lambda value: value * self.coeff, array)


def _get_matrix_shape(shape: Shape, transposed: bool) -> tuple[int, int]:
    row_count, column_count = shape[-2:]
    return (column_count, row_count) if transposed else (row_count, column_count)
