"""Graph construction: resolves names, flattens containers, infers shapes and declares parameters."""

import functools
import inspect
import math
from collections.abc import Mapping, Sequence

from mlcli.config.layer_names import assign_layer_names
from mlcli.errors import InputError, Location, suggest_names
from mlcli.graph.config import ModelConfig
from mlcli.graph.ir import Graph, LayerEntry, Node, infer_output_shapes, locate_shape_errors
from mlcli.layers.base import Layer, Parameter, ShapeError, ValueId
from mlcli.layers.parser import check_container_depth, check_layer_count
from mlcli.utils.formatting import format_count
from mlcli.utils.shapes import N, Shape, is_batched

MAX_RANK = 16
MAX_SAMPLE_ELEMENTS = 10**18  # in one sample of one value
MAX_EDGES = 200_000  # the inputs and outputs of all layers


def build_graph(
    config: ModelConfig, input_shapes: Mapping[str, Shape], label_shape: Shape = (), vocabulary_size: int | None = None
) -> Graph:
    """Build the graph of a model.

    Args:
        config: The model's layers.
        input_shapes: The shape of one sample of each input, or the complete shape if `config.batched` is False.
        label_shape: The same for the label. `config.label` overrides it.
        vocabulary_size: The number of distinct tokens in the data, for `vocab` and `units: vocab`.

    Raises:
        InputError: If a name is unknown or duplicated, shapes are incompatible, or the model exceeds a size limit.
    """
    graph = Graph()
    batch_shape = (N,) if config.batched else ()
    for name, shape in input_shapes.items():
        if len(shape) >= MAX_RANK or min(shape, default=1) < 1:
            raise InputError(
                f"Input '{name}' must have fewer than {MAX_RANK} axes, none of them empty; got the shape {shape}.",
                config.get_location("input"),
            )
        graph.inputs[name] = graph.add_value((*batch_shape, *shape))
    if config.label is not None:
        label_shape = config.label
    graph.label = graph.add_value((*batch_shape, *label_shape))

    input_values = list(graph.inputs.values())
    graph.names["input"] = input_values
    graph.names["label"] = [graph.label]
    for name, value in graph.inputs.items():
        graph.names[name] = [value]

    root_scope = _LayerScope(_GraphBuilder(graph, vocabulary_size), path="", entries=(), location=None)
    root_namespace = _Namespace(graph, prefix="", local_names=dict(graph.names))
    graph.outputs = root_scope.add_layers(config.layers, input_values, root_namespace, is_sequential=True)
    if config.outputs:
        graph.outputs = [graph.get_value(name, config.get_location("outputs")) for name in config.outputs]
    return graph


class _GraphBuilder:
    """The graph under construction, and the state that all scopes of one model share."""

    def __init__(self, graph: Graph, vocabulary_size: int | None) -> None:
        self.graph = graph
        self.vocabulary_size = vocabulary_size
        self._edge_count = 0
        # Maps each `<path>.<key>` to a name in `graph.parameters`. The two differ for a tied parameter.
        self._canonical_names: dict[str, str] = {}

    def add_to_edge_count(self, count: int, location: Location | None) -> None:
        """Enforce `MAX_EDGES`. A container can duplicate its inputs, so a few layers could create billions of edges."""
        self._edge_count += count
        if self._edge_count > MAX_EDGES:
            raise InputError(f"The layers exceed the limit of {MAX_EDGES:,} inputs and outputs in total.", location)

    def declare_parameter(self, path: str, key: str, parameter: Parameter) -> str:
        """Add the parameter `key` of the layer at `path`, and return its name in `graph.parameters`."""
        if is_batched(parameter.shape):
            raise ShapeError(
                f"the parameter '{key}' would have the shape {parameter.shape}, which depends on the batch size."
            )
        name = f"{path}.{key}"
        if parameter.tie is None:
            self.graph.parameters[name] = parameter
            return self._canonical_names.setdefault(name, name)
        tied_name = self._find_tied_parameter(path, key, parameter.tie)
        tied_shape = self.graph.parameters[tied_name].shape
        if tied_shape != parameter.shape:
            raise ShapeError(
                f"tied parameters must have equal shapes, but '{key}' is {parameter.shape} "
                f"and '{tied_name}' is {tied_shape}."
            )
        return self._canonical_names.setdefault(name, tied_name)

    def _find_tied_parameter(self, path: str, key: str, tied_layer: str) -> str:
        """Search the container of the layer at `path`, and then each enclosing one."""
        containers = path.split(".")[:-1]
        for depth in reversed(range(len(containers) + 1)):
            name = ".".join([*containers[:depth], tied_layer, key])
            if name in self._canonical_names:
                return self._canonical_names[name]
        suffix = f".{key}"
        candidates = [name.removesuffix(suffix) for name in self._canonical_names if name.endswith(suffix)]
        raise ShapeError(
            f"'tie' matches no earlier layer '{tied_layer}' with a {key}. {suggest_names(tied_layer, candidates)}"
        )


