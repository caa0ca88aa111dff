"""Converts a `LayerGraph` into the `model` section of a config and a state dict.

The config reads like a handwritten one: it uses short forms, omits default values, writes an activation as the
`activation` field of the preceding layer, and names only the layers that have parameters.
"""

import collections
import re
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mlcli.config.base import to_plain_value
from mlcli.config.layer_names import assign_layer_names
from mlcli.config.yaml import FlowMapping
from mlcli.interop.ir import LayerGraph, LayerNode, LayerOutput, sort_topologically
from mlcli.layers import Layer
from mlcli.layers.linear import WeightedLayer
from mlcli.runs.directory import generate_numbered_names
from mlcli.utils.shapes import is_batched

_PER_AXIS_FIELDS = ("kernel", "stride", "dilation", "padding", "output_padding")  # [3, 3] is abbreviated to 3
_ALWAYS_EMITTED_FIELDS = ("kernel", "op")  # even when they have their default value
_RESERVED_NAMES = ("input", "label")
_MAX_NAME_LENGTH = 80
_IDENTITY_LAYER = "power"  # with default fields; a config needs at least one layer

OutputNames = Mapping[LayerOutput, str]


class ModelDefinition(NamedTuple):
    """The `model` section of a config, and the float32 weights for `Model.load_state_dict`."""

    config: dict[str, Any]
    state_dict: dict[str, np.ndarray]


def emit_model_config(graph: LayerGraph) -> ModelDefinition:
    """Convert `graph` into a model config and its weights.

    Raises:
        InputError: If an output of `graph` depends on an unsupported node.
    """
    graph.require_supported_nodes()
    nodes = [node for node in sort_topologically(graph.outputs) if node.layer is not None]
    inline_activations = _find_inline_activations(nodes, graph.outputs)
    inlined_nodes = set(inline_activations.values())
    nodes = [node for node in nodes if node not in inlined_nodes]

    names = _assign_names(graph.inputs, nodes)
    for node, activation in inline_activations.items():
        names[LayerOutput(activation)] = names[LayerOutput(node)]

    layer_specs = []
    state_dict = {}
    previous_names = _get_names(graph.inputs.values(), names)  # what a layer without `from` reads
    for node in nodes:
        extra_fields = _emit_connection_fields(node, names, previous_names)
        if node in inline_activations:
            extra_fields = {"activation": _emit_layer_spec(inline_activations[node], {})} | extra_fields
        layer_specs.append(_emit_layer_spec(node, extra_fields))
        for key, array in node.weights.items():
            state_dict[f"{names[LayerOutput(node)]}.{key}"] = np.asarray(array, np.float32)
        previous_names = _get_names(node.outputs, names)

    config = _emit_input_fields(list(graph.inputs.values()), names)
    config["layers"] = layer_specs or [_IDENTITY_LAYER]
    output_names = _get_names(graph.outputs, names)
    if output_names != previous_names:
        config["outputs"] = output_names
    return ModelDefinition(config, state_dict)


def _find_inline_activations(
    nodes: Sequence[LayerNode], graph_outputs: Iterable[LayerOutput]
) -> dict[LayerNode, LayerNode]:
    """Map each layer with an `activation` field to the activation node that is its only consumer."""
    consumer_counts = collections.Counter(graph_outputs)
    for node in nodes:
        consumer_counts.update(node.inputs)
    return {
        node.inputs[0].producer: node
        for node in nodes
        if _is_activation_after_weighted_layer(node) and consumer_counts[node.inputs[0]] == 1
    }


def _is_activation_after_weighted_layer(node: LayerNode) -> bool:
    return _get_layer(node).is_activation and node.inputs[0].match_layer(WeightedLayer) is not None


