"""Builds an ONNX graph layer by layer. `mlcli.interop.writing` exports `Writer` and `writes` to users."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from mlcli.errors import InputError
from mlcli.graph.ir import Graph, Node
from mlcli.layers import Layer
from mlcli.utils.shapes import Shape

OPSET_VERSION = 20
IR_VERSION = 9

LAYER_WRITERS: dict[type[Layer], Callable[..., str | Sequence[str]]] = {}


def writes[Function: Callable[..., str | Sequence[str]]](*layer_types: type[Layer]) -> Callable[[Function], Function]:
    """Register the decorated function as the ONNX exporter of one or more layer classes.

    The function is called as `function(writer, layer, *input_names)`. It adds nodes of opset 20 to the `Writer`, and
    returns the name of the layer's output, or a sequence of names if the layer has several outputs.

    Args:
        *layer_types: The layer classes to export. Subclasses are not included.

    Returns:
        A decorator that returns the function unchanged.

    Example:
        @writes(Square)
        def write_square(writer, layer, x):
            return writer.op("Mul", x, x)
    """

    def register_writer(function: Function) -> Function:
        LAYER_WRITERS.update(dict.fromkeys(layer_types, function))
        return function

    return register_writer


class Writer:
    """An ONNX graph under construction. Values are referred to by name.

    Functions registered with `writes` use `op`, `op_with`, `scaled`, `weight`, `array`, `shapes` and `result_shapes`.
    Those members are public API. The last four refer to the layer that is being exported.

    Attributes:
        nodes: The ONNX nodes, in topological order.
        initializers: The weights and other constants, by name.
        integers: Names of the graph inputs that are int64 token ids. All other inputs are float32.
        name_prefix: Prefix of the names of new nodes.
    """

    _layer_node: Node  # set by `add_layer`

    def __init__(self, graph: Graph, state_dict: Mapping[str, np.ndarray]) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: dict[str, onnx.TensorProto] = {}
        self.integers: set[str] = set()
        self.name_prefix = ""
        self._graph = graph
        self._state_dict = state_dict

    def add_layer(self, layer_node: Node, input_names: Sequence[str]) -> list[str]:
        """Call the function that is registered for the node's layer, and return the names of the layer's outputs."""
        layer_type = type(layer_node.layer)
        if layer_type not in LAYER_WRITERS:
            raise InputError(
                f"Layer {layer_node.path} is a {layer_type.__name__}, which has no ONNX exporter. "
                "Register one with mlcli.interop.writing.writes.",
                layer_node.location,
            )
        self._layer_node = layer_node
        self.name_prefix = layer_node.path
        output_names = LAYER_WRITERS[layer_type](self, layer_node.layer, *input_names)
        return [output_names] if isinstance(output_names, str) else list(output_names)

    @property
    def shapes(self) -> list[Shape]:
        """The shapes of the layer's inputs, including the batch axis."""
        return [self._graph.shapes[value] for value in self._layer_node.inputs]

    @property
    def result_shapes(self) -> list[Shape]:
        """The shapes of the layer's outputs, including the batch axis."""
        return [self._graph.shapes[value] for value in self._layer_node.outputs]

    def array(self, key: str) -> np.ndarray:
        """Return the values of the layer's parameter `key`, such as "weight"."""
        return self._state_dict[self._layer_node.parameters[key]]

    def weight(self, key: str, values: np.ndarray | None = None) -> str | None:
        """Store a parameter of the layer as an initializer.

        Args:
            key: The parameter's name in the layer, such as "weight" or "bias".
            values: The array to store, if ONNX needs another layout than `array(key)`. Without it, a parameter
                that is tied between layers is stored once.

        Returns:
            The initializer's name, or None if the layer has no such parameter.
        """
        if key not in self._layer_node.parameters:
            return None
        if values is None:
            return self._add_initializer(self._layer_node.parameters[key], self.array(key))
        return self._add_initializer(f"{self.name_prefix}.{key}", values)

    def op(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """Add a node with one output.

        Args:
            operator: The ONNX operator, such as "Relu".
            *inputs: Each is the name of a value, None for an omitted optional input, or an array-like that becomes
                a float32 or int64 initializer.
            **attributes: The node's attributes. Those that are None are omitted.

        Returns:
            The name of the node's output.
        """
        return self.op_with(1, operator, *inputs, **attributes)[0]

    def op_with(self, output_count: int, operator: str, *inputs: Any, **attributes: Any) -> list[str]:
        """Add a node with `output_count` outputs, and return their names. The other arguments are those of `op`."""
        node_name = f"{self.name_prefix}/{operator}_{len(self.nodes)}"
        input_names = []
        for index, value in enumerate(inputs):
            if value is None:
                input_names.append("")
            elif isinstance(value, str):
                input_names.append(value)
            else:
                input_names.append(self._add_initializer(f"{node_name}:in{index}", value))
        while input_names and not input_names[-1]:
            input_names.pop()
        output_names = [f"{node_name}:{index}" for index in range(output_count)]
        self.nodes.append(helper.make_node(operator, input_names, output_names, node_name, **attributes))
        return output_names

    def scaled(self, x: str, factor: float) -> str:
        """Return the name of x · factor. Adds no node if `factor` is 1."""
        return x if factor == 1 else self.op("Mul", x, float(factor))

    def _add_initializer(self, name: str, values: Any) -> str:
        array = np.asarray(values)
        # NumPy gives an empty list a float dtype, but here it is always a list of sizes or axes.
        dtype = np.float32 if array.dtype.kind == "f" and array.size else np.int64
        self.initializers[name] = numpy_helper.from_array(array.astype(dtype), name)
        return name
