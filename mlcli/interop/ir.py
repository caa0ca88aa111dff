"""Format-neutral intermediate representation of an imported model.

The IR is a DAG of layers in which each node references its inputs. No list of nodes exists, so a node that no graph
output depends on is dropped implicitly. A pattern match can therefore replace a node by building a new one.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from mlcli.errors import InputError
from mlcli.graph.ir import infer_output_shapes
from mlcli.layers import Layer
from mlcli.utils.shapes import Shape


class UnsupportedOperatorError(Exception):
    """Raised when no mlcli layer can express a node of the source model.

    The message is a noun phrase that completes "<operator> with ...", such as "mode=reflect".
    """


class UnsupportedNode(NamedTuple):
    """A node of the source model that cannot be imported."""

    reason: str
    node_name: str


@dataclass(eq=False)
class LayerNode:
    """One layer applied to its inputs. Nodes compare and hash by identity.

    Attributes:
        layer: None for a graph input, and for the placeholder of an unsupported node.
        weights: The layer's parameter arrays, by parameter name.
        name: The layer's name in the source model, or "" if it has none.
        unsupported: If set, the import fails when a graph output depends on this node.
        view_consumers: The consumers that only reshape, transpose or slice an output of this node, by output index
            and layer repr. `apply_layer` reuses them (common subexpression elimination).
    """

    layer: Layer | None
    inputs: tuple[LayerOutput, ...]
    output_shapes: list[Shape]
    weights: Mapping[str, np.ndarray] = field(default_factory=dict)
    name: str = ""
    unsupported: UnsupportedNode | None = None
    view_consumers: dict[tuple[int, str], LayerNode] = field(default_factory=dict)

    @property
    def outputs(self) -> list[LayerOutput]:
        return [LayerOutput(self, index) for index in range(len(self.output_shapes))]


class LayerOutput(NamedTuple):
    """One output of a `LayerNode`: an edge of the graph."""

    producer: LayerNode
    output_index: int = 0

    @property
    def shape(self) -> Shape:
        return self.producer.output_shapes[self.output_index]

    @property
    def producer_input(self) -> LayerOutput:
        """The first input of the node that produces this output."""
        return self.producer.inputs[0]

    def match_layer[LayerT: Layer](self, layer_type: type[LayerT]) -> LayerT | None:
        """Return the layer that produces this output if it is a `layer_type`, otherwise None."""
        layer = self.producer.layer
        return layer if isinstance(layer, layer_type) else None


class LayerGraph(NamedTuple):
    """A translated model. `inputs` is keyed by the input names of the source model."""

    inputs: dict[str, LayerOutput]
    outputs: list[LayerOutput]

    def find_unsupported_nodes(self) -> dict[str, list[str]]:
        """Return the names of the unsupported nodes that the outputs depend on, grouped by reason."""
        nodes = sort_topologically(self.outputs)
        # A source node has one placeholder per output, so remove the duplicates.
        unsupported_nodes = dict.fromkeys(node.unsupported for node in nodes if node.unsupported)
        names_by_reason: dict[str, list[str]] = {}
        for reason, node_name in unsupported_nodes:
            names_by_reason.setdefault(reason, []).append(node_name)
        return names_by_reason

    def require_supported_nodes(self) -> None:
        """Raise one `InputError` that lists every unsupported node, if there are any."""
        if names_by_reason := self.find_unsupported_nodes():
            lines = ["The model has nodes that mlcli does not support. Replace or remove them, and export it again."]
            lines += [f"  {reason}: {', '.join(names)}" for reason, names in names_by_reason.items()]
            raise InputError("\n".join(lines))


def create_graph_input(shape: Shape) -> LayerOutput:
    """Create a graph input. `shape` starts with the symbolic size `N` if the model has a batch axis."""
    return LayerOutput(LayerNode(layer=None, inputs=(), output_shapes=[shape]))


def apply_layer(layer: Layer, *inputs: LayerOutput, name: str = "", **weights: np.ndarray | None) -> LayerOutput:
    """Create a node that applies `layer` to `inputs`.

    Args:
        layer: The layer to apply.
        *inputs: The layer's inputs.
        name: The layer's name in the source model.
        **weights: An array for each of the layer's parameters. Entries that are None are dropped.

    Returns:
        The node's first output. `.producer.outputs` lists all of them.

    Raises:
        UnsupportedOperatorError: If a weight has the wrong shape or is not finite.
        InputError: If the layer does not accept the shapes of `inputs`.
    """
    input_shapes = [layer_input.shape for layer_input in inputs]
    arrays = {key: array for key, array in weights.items() if array is not None}
    node = LayerNode(layer, inputs, infer_output_shapes(layer, input_shapes), arrays, name)
    for key, parameter in layer.parameters(*input_shapes).items():
        if arrays[key].shape != parameter.shape:
            raise UnsupportedOperatorError(f"a {key} of shape {arrays[key].shape} (expected {parameter.shape})")
        if not np.isfinite(arrays[key]).all():
            raise UnsupportedOperatorError("a non-finite constant")
    if layer.returns_views and len(inputs) == 1:
        producer, output_index = inputs[0]
        node = producer.view_consumers.setdefault((output_index, repr(layer)), node)
    return LayerOutput(node)


def sort_topologically(outputs: Iterable[LayerOutput]) -> list[LayerNode]:
    """Return the nodes that `outputs` depend on in depth-first post-order, which keeps each branch contiguous."""
    visited: dict[LayerNode, None] = {}  # an ordered set
    stack = [output.producer for output in reversed(list(outputs))]
    while stack:
        producers = (layer_input.producer for layer_input in stack[-1].inputs)
        unvisited_producer = next((producer for producer in producers if producer not in visited), None)
        if unvisited_producer is None:
            visited[stack.pop()] = None
        else:
            stack.append(unvisited_producer)
    return list(visited)