def _assign_names(inputs: Mapping[str, LayerOutput], nodes: Iterable[LayerNode]) -> dict[LayerOutput, str]:
    """Give every layer output and graph input a unique name.

    Layers without weights are emitted without a `name` field, so they must get the name that the graph builder
    generates for them. They are therefore numbered first.
    """
    names: dict[LayerOutput, str] = {}
    used_names = set(_RESERVED_NAMES)
    nodes = sorted(nodes, key=lambda node: bool(node.weights))
    default_names = assign_layer_names((_get_layer(node).kind, None) for node in nodes)
    for node, name in zip(nodes, default_names, strict=True):
        if node.weights:
            # A bare number is an index in an nn.Sequential.
            preferred_name = f"{_get_layer(node).kind}_{node.name}" if node.name.isdigit() else node.name
            name = _find_unused_name(_sanitize_name(preferred_name or name), used_names)
        used_names.add(name)
        for output in node.outputs:
            names[output] = name if len(node.output_shapes) == 1 else f"{name}_{output.output_index}"
            used_names.add(names[output])

    for name, graph_input in inputs.items():
        names[graph_input] = "input" if len(inputs) == 1 else _find_unused_name(_sanitize_name(name), used_names)
        used_names.add(names[graph_input])
    return names


def _sanitize_name(name: str) -> str:
    return re.sub(r"\W+", "_", name).strip("_")[-_MAX_NAME_LENGTH:] or "layer"


def _find_unused_name(name: str, used_names: Container[str]) -> str:
    """Return the first of `name`, `name_2`, `name_3`, ... that is not in `used_names`."""
    return next(candidate for candidate in generate_numbered_names(name, "_") if candidate not in used_names)


def _get_names(outputs: Iterable[LayerOutput], names: OutputNames) -> list[str]:
    return [names[output] for output in outputs]


def _get_layer(node: LayerNode) -> Layer:
    assert node.layer is not None
    return node.layer


def _emit_input_fields(inputs: Sequence[LayerOutput], names: OutputNames) -> dict[str, Any]:
    """Emit `batched`, and `input` or `inputs`. The shapes exclude the batch axis."""
    fields: dict[str, Any] = {}
    if is_batched(inputs[0].shape):
        shapes = {names[graph_input]: list(graph_input.shape[1:]) for graph_input in inputs}
    else:
        fields["batched"] = False
        shapes = {names[graph_input]: list(graph_input.shape) for graph_input in inputs}
    if len(inputs) == 1:
        fields["input"] = shapes["input"]
    else:
        fields["inputs"] = shapes
    return fields


def _emit_connection_fields(node: LayerNode, names: OutputNames, previous_names: list[str]) -> dict[str, Any]:
    """Emit `name`, `from` and `outputs`, each only where it is needed."""
    input_names = _get_names(node.inputs, names)
    output_names = _get_names(node.outputs, names)
    fields: dict[str, Any] = {}
    if node.weights:
        fields["name"] = output_names[0]
    if input_names != previous_names:
        fields["from"] = input_names[0] if len(input_names) == 1 else input_names
    if len(output_names) > 1:
        fields["outputs"] = output_names
    return fields


def _emit_layer_spec(node: LayerNode, extra_fields: dict[str, Any]) -> str | dict[str, Any]:
    """Emit the shortest of `kind`, `{kind: value}` and `{kind: {field: value}}`."""
    layer = _get_layer(node)
    fields = _emit_layer_fields(layer) | extra_fields
    if not fields:
        return layer.kind
    if not extra_fields and tuple(fields) == layer.positional[:1]:
        return {layer.kind: fields[layer.positional[0]]}
    return {layer.kind: FlowMapping(fields)}


def _emit_layer_fields(layer: Layer) -> dict[str, Any]:
    """Emit the fields that differ from their defaults, positional fields first."""
    declared_fields = type(layer).model_fields
    fields = {}
    for name in dict.fromkeys([*layer.positional, *declared_fields]):
        value = getattr(layer, name)
        if value == declared_fields[name].default and name not in _ALWAYS_EMITTED_FIELDS:
            continue
        is_uniform = name in _PER_AXIS_FIELDS and len(set(value)) == 1
        fields[name] = value[0] if is_uniform else to_plain_value(value)
    return fields