class _Namespace:
    """The names that `from` can use in one container. Each is also registered in the graph, with `prefix`."""

    def __init__(self, graph: Graph, prefix: str, local_names: dict[str, Sequence[ValueId]]) -> None:
        self.prefix = prefix
        self._graph = graph
        self._local_names = local_names

    def define_name(self, name: str, values: Sequence[ValueId], location: Location | None) -> None:
        if name in self._local_names or self.prefix + name in self._graph.names:
            raise InputError(f"The name '{name}' is taken in this container. Choose another name.", location)
        self.set_values(name, values)

    def set_values(self, name: str, values: Sequence[ValueId]) -> None:
        self._local_names[name] = values
        self._graph.names[self.prefix + name] = values

    def get_values(self, name: str, location: Location | None) -> Sequence[ValueId]:
        if name not in self._local_names:
            candidates = [candidate for candidate in self._local_names if not candidate.startswith("input.")]
            raise InputError(
                f"Nothing earlier in this container is named '{name}'. {suggest_names(name, candidates)}", location
            )
        return self._local_names[name]


class _LayerScope:
    """Implements `GraphScope` for the layer at `path`."""

    def __init__(
        self, builder: _GraphBuilder, path: str, entries: tuple[LayerEntry, ...], location: Location | None
    ) -> None:
        self._builder = builder
        self._graph = builder.graph
        self._path = path
        self._entries = entries  # from the outermost container down to this layer
        self._location = location
        self._has_node = False

    def get_shape(self, value: ValueId) -> Shape:
        return self._graph.shapes[value]

    def get_vocabulary_size(self) -> int:
        if self._builder.vocabulary_size is None:
            raise ShapeError("the vocabulary size is unknown without token data. Set 'vocab' or 'units' to a number.")
        return self._builder.vocabulary_size

    def add_node(self, layer: Layer, inputs: Sequence[ValueId]) -> list[ValueId]:
        _check_input_count(layer, len(inputs))
        input_shapes = [self.get_shape(value) for value in inputs]
        outputs = []
        for shape in infer_output_shapes(layer, input_shapes):
            _check_output_size(shape)
            outputs.append(self._graph.add_value(shape))

        # A further node of the same layer, such as the activation of a dense layer, is named `<path>.<kind>`.
        path = f"{self._path}.{layer.get_display_name()}" if self._has_node else self._path
        parameter_names = {}
        for key, parameter in layer.parameters(*input_shapes).items():
            parameter_names[key] = self._builder.declare_parameter(path, key, parameter)

        node = Node(path, layer, tuple(inputs), tuple(outputs), parameter_names, self._location)
        self._graph.nodes.append(node)
        self._has_node = True
        for entry in self._entries:
            entry.nodes.append(node)
        return outputs

    def add_sequence(self, layers: Sequence[Layer], inputs: Sequence[ValueId], namespace: str = "") -> list[ValueId]:
        path = f"{self._path}.{namespace}" if namespace else self._path
        return self.add_layers(layers, inputs, self._create_namespace(path, inputs), is_sequential=True)

    def add_branches(self, layers: Sequence[Layer], inputs: Sequence[ValueId]) -> list[ValueId]:
        return self.add_layers(layers, inputs, self._create_namespace(self._path, inputs), is_sequential=False)

    def add_layers(
        self, layers: Sequence[Layer], inputs: Sequence[ValueId], namespace: _Namespace, is_sequential: bool
    ) -> list[ValueId]:
        """Add the children of one container, as `add_sequence` or as `add_branches` describes."""
        check_container_depth(len(self._entries), self._location)
        default_inputs = list(inputs)
        branch_outputs = []
        names = assign_layer_names((layer.get_type_name(), layer.name) for layer in layers)
        for layer, name in zip(layers, names, strict=True):
            location = layer.get_location() or self._location
            layer_inputs = self._resolve_inputs(layer, default_inputs, namespace, location)
            outputs = self._add_repeated_layer(layer, name, layer_inputs, namespace, location)
            _define_output_names(layer, name, outputs, namespace, location)
            if is_sequential:
                default_inputs = outputs
            else:
                branch_outputs.extend(outputs)
        return default_inputs if is_sequential else branch_outputs

    def _create_namespace(self, path: str, inputs: Sequence[ValueId]) -> _Namespace:
        local_names = {"input": inputs}
        for index, value in enumerate(inputs):
            local_names[f"input.{index}"] = [value]
        return _Namespace(self._graph, f"{path}.", local_names)

    def _resolve_inputs(
        self, layer: Layer, default_inputs: Sequence[ValueId], namespace: _Namespace, location: Location | None
    ) -> list[ValueId]:
        if layer.from_ is None:
            value_lists = [default_inputs]
        else:
            value_lists = [namespace.get_values(name, layer.get_location("from")) for name in layer.from_]
        self._builder.add_to_edge_count(sum(map(len, value_lists)), location)  # before the list is built
        return [value for values in value_lists for value in values]

    def _add_repeated_layer(
        self, layer: Layer, name: str, inputs: list[ValueId], namespace: _Namespace, location: Location | None
    ) -> list[ValueId]:
        """Add `layer` once, or with `repeat` as a chain of copies named `<name>.<index>`."""
        check_layer_count(len(self._graph.entries) + (layer.repeat or 1), location)
        if layer.repeat is None:
            return self._add_layer(layer, name, inputs, namespace, location)
        values = inputs
        for index in range(layer.repeat):
            values = self._add_layer(layer, f"{name}.{index}", values, namespace, location)
        namespace.define_name(name, values, location)
        return values

    def _add_layer(
        self, layer: Layer, name: str, inputs: list[ValueId], namespace: _Namespace, location: Location | None
    ) -> list[ValueId]:
        namespace.define_name(name, (), location)  # reports a duplicate name before any error in the layer
        path = namespace.prefix + name
        entry = LayerEntry(path, layer.get_type_name(), depth=len(self._entries))
        self._graph.entries.append(entry)
        scope = _LayerScope(self._builder, path, (*self._entries, entry), location)
        with locate_shape_errors(path, location):
            if not inputs:
                raise ShapeError("the layer has no input. Name one with 'from'.")
            outputs = layer.add_to_graph(scope, *inputs)
        self._builder.add_to_edge_count(len(outputs), location)
        entry.outputs = outputs
        namespace.set_values(name, outputs)
        return outputs


