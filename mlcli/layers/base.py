"""The `Layer` base class, its parameter declarations, and the shape checks that layers share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Protocol, Self

from pydantic import Field, PrivateAttr

from mlcli.config.fields import Name, Names, PositiveInt
from mlcli.config.registry import Registered, is_built_in
from mlcli.errors import InputError
from mlcli.layers.context import Context
from mlcli.layers.initializers import ZEROS, Initializer
from mlcli.utils.shapes import Array, Shape

ValueId = int  # identifies a tensor in a graph


class ShapeError(InputError):
    """Raised by a layer for input shapes that it cannot process.

    The graph prefixes the message with `Layer <path>: ` and adds the config line, so start it in lower case.
    """


@dataclass(frozen=True)
class Parameter:
    """The declaration of a layer's parameter.

    Attributes:
        shape: The logical shape, which is the same as in PyTorch.
        init: The initializer.
        learned: False for running statistics, which are saved in checkpoints but have no gradient.
        order: The axes in memory order, from the slowest to the fastest. None means row-major.
        tie: The name of an earlier layer whose parameter with the same key is used instead of a new one.
        flattened_channels: Set by flatten elimination on a dense weight whose columns are stored in the (H, W, C)
            order of a channels-last image: the channel count C.
    """

    shape: Shape
    init: Initializer = ZEROS
    learned: bool = True
    order: tuple[int, ...] | None = None
    tie: str | None = None
    flattened_channels: int | None = None


class GraphScope(Protocol):
    """The interface through which one layer adds itself to the graph under construction."""

    def get_shape(self, value: ValueId) -> Shape:
        """Return the shape of `value`, with the symbolic batch size N."""

    def get_vocabulary_size(self) -> int:
        """Return the number of distinct tokens in the data, or raise `ShapeError` if it has no vocabulary."""

    def add_node(self, layer: Layer, inputs: Sequence[ValueId]) -> list[ValueId]:
        """Add one node that runs `layer` on `inputs`, and return its outputs."""

    def add_sequence(self, layers: Sequence[Layer], inputs: Sequence[ValueId], namespace: str = "") -> list[ValueId]:
        """Add `layers` as children, and return the outputs of the last one.

        Each reads the outputs of its predecessor, unless it sets `from`. `namespace` becomes a component of their
        paths.
        """

    def add_branches(self, layers: Sequence[Layer], inputs: Sequence[ValueId]) -> list[ValueId]:
        """Add `layers` as children that each read `inputs`, and return the outputs of all of them."""


class Layer(Registered):
    """The base class of all layers.

    A layer holds only its config fields; its arrays are in the `Context`. A subclass implements `forward` and
    `backward`, and overrides `output_shape` and `parameters` as needed. Neither pass may modify its arguments, which
    other layers may share.

    Traits are class attributes that tell the rest of mlcli how to treat a layer, as in `mixes_samples = True`. The
    defaults describe a layer that processes each sample and each time step independently.

    Attributes:
        recordable: Both passes compute only through `ctx.ops` and views, so they can be captured once and replayed.
            A class outside mlcli does not inherit this trait.
        mixes_samples: The output for one sample depends on the other samples of the batch. Prediction then runs all
            samples as one batch, and batches are not sharded across workers. If that depends on fields, shapes or
            the training mode, override `depends_on_other_samples` instead.
        uses_batch_statistics: In training only, the layer mixes samples through statistics that it combines across
            workers with `ctx.shard`. Sharding is therefore allowed, but training avoids batches of one sample.
        mixes_time_steps: The output at one time step depends on other time steps. Unless the layer also
            `carries_state`, text generation runs the model on the whole context window for each new token.
        carries_state: The layer continues a sequence from `ctx.state`, so that processing it in chunks equals
            processing it at once. A state with one entry per sample has the batch on axis 1.
        has_recordable_state: The state is an array that the layer reads only through `ctx.ops`, so that continuing a
            sequence can be captured.
        limits_sequence_length: The layer fails beyond a maximum number of time steps, so text generation needs a
            sliding context window.
        preserves_values: The outputs only copy, select, average or mask input values, so probabilities stay
            probabilities. Losses search through such layers for a final softmax or sigmoid.
        preserves_element_order: Each output has exactly the elements of the input, in the same row-major order.
        returns_views: The outputs are views of the first input wherever its strides allow, and count as no memory.
        is_activation: The layer is an elementwise activation function without parameters.
        takes_token_ids: The input holds token ids. See also `get_vocabulary_size`.
        has_filters: `weight[i]` is the filter that output channel or unit i applies to the input.
        probability_function: "softmax" or "sigmoid" if the layer converts logits to probabilities with that function.
            A loss that includes the function reads the layer's input instead of its output.
    """

    recordable: ClassVar[bool] = True
    mixes_samples: ClassVar[bool] = False
    uses_batch_statistics: ClassVar[bool] = False
    mixes_time_steps: ClassVar[bool] = False
    carries_state: ClassVar[bool] = False
    has_recordable_state: ClassVar[bool] = False
    limits_sequence_length: ClassVar[bool] = False
    preserves_values: ClassVar[bool] = False
    preserves_element_order: ClassVar[bool] = False
    returns_views: ClassVar[bool] = False
    is_activation: ClassVar[bool] = False
    takes_token_ids: ClassVar[bool] = False
    has_filters: ClassVar[bool] = False
    probability_function: ClassVar[Literal["softmax", "sigmoid"] | None] = None

    name: Name | None = Field(default=None, description="The layer's name. Defaults to `<kind>_<n>`.")
    from_: Names | None = Field(default=None, alias="from", description="The names of the layer's inputs.")
    outputs: Names | None = Field(default=None, description="A name for each output.")
    repeat: PositiveInt | None = Field(default=None, description="The number of consecutive copies of the layer.")
    _type_name: str | None = PrivateAttr(None)

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        super().__pydantic_init_subclass__(**options)
        if not is_built_in(cls) and "recordable" not in cls.__dict__:
            cls.recordable = False

    # Computation

    def output_shape(self, *shapes: Shape) -> Shape | list[Shape]:
        """Return the output shape, or a list of shapes for several outputs. Defaults to the first input's shape.

        Args:
            shapes: The shape of each input, including the batch axis.

        Raises:
            ShapeError: If the layer cannot process inputs of these shapes.
        """
        return shapes[0]

    def parameters(self, *shapes: Shape) -> dict[str, Parameter]:
        """Declare the parameters for inputs of `shapes`. The keys index `ctx.params` and `ctx.grads`."""
        return {}

    def forward(self, ctx: Context, *inputs: Array) -> Any:
        """Compute the output, or a tuple of outputs. The signature determines how many inputs the layer takes."""
        raise NotImplementedError(f"{type(self).__name__} does not implement forward().")

    def backward(self, ctx: Context, *gradients: Array) -> Any:
        """Overwrite every array in `ctx.grads`, and return the gradient of the input.

        Args:
            ctx: The context that `forward` received.
            gradients: The gradient of the loss with respect to each output.

        Returns:
            One gradient, or a tuple with one for each input. An entry may be None where `ctx.needs` is False.
        """
        raise NotImplementedError(f"{type(self).__name__} does not implement backward().")

    def count_multiply_adds(self, *shapes: Shape) -> int:
        """Count the multiply-adds in the matrix multiplications and convolutions of the forward pass."""
        return 0

    # Traits that depend on fields or shapes

    def depends_on_other_samples(self, input_shapes: Sequence[Shape], training: bool) -> bool:
        """Return whether the layer mixes samples, for inputs of `input_shapes` in the given mode."""
        return self.mixes_samples or (training and self.uses_batch_statistics)

    def get_vocabulary_size(self) -> int | None:
        """Return the exclusive upper bound of the token ids that the layer takes, or None if it has none."""
        return None

    def get_class_axis(self, input_shape: Shape) -> int | None:
        """Return the non-negative axis along which the output is a distribution over all classes, or None."""
        return None

    def is_output_channels_last(self, input_channels_last: bool) -> bool:
        """Predict whether an (N, C, H, W) output is channels-last in memory. This affects only the speed."""
        return input_channels_last

    def accepts_input_shape(self, shape: Shape, declared_shape: Shape) -> bool:
        """Return whether a layer that was built for a first input of `declared_shape` may run on `shape`.

        `output_shape` and the parameter shapes are checked separately.
        """
        return True

    # Graph construction

    def add_to_graph(self, scope: GraphScope, *inputs: ValueId) -> list[ValueId]:
        """Add the layer's nodes to the graph and return its outputs. A container adds its children instead."""
        return scope.add_node(self, inputs)

    def get_first_layer(self) -> Layer:
        """Return the layer that runs first: this one, or for a sequential container its innermost first child."""
        return self

    def get_type_name(self) -> str:
        """Return the `<kind>` of the default name `<kind>_<n>`. For an expanded block, that is the block's name."""
        return self._type_name or self.get_display_name()

    def copy_with_type_name(self, type_name: str) -> Self:
        layer = self.model_copy()
        layer._type_name = type_name
        return layer


def normalize_axis(axis: int, shape: Shape) -> int:
    """Return `axis` as a non-negative index into `shape`, or raise `ShapeError` if it is out of range."""
    if not -len(shape) <= axis < len(shape):
        raise ShapeError(
            f"axis={axis} is out of range for the input shape {shape}. Axis 0 is the batch, and -1 is the last axis."
        )
    return axis % len(shape)


def check_image_shape(shape: Shape) -> None:
    if len(shape) != 4:
        raise ShapeError(
            f"expected images (N, C, H, W), but the input shape is {shape}. "
            "Move the layer before flatten and dense, or add a reshape such as `reshape: [1, 28, 28]`."
        )


def check_sequence_shape(shape: Shape) -> None:
    if len(shape) != 3:
        raise ShapeError(
            f"expected sequences (N, T, C), but the input shape is {shape}. Add an embedding or a reshape."
        )
