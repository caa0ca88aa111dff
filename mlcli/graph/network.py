"""A graph bound to its parameters and a backend, with a cache of captured functions."""

import functools
import math
import sys
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mlcli.backends import Backend
from mlcli.errors import InputError
from mlcli.graph.executor import Executor, Observer
from mlcli.graph.ir import Graph, Node, infer_output_shapes, locate_shape_errors
from mlcli.graph.parameters import ParameterStore
from mlcli.graph.passes.batch_splitting import compute_max_batch_size, split_batch
from mlcli.graph.passes.flatten_elimination import eliminate_flatten_copies
from mlcli.graph.passes.fusion import fuse_nodes
from mlcli.layers.base import ShapeError, ValueId
from mlcli.layers.rng import CounterRng
from mlcli.layers.sharding import FULL_BATCH, BatchShard
from mlcli.utils import memory
from mlcli.utils.shapes import Array, BatchSize, Shape, is_batched

_MAX_CACHE_ENTRIES = 64  # each combination of a task and input shapes takes one


@dataclass(slots=True)
class _CacheEntry:
    value: Any = None


class Network:
    """A runnable model: a graph, its parameters and a backend.

    Args:
        graph: The graph from `build_graph`.
        ops: The backend.
        seed: The seed of the initial parameters and of random layers.
        fused: Whether to apply the optimization passes.

    Attributes:
        unoptimized_graph: The `graph` argument.
        graph: The graph that runs, with the same value ids. Fusion depends on the targets, so `forward` applies it.
        max_batch_size: The size of the micro-batches into which evaluation mode splits a batch of large images.
        store: The parameters and their gradients.
        rng: The source of the layers' random numbers.
        observer: Called after each node, for profiling.
    """

    def __init__(self, graph: Graph, ops: Backend, seed: int, fused: bool) -> None:
        self.ops = ops
        self.fused = fused
        self.unoptimized_graph = graph
        self.graph = eliminate_flatten_copies(graph) if fused else graph
        self.max_batch_size = sys.maxsize if ops.name == "cuda" else compute_max_batch_size(self.graph)
        self.store = ParameterStore(self.graph.parameters, ops, seed)
        self.rng = CounterRng(ops, seed)
        self.observer: Observer | None = None
        # The cache holds mutable entries, because the function that fills one differs from call to call.
        self._get_cache_entry = functools.lru_cache(_MAX_CACHE_ENTRIES)(lambda *_key: _CacheEntry())

    # Execution

    def get_sources(self, targets: Iterable[ValueId]) -> list[ValueId]:
        """Return the values that the caller must provide: the inputs, and then the label if `targets` depend on it."""
        source_values = list(self.graph.inputs.values())
        _, dependencies = self.graph.find_dependencies(targets)
        if self.graph.label in dependencies:
            source_values.append(self.graph.label)
        return source_values

    def forward(
        self,
        targets: Sequence[ValueId],
        arrays: Sequence[Array],
        training: bool,
        needs_source_gradients: bool = False,
        states: dict[str, Array] | None = None,
        frozen: Collection[str] = (),
        shard: BatchShard = FULL_BATCH,
    ) -> tuple[Executor, list[Array]]:
        """Run a forward pass on backend arrays.

        Args:
            targets: The values to compute.
            arrays: One array for each value of `get_sources(targets)`.
            training: Whether the layers run in training mode, and save values for the backward pass.
            needs_source_gradients: Whether the backward pass must return the gradients of `arrays`.
            states: The state of each stateful layer, by path. It is updated in place.
            frozen: The names of the parameters that are not trained.
            shard: The rows of the batch that `arrays` hold.

        Returns:
            The executor, which can run the backward pass, and the array of each target.

        Raises:
            InputError: If the number or the shapes of `arrays` are wrong, or the batch does not fit in memory.
        """
        source_values = self.get_sources(targets)
        if len(arrays) != len(source_values):
            names = [*self.graph.inputs, "label"][: len(source_values)]
            raise InputError(f"The model needs one array for each of {names}, but got {len(arrays)}.")
        source_arrays = dict(zip(source_values, arrays, strict=True))
        nodes, _ = self.graph.find_dependencies(targets)
        shapes = self.infer_shapes(nodes, source_arrays)
        if self.fused:
            nodes = fuse_nodes(nodes, targets, self.ops)
        self._check_batch_memory(nodes, shapes, training)

        executor = Executor(
            nodes, shapes, self.store, self.ops, self.rng, observer=self.observer, frozen=frozen, shard=shard
        )
        gradient_sources = source_values if needs_source_gradients else []
        return executor, executor.forward(source_arrays, targets, training, gradient_sources, states)

    def compute_values(self, targets: Sequence[ValueId], arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Compute `targets` in evaluation mode, and return copies that the caller owns."""

        def run_inference(*buffers: Array) -> list[Array]:
            _, outputs = self.forward(targets, buffers, training=False)
            return outputs

        results = []
        for micro_batch in split_batch(self.graph, targets, arrays, self.max_batch_size):
            outputs = self.run_captured(tuple(targets), run_inference, micro_batch, inference_only=True)
            results.append([self.ops.to_numpy(output) for output in outputs])
        if len(results) == 1:
            return results[0]
        return [np.concatenate(chunks) for chunks in zip(*results, strict=True)]

    def continue_sequences(
        self,
        targets: Sequence[ValueId],
        arrays: Sequence[np.ndarray],
        states: Mapping[str, np.ndarray],
        last_step_only: bool = False,
    ) -> tuple[list[np.ndarray], dict[str, np.ndarray]]:
        """Compute `targets` in evaluation mode for the next time steps. The caller owns the results.

        Args:
            targets: The values to compute.
            arrays: One (N, T, ...) array for each value of `get_sources(targets)`.
            states: The state of each stateful layer, by path. A layer without one starts a new sequence.
            last_step_only: If True, return only `[:, -1]` of each target.

        Returns:
            The array of each target, and the new states.
        """

        def run_steps(sources: Sequence[Array], next_states: dict[str, Array]) -> tuple[list[Array], dict[str, Array]]:
            _, outputs = self.forward(targets, sources, training=False, states=next_states)
            return outputs, next_states

        def run_on_buffers(*buffers: Array) -> tuple[list[Array], dict[str, Array]]:
            return run_steps(buffers[: len(arrays)], dict(zip(states, buffers[len(arrays) :], strict=True)))

        is_recordable = all(
            node.layer.recordable and (node.layer.has_recordable_state or node.path not in states)
            for node in self.graph.nodes
        )
        if is_recordable:
            task = ("continue_sequences", tuple(targets), tuple(states))
            host_arrays = [*arrays, *map(np.asarray, states.values())]
            outputs, next_states = self.run_captured(task, run_on_buffers, host_arrays, inference_only=True)
        else:
            with self.ops.execution_context():
                outputs, next_states = run_steps([self.ops.constant(array) for array in arrays], dict(states))
        host_outputs = [self.ops.to_numpy(output[:, -1] if last_step_only else output) for output in outputs]
        return host_outputs, {path: self.ops.to_numpy(state) for path, state in next_states.items()}

    def _check_batch_memory(self, nodes: Sequence[Node], shapes: Mapping[ValueId, Shape], training: bool) -> None:
        sizes = [math.prod(shapes[value]) for node in nodes for value in node.outputs]
        element_count = max(sizes, default=0)
        if training:
            element_count += sum(sizes) // 2  # an estimate: some outputs are views, and some are not saved
        memory.require_memory(element_count * self.ops.dtype.itemsize, "One batch", "Lower the batch size.")

    # Capture and replay

    def run_captured[Result](
        self,
        task: Hashable,
        function: Callable[..., Result],
        arrays: Sequence[np.ndarray],
        inference_only: bool = False,
    ) -> Result:
        """Copy `arrays` into persistent buffers, and run `function` on those through `Backend.capture`.

        Args:
            task: The cache key of `function`. It is captured once for each task and each combination of shapes.
            function: Takes one backend array for each of `arrays`.
            arrays: The host arrays of this call.
            inference_only: Whether `function` leaves the weights unchanged.

        Returns:
            The result of `function`. Its arrays are valid until the next captured function runs.
        """

        def capture_function() -> tuple[list[Array], Callable[[], Result]]:
            buffers = [self.ops.persistent(array.shape) for array in arrays]
            return buffers, self.ops.capture(functools.partial(function, *buffers), inference_only=inference_only)

        buffers, captured_function = self.get_or_create_cached(task, arrays, capture_function)
        self.write_buffers(buffers, arrays)
        return captured_function()

    def write_buffers(self, buffers: Sequence[Array], arrays: Sequence[Array]) -> None:
        for buffer, array in zip(buffers, arrays, strict=True):
            self.ops.write(buffer, array)

    def get_or_create_cached[Result](
        self, task: Hashable, arrays: Sequence[np.ndarray], create: Callable[[], Result]
    ) -> Result:
        """Return the object for `task` and the shapes of `arrays` from an LRU cache, calling `create` on a miss."""
        entry = self._get_cache_entry(task, *[array.shape for array in arrays])
        if entry.value is None:
            entry.value = create()
        return entry.value

    def clear_cache(self) -> None:
        self._get_cache_entry.cache_clear()

    # Shape inference

    def infer_shapes(self, nodes: Sequence[Node], source_arrays: Mapping[ValueId, Array]) -> dict[ValueId, Shape]:
        """Return the shape of every value of `nodes` for these arrays.

        Raises:
            InputError: If a shape differs from the declared one in a way that a layer or parameter depends on.
        """
        graph = self.graph
        shapes = {}
        for value, array in source_arrays.items():
            if is_batched(graph.shapes[value]) and array.ndim > 0:
                shapes[value] = (BatchSize(len(array)), *array.shape[1:])
            else:
                shapes[value] = array.shape
        for name, value in graph.inputs.items():
            _check_input_shape(name, source_arrays[value].shape, graph.shapes[value])
        for node in nodes:
            input_shapes = [shapes[value] for value in node.inputs]
            with locate_shape_errors(node.path, node.location):
                shapes.update(zip(node.outputs, infer_output_shapes(node.layer, input_shapes), strict=True))
                self._check_node_shapes(node, input_shapes)
        return shapes

    def _check_node_shapes(self, node: Node, input_shapes: Sequence[Shape]) -> None:
        declared_shape = self.graph.shapes[node.inputs[0]]
        parameter_shapes_match = all(
            parameter.shape == self.graph.parameters[node.parameters[key]].shape
            for key, parameter in node.layer.parameters(*input_shapes).items()
        )
        if not (parameter_shapes_match and node.layer.accepts_input_shape(input_shapes[0], declared_shape)):
            raise ShapeError(f"the layer was built for inputs of {declared_shape}, not {input_shapes[0]}.")


def _check_input_shape(name: str, shape: Shape, declared_shape: Shape) -> None:
    """Check the rank of a model input, that it is not empty, and the channel count of images."""
    is_image = len(declared_shape) == 4
    is_valid = len(shape) == len(declared_shape) and 0 not in shape
    if is_valid and is_image:
        is_valid = shape[1] == declared_shape[1]
    if not is_valid:
        hint = " Images are (N, C, H, W)." if is_image else ""
        raise InputError(f"The model's {name} must have the shape {declared_shape}, not {shape}.{hint}")
