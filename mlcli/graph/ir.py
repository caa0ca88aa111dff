"""The intermediate representation of a model: a flat list of nodes that read and write numbered values."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from mlcli.errors import InputError, Location, suggest_names
from mlcli.layers.base import Layer, Parameter, ShapeError, ValueId
from mlcli.utils.shapes import BatchSize, Shape, is_batched


@dataclass(frozen=True, eq=False)
class Node:
    """One application of a layer. Nodes compare and hash by identity.

    Attributes:
        path: The dotted path of the layer, such as `residual_0.conv2d_1`.
        layer: The layer to run.
        inputs: The values that it reads.
        outputs: The values that it writes.
        parameters: Maps each key of `Layer.parameters` to the parameter's name in `Graph.parameters`.
        location: The config line of the layer.
    """

    path: str
    layer: Layer
    inputs: tuple[ValueId, ...]
    outputs: tuple[ValueId, ...]
    parameters: Mapping[str, str] = field(default_factory=dict)
    location: Location | None = None


@dataclass
class LayerEntry:
    """A layer or container of the config, for displaying the model as a tree."""

    path: str
    kind: str
    depth: int  # the number of enclosing containers
    nodes: list[Node] = field(default_factory=list)  # includes the nodes of nested layers
    outputs: Sequence[ValueId] = ()


@dataclass
class Graph:
    """A model with its containers flattened and its shapes inferred.

    Attributes:
        nodes: The nodes in topological order.
        shapes: The shape of each value, with the symbolic batch size N.
        inputs: The value of each named input.
        label: The value that holds the labels.
        outputs: The values that the model returns.
        names: The values of each input, layer path and named output.
        parameters: The declaration of each parameter, by the name that checkpoints use. A tied one appears once.
        entries: The layers and containers of the config, in depth-first order.
    """

    nodes: list[Node] = field(default_factory=list)
    shapes: list[Shape] = field(default_factory=list)
    inputs: dict[str, ValueId] = field(default_factory=dict)
    label: ValueId = -1
    outputs: list[ValueId] = field(default_factory=list)
    names: dict[str, Sequence[ValueId]] = field(default_factory=dict)
    parameters: dict[str, Parameter] = field(default_factory=dict)
    entries: list[LayerEntry] = field(default_factory=list)

    # Structure

    def add_value(self, shape: Shape) -> ValueId:
        self.shapes.append(shape)
        return len(self.shapes) - 1

    def get_value(self, name: str, location: Location | None = None) -> ValueId:
        """Return the value with the dotted `name`, or raise `InputError` unless there is exactly one."""
        if name not in self.names:
            raise InputError(f"The model has no value named '{name}'. {suggest_names(name, self.names)}", location)
        values = self.names[name]
        if len(values) != 1:
            raise InputError(f"'{name}' has {len(values)} outputs. Name them with 'outputs', and select one.", location)
        return values[0]

    def get_producer(self, value: ValueId) -> Node | None:
        """Return the node that computes `value`, or None for an input or the label."""
        return next((node for node in reversed(self.nodes) if value in node.outputs), None)

    def find_dependencies(self, targets: Iterable[ValueId]) -> tuple[list[Node], set[ValueId]]:
        """Return the nodes that compute `targets`, in topological order, and the targets with all their ancestors."""
        values = set(targets)
        nodes = []
        for node in reversed(self.nodes):
            if not values.isdisjoint(node.outputs):
                values.update(node.inputs)
                nodes.append(node)
        nodes.reverse()
        return nodes, values

    # Layer traits

    def has_independent_samples(self, targets: Iterable[ValueId], training: bool = False) -> bool:
        """Return whether each sample's `targets` depend on that sample alone, so that any batch size gives the same.

        That requires that no layer mixes samples, and that axis 0, and no other, is the batch axis of every value.
        """
        nodes, values = self.find_dependencies(targets)
        if not all(_has_only_leading_batch_axis(self.shapes[value]) for value in values):
            return False
        return not any(self._mixes_samples(node, training) for node in nodes)

    def supports_sharding(self, targets: Sequence[ValueId]) -> bool:
        """Return whether workers that each take a shard of a batch compute the same `targets` as one process.

        Layers with batch statistics qualify, because they combine them across shards.
        """
        if not self.has_independent_samples(targets):
            return False
        nodes, _ = self.find_dependencies(targets)
        return all(node.layer.uses_batch_statistics or not self._mixes_samples(node, training=True) for node in nodes)

    def uses_batch_statistics(self) -> bool:
        """Return whether any layer computes statistics over the batch in training, and so needs 2 or more samples."""
        return any(node.layer.uses_batch_statistics for node in self.nodes)

    def supports_incremental_decoding(self, targets: Sequence[ValueId]) -> bool:
        """Return whether `targets` can be computed one time step at a time, for a sequence of any length.

        That requires that axis 1 of every value is the input's time axis, and that only stateful layers mix its steps.
        """
        batch_and_time = self.shapes[next(iter(self.inputs.values()))][:2]
        for node in self.find_dependencies(targets)[0]:
            layer = node.layer
            if any(self.shapes[value][:2] != batch_and_time for value in node.outputs):
                return False
            if layer.limits_sequence_length or (layer.mixes_time_steps and not layer.carries_state):
                return False
        return True

    def find_vocabulary_sizes(self) -> dict[ValueId, int]:
        """Map each value from which token ids are computed to the size of the smallest vocabulary that it reaches."""
        sizes: dict[ValueId, int] = {}
        for node in self.nodes:
            size = node.layer.get_vocabulary_size()
            if size is None:
                continue
            _, values = self.find_dependencies(node.inputs)
            for value in values:
                sizes[value] = min(sizes.get(value, size), size)
        return sizes

    def _mixes_samples(self, node: Node, training: bool) -> bool:
        input_shapes = [self.shapes[value] for value in node.inputs]
        return node.layer.depends_on_other_samples(input_shapes, training)


def _has_only_leading_batch_axis(shape: Shape) -> bool:
    return is_batched(shape) and not any(isinstance(size, BatchSize) for size in shape[1:])


def infer_output_shapes(layer: Layer, input_shapes: Sequence[Shape]) -> list[Shape]:
    """Call `layer.output_shape`, and return a list even if there is one output."""
    shapes = layer.output_shape(*input_shapes)
    return shapes if isinstance(shapes, list) else [tuple(shapes)]


@contextlib.contextmanager
def locate_shape_errors(path: str, location: Location | None) -> Iterator[None]:
    """Convert a `ShapeError` to an `InputError` with the layer's path and config line."""
    try:
        yield
    except ShapeError as error:
        raise InputError(f"Layer {path}: {error.message}", location) from None