def _define_output_names(
    layer: Layer, name: str, outputs: Sequence[ValueId], namespace: _Namespace, location: Location | None
) -> None:
    if layer.outputs is None:
        return
    if len(layer.outputs) != len(outputs):
        raise InputError(
            f"Layer {namespace.prefix}{name} has {format_count(len(outputs), 'output')}, "
            f"but 'outputs' has {format_count(len(layer.outputs), 'name')}.",
            layer.get_location("outputs"),
        )
    for output_name, value in zip(layer.outputs, outputs, strict=True):
        namespace.define_name(output_name, [value], location)


def _check_output_size(shape: Shape) -> None:
    if len(shape) > MAX_RANK or math.prod(shape) > N * MAX_SAMPLE_ELEMENTS:
        raise ShapeError(
            f"the output shape {shape} exceeds the limit of {MAX_RANK} axes "
            f"or {MAX_SAMPLE_ELEMENTS:.0e} elements per sample."
        )


def _check_input_count(layer: Layer, input_count: int) -> None:
    min_count, max_count = _get_input_count_range(type(layer))
    if min_count <= input_count <= max_count:
        return
    if max_count == math.inf:
        expected = f"{min_count} or more inputs"
    elif min_count != max_count:
        expected = f"{min_count} to {max_count} inputs"
    else:
        expected = format_count(min_count, "input")
    raise ShapeError(
        f"{layer.get_display_name()} takes {expected}, but gets {input_count}. Select the inputs with 'from'."
    )


@functools.cache
def _get_input_count_range(layer_class: type[Layer]) -> tuple[int, float]:
    """Return the minimum and maximum number of inputs, from the signature of `forward`."""
    parameters = list(inspect.signature(layer_class.forward).parameters.values())[2:]  # after self and ctx
    if any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters):
        return max(1, len(parameters) - 1), math.inf
    required_count = sum(1 for parameter in parameters if parameter.default is parameter.empty)
    return required_count, len(parameters)
