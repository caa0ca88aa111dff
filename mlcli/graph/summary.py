"""The output shapes, parameter count, FLOPs and activation memory of each layer of a model."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from mlcli.graph.ir import Graph, Node
from mlcli.utils.shapes import N, Shape, is_batched

FLOAT32_BYTES = 4


class LayerCost(NamedTuple):
    """The cost of a layer, a container or a whole model.

    Attributes:
        parameters: The number of trainable values. A tied weight counts only in the layer that declares it.
        flops: The FLOPs of the matrix multiplications in one sample's forward pass, at two per multiply-add.
        activation_bytes: The size of one sample's outputs, before fusion eliminates some of them.
    """

    parameters: int
    flops: int
    activation_bytes: int


class LayerSummary(NamedTuple):
    path: str
    kind: str
    depth: int  # the number of enclosing containers
    shapes: list[Shape]  # of the outputs
    cost: LayerCost  # for a container, the sum over its layers


def summarize_graph(graph: Graph) -> tuple[list[LayerSummary], LayerCost]:
    """Return a summary of each layer and container in config order, and the total cost."""
    node_costs = {node: _compute_node_cost(graph, node) for node in graph.nodes}
    summaries = []
    for entry in graph.entries:
        output_shapes = [graph.shapes[value] for value in entry.outputs]
        cost = _sum_costs([node_costs[node] for node in entry.nodes])
        summaries.append(LayerSummary(entry.path, entry.kind, entry.depth, output_shapes, cost))
    return summaries, _sum_costs(list(node_costs.values()))


def _sum_costs(costs: Sequence[LayerCost]) -> LayerCost:
    return LayerCost(
        sum(cost.parameters for cost in costs),
        sum(cost.flops for cost in costs),
        sum(cost.activation_bytes for cost in costs),
    )


def _compute_node_cost(graph: Graph, node: Node) -> LayerCost:
    parameter_count = 0
    for local_name, name in node.parameters.items():
        parameter = graph.parameters[name]
        is_tied = name != f"{node.path}.{local_name}"
        if parameter.learned and not is_tied:
            parameter_count += math.prod(parameter.shape)

    input_shapes = [graph.shapes[value] for value in node.inputs]
    flops = 2 * node.layer.count_multiply_adds(*input_shapes)
    output_bytes = 0
    if not node.layer.returns_views:
        output_bytes = FLOAT32_BYTES * sum(math.prod(graph.shapes[value]) for value in node.outputs)

    # The graph's shapes have the placeholder batch size N.
    has_batch_axis = any(is_batched(graph.shapes[value]) for value in graph.inputs.values())
    sample_count = N if has_batch_axis else 1
    return LayerCost(parameter_count, flops // sample_count, output_bytes // sample_count)
