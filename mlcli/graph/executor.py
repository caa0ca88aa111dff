"""Execution of a list of nodes: one forward pass, and the backward pass that belongs to it."""

import collections
import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from mlcli.backends import Backend
from mlcli.errors import InputError
from mlcli.graph.ir import Node
from mlcli.graph.parameters import ParameterStore
from mlcli.layers.base import ValueId
from mlcli.layers.context import Context
from mlcli.layers.rng import CounterRng
from mlcli.layers.sharding import FULL_BATCH, BatchShard
from mlcli.utils.shapes import Array, Shape, get_memory_order, view_in_order

# Called after each node or named stage of a step, with "forward" or "backward".
Observer = Callable[[Node | str, str], None]


class Executor:
    """Runs one forward pass and at most one backward pass.

    Every reference to an array is dropped right after its last use, which lets the backend reuse the memory.

    Args:
        nodes: The nodes to run, in topological order.
        shapes: The shape of each value that they read or write.
        store: The parameters and their gradients.
        ops: The backend.
        rng: The source of the layers' random numbers.
        observer: Called after each node.
        frozen: The names of the parameters that are not trained. Their gradients are set to zero.
        shard: The rows of the batch that this worker computes.
    """

    def __init__(
        self,
        nodes: Sequence[Node],
        shapes: Mapping[ValueId, Shape],
        store: ParameterStore,
        ops: Backend,
        rng: CounterRng,
        *,
        observer: Observer | None = None,
        frozen: Collection[str] = (),
        shard: BatchShard = FULL_BATCH,
    ) -> None:
        self._nodes = nodes
        self._shapes = shapes
        self._store = store
        self._ops = ops
        self._rng = rng
        self._observer = observer
        self._frozen = frozen
        self._shard = shard
        self._contexts: list[Context] = []  # one for each node that has run forward but not yet backward

    def forward(
        self,
        sources: Mapping[ValueId, Array],
        targets: Sequence[ValueId],
        training: bool,
        gradient_sources: Collection[ValueId] = (),
        states: dict[str, Any] | None = None,
    ) -> list[Array]:
        """Run the nodes, and return the array of each of `targets`.

        Args:
            sources: The array of each value that no node computes.
            targets: The values to return.
            training: Whether the layers run in training mode, and save values for `backward`.
            gradient_sources: The sources whose gradients `backward` must return.
            states: The state of each stateful layer, by path. It is updated in place.
        """
        arrays = dict(sources)
        remaining_uses = collections.Counter([*targets, *(value for node in self._nodes for value in node.inputs)])
        requires_gradient = set(gradient_sources)
        for node in self._nodes:
            ctx = self._create_context(node, training, needs=[value in requires_gradient for value in node.inputs])
            if ctx.needs_backward:
                requires_gradient.update(node.outputs)
            self._run_node_forward(node, ctx, arrays, states)
            self._contexts.append(ctx)

            remaining_uses.subtract(node.inputs)
            for value in (*node.inputs, *node.outputs):
                if remaining_uses[value] == 0:
                    arrays.pop(value, None)
            if self._observer:
                self._observer(node, "forward")
        return [arrays[target] for target in targets]

    def backward(self, target_gradients: Iterable[tuple[ValueId, Array]]) -> dict[ValueId, Array]:
        """Backpropagate (target, gradient) pairs, overwrite the store's gradients, and return those of the sources."""
        gradients: dict[ValueId, Array] = {}
        self._accumulate_gradients(gradients, target_gradients)
        unwritten_buffers = dict(self._store.gradients)
        for node in reversed(self._nodes):
            ctx = self._contexts.pop()
            output_gradients = [gradients.pop(value, None) for value in node.outputs]
            if not ctx.needs_backward or all(gradient is None for gradient in output_gradients):
                continue
            tied_buffers = self._claim_gradient_buffers(node, ctx, unwritten_buffers)
            self._run_node_backward(node, ctx, output_gradients, gradients)
            for key, buffer in tied_buffers.items():
                self._ops.map(np.add, buffer, ctx.grads[key], out=buffer)
            if self._observer:
                self._observer(node, "backward")
        for buffer in unwritten_buffers.values():  # parameters that are frozen or do not affect the targets
            self._ops.fill(buffer, 0)
        return gradients

    def _create_context(self, node: Node, training: bool, needs: Sequence[bool]) -> Context:
        store = self._store
        return Context(
            ops=self._ops,
            path=node.path,
            training=training,
            # int() removes the symbolic type of the batch size.
            input_shapes=[tuple(map(int, self._shapes[value])) for value in node.inputs],
            output_shapes=[tuple(map(int, self._shapes[value])) for value in node.outputs],
            params={key: store.values[name] for key, name in node.parameters.items()},
            grads={key: store.gradients[name] for key, name in node.parameters.items() if name in store.gradients},
            needs=needs,
            frozen={key for key, name in node.parameters.items() if name in self._frozen},
            rng=self._rng,
            shard=self._shard,
        )

    def _run_node_forward(
        self, node: Node, ctx: Context, arrays: dict[ValueId, Array], states: dict[str, Any] | None
    ) -> None:
        """Add the node's outputs to `arrays`, and its new state to `states`."""
        if states is not None:
            ctx.state = states.get(node.path)
        inputs = [arrays[value] for value in node.inputs]
        outputs = self._call_layer(node, node.layer.forward, ctx, inputs, node.outputs)
        arrays.update(zip(node.outputs, outputs, strict=True))
        if states is not None and ctx.state is not None:
            states[node.path] = ctx.state
        ctx.state = None

    def _run_node_backward(
        self, node: Node, ctx: Context, output_gradients: Sequence[Array | None], gradients: dict[ValueId, Array]
    ) -> None:
        """Add the gradients of the node's inputs to `gradients`. An output gradient of None means zeros."""
        arguments = [
            np.broadcast_to(self._ops.constant(0), shape) if gradient is None else gradient
            for gradient, shape in zip(output_gradients, ctx.output_shapes, strict=True)
        ]
        ctx.pop_input_gradient = functools.partial(gradients.pop, node.inputs[0], None)
        input_gradients = self._call_layer(node, node.layer.backward, ctx, arguments, node.inputs)
        pairs = zip(node.inputs, input_gradients, strict=True)
        self._accumulate_gradients(gradients, itertools.compress(pairs, ctx.needs))

    def _claim_gradient_buffers(
        self, node: Node, ctx: Context, unwritten_buffers: dict[str, Array]
    ) -> dict[str, Array]:
        """Remove the node's trainable parameters from `unwritten_buffers`.

        A layer overwrites its gradient buffers. If another layer has already written the gradient of a tied parameter,
        this one gets a scratch buffer in `ctx.grads` instead.

        Returns:
            The store's buffer for each such key, to which the caller must add the scratch buffer.
        """
        tied_buffers = {}
        for key in ctx.trainable_keys:
            name = node.parameters[key]
            if name in unwritten_buffers:
                del unwritten_buffers[name]
            else:
                buffer = ctx.grads[key]
                tied_buffers[key] = buffer
                ctx.grads[key] = view_in_order(
                    self._ops.persistent((buffer.size,)), buffer.shape, get_memory_order(buffer)
                )
        return tied_buffers

    def _call_layer(
        self, node: Node, method: Callable[..., Any], ctx: Context, arguments: list[Array], values: Sequence[ValueId]
    ) -> tuple[Array | None, ...]:
        """Call a layer's `forward` or `backward`, and check that it returns an array or None for each of `values`."""

        def call_method() -> tuple[Array | None, ...]:
            result = method(ctx, *arguments)
            if result is None:
                return (None,) * len(values)
            return tuple(result) if isinstance(result, tuple | list) else (result,)

        results = call_method() if node.layer.recordable else self._ops.python(call_method)
        actual_shapes = [getattr(result, "shape", None) for result in results]
        expected_shapes = [self._shapes[value] for value in values]
        if not _are_shapes_compatible(actual_shapes, expected_shapes):
            raise InputError(
                f"Layer {node.path}: {method.__name__} returned the shapes {actual_shapes}; expected {expected_shapes}."
            )
        return results

    def _accumulate_gradients(
        self, gradients: dict[ValueId, Array], additions: Iterable[tuple[ValueId, Array]]
    ) -> None:
        """Add `additions` to `gradients`: a value with several consumers receives the sum of their gradients."""
        for value, gradient in additions:
            if gradient is None:
                continue
            if value in gradients:
                gradients[value] = self._ops.map(np.add, gradient, gradients[value])
            else:
                gradients[value] = gradient


def _are_shapes_compatible(actual_shapes: Sequence[Shape | None], expected_shapes: Sequence[Shape]) -> bool:
    """An actual shape of None, for an omitted gradient, matches any expected shape."""
    if len(actual_shapes) != len(expected_shapes):
        return False
    return all(actual in (None, expected) for actual, expected in zip(actual_shapes, expected_shapes, strict=True))
