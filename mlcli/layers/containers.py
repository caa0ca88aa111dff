"""Layers that contain other layers. They have no passes of their own: they add their children to the graph."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field, PlainValidator

from mlcli.config.fields import Integer
from mlcli.layers.arithmetic import Eltwise
from mlcli.layers.base import GraphScope, Layer, ShapeError, ValueId
from mlcli.layers.merging import Concat
from mlcli.layers.parser import LayerSpecs, parse_layers

LayerList = Annotated[tuple[Layer, ...], PlainValidator(parse_layers, json_schema_input_type=LayerSpecs)]


class Sequential(Layer):
    """Runs `layers` in order.

    Inside the container, `input` names the container's input, and `from` connects the layers into any acyclic graph.
    """

    kind: ClassVar = "sequential"
    positional: ClassVar = ("layers",)
    layers: LayerList = Field(description="The layers, in execution order.")

    def add_to_graph(self, scope: GraphScope, *inputs: ValueId) -> list[ValueId]:
        return scope.add_sequence(self.layers, inputs)

    def get_first_layer(self) -> Layer:
        return self.layers[0].get_first_layer() if self.layers else self


class Residual(Layer):
    """Adds a skip connection around `layers`.

    y = layers(x) + shortcut(x)

    Both terms must have the same shape. Without `shortcut`, the second term is x.
    """

    kind: ClassVar = "residual"
    positional: ClassVar = ("layers", "shortcut")
    layers: LayerList = Field(description="The layers of the main branch.")
    shortcut: LayerList = Field(default=(), description="The layers of the skip connection.")

    def add_to_graph(self, scope: GraphScope, *inputs: ValueId) -> list[ValueId]:
        main_outputs = scope.add_sequence(self.layers, inputs)
        shortcut_outputs = scope.add_sequence(self.shortcut, inputs, namespace="shortcut")
        terms = [*main_outputs, *shortcut_outputs]
        if len(terms) != 2:
            raise ShapeError(
                "'layers' and 'shortcut' must have one output each; "
                f"got {len(main_outputs)} and {len(shortcut_outputs)}."
            )
        main_shape, shortcut_shape = map(scope.get_shape, terms)
        if main_shape != shortcut_shape:
            raise ShapeError(
                f"the output shape of 'layers' is {main_shape}, but that of 'shortcut' is {shortcut_shape}. Keep the "
                "shape (with `padding: same`), or add a 'shortcut' that changes it too, such as a 1×1 conv2d."
            )
        return scope.add_node(Eltwise(), terms)


class Parallel(Layer):
    """Runs each of `branches` on the same input, and merges their outputs.

    `concat` joins the outputs along `axis`, `sum`, `prod` and `max` combine them elementwise, and `none` returns all
    of them.
    """

    kind: ClassVar = "parallel"
    positional: ClassVar = ("branches", "merge")
    branches: LayerList = Field(description="The branches. Each is a layer or a list of layers.")
    merge: Literal["concat", "sum", "prod", "max", "none"] = Field(
        default="concat", description="How to merge the outputs."
    )
    axis: Integer = Field(default=1, description="The axis for `merge: concat`.")

    def add_to_graph(self, scope: GraphScope, *inputs: ValueId) -> list[ValueId]:
        branch_outputs = scope.add_branches(self.branches, inputs)
        if self.merge == "none" or len(branch_outputs) < 2:
            return branch_outputs
        if self.merge == "concat":
            return scope.add_node(Concat(axis=self.axis), branch_outputs)
        return scope.add_node(Eltwise(op=self.merge), branch_outputs)
