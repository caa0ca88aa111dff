"""The pass that removes the copy in flatten → dense.

Flattening a channels-last image into (C, H, W) order needs a copy. This pass flattens it in its (H, W, C) memory order
instead, which is a view, and has the dense layer store the columns of its weight in the same order.
"""

import collections
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from mlcli.graph.ir import Graph, Node
from mlcli.layers import Dense, Dropout, Flatten, Layer, Transpose
from mlcli.layers.base import ValueId
from mlcli.utils.shapes import CHANNELS_LAST, Shape


class _FlattenMatch(NamedTuple):
    flatten: Node
    dropout: Node | None
    dense: Node


def eliminate_flatten_copies(graph: Graph) -> Graph:
    """Return a copy of `graph` with each flatten → (dropout) → dense rewritten.

    The original flatten and dropout nodes remain for any other consumers, and all value ids stay valid.
    """
    optimized_graph = replace(graph, nodes=[], shapes=list(graph.shapes), parameters=dict(graph.parameters))
    producers = {value: node for node in graph.nodes for value in node.outputs}
    parameter_use_counts = collections.Counter(name for node in graph.nodes for name in node.parameters.values())
    channels_last_images = _find_channels_last_images(graph)
    for node in graph.nodes:
        match = _match_flatten(node, producers)
        if (
            match is not None
            and parameter_use_counts[node.parameters["weight"]] == 1  # a tied weight must keep its column order
            and match.flatten.inputs[0] in channels_last_images
            and len(graph.shapes[match.flatten.outputs[0]]) == 2
        ):
            _append_rewritten_nodes(optimized_graph, match)
        else:
            optimized_graph.nodes.append(node)
    return optimized_graph


def _find_channels_last_images(graph: Graph) -> set[ValueId]:
    images: set[ValueId] = set()
    for node in graph.nodes:
        if node.layer.is_output_channels_last(input_channels_last=node.inputs[0] in images):
            images.update(value for value in node.outputs if len(graph.shapes[value]) == 4)
    return images


def _match_flatten(node: Node, producers: Mapping[ValueId, Node]) -> _FlattenMatch | None:
    """Match flatten → (dropout) → dense, ending at `node`. Subclasses may compute differently, and do not match."""
    if type(node.layer) is not Dense:
        return None
    dropout = None
    predecessor = producers.get(node.inputs[0])
    if predecessor is not None and type(predecessor.layer) is Dropout:
        dropout = predecessor
        predecessor = producers.get(dropout.inputs[0])
    if predecessor is None or type(predecessor.layer) is not Flatten:
        return None
    return _FlattenMatch(flatten=predecessor, dropout=dropout, dense=node)


def _append_rewritten_nodes(graph: Graph, match: _FlattenMatch) -> None:
    """Append (dropout) → transpose → flatten → dense."""
    value = match.flatten.inputs[0]
    image_shape = graph.shapes[value]
    batch_size, channels, height, width = image_shape
    if match.dropout is not None:
        # The mask depends on each element's logical position, so it is the same before the flatten.
        value = _append_node(graph, match.dropout.path, match.dropout.layer, value, image_shape)
    transposed_shape = (batch_size, height, width, channels)
    value = _append_node(graph, match.flatten.path, Transpose(axes=CHANNELS_LAST), value, transposed_shape)
    flat_shape = (batch_size, channels * height * width)
    value = _append_node(graph, match.flatten.path, match.flatten.layer, value, flat_shape)
    graph.nodes.append(replace(match.dense, inputs=(value,)))

    weight_name = match.dense.parameters["weight"]
    graph.parameters[weight_name] = replace(graph.parameters[weight_name], flattened_channels=channels)


def _append_node(graph: Graph, path: str, layer: Layer, input_value: ValueId, output_shape: Shape) -> ValueId:
    output_value = graph.add_value(output_shape)
    graph.nodes.append(Node(path, layer, (input_value,), (output_value,)))
    return output_value
