"""Gradient checking: backward passes against finite differences, and fused kernels against a float64 reference."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from mlcli.backends import Backend, NumpyBackend
from mlcli.graph.executor import Executor
from mlcli.graph.ir import Graph, Node
from mlcli.graph.network import Network
from mlcli.inspection.random_inputs import create_random_inputs
from mlcli.layers.base import ValueId
from mlcli.model import Model
from mlcli.utils import progress

# One ε per attempt. A perturbation may cross a non-differentiable point by chance, but a wrong gradient fails every
# attempt. A large model has so many such points that only a smaller ε avoids them all.
_EPSILONS = (1e-7, 1e-7, 1e-8, 1e-9, 1e-10)
_JITTER = 0.05  # moves values away from the ties and zeros at which a gradient is undefined
_FINITE_DIFFERENCE_TOLERANCE = 1e-5
_KERNEL_TOLERANCE = 1e-4
_KERNEL_ATTEMPTS = 3


class GradientCheck(NamedTuple):
    """The result of one comparison.

    Attributes:
        subject: What was checked: a layer's path, "whole model", or the fused kernels of a device.
        against: The reference: "finite differences" or "plain float64".
        error: The error relative to the norm of the gradient.
        limit: The largest error that passes.
    """

    subject: str
    against: str
    error: float
    limit: float

    @property
    def passed(self) -> bool:
        return self.error <= self.limit


def gradcheck(model: Model, batch: int = 4) -> list[GradientCheck]:
    """Verify the backward pass of every layer of a model.

    Each layer, and then the whole model, is compared with central finite differences in float64. The fused kernels of
    the model's device are then compared with the unfused float64 model. The check uses its own random weights and
    inputs, derived from the model's seed, and does not modify the model.

    Args:
        model: A model whose input shapes are known: declared, or inferred from data that it has already seen.
        batch: The number of random samples.

    Returns:
        One result per comparison, with the attributes `subject`, `against`, `error`, `limit` and `passed`. A wrong
        gradient is reported by `passed` being False, not by an exception.

    Raises:
        InputError: If the input shapes are unknown, or a layer returns an array of the wrong shape.
    """
    return list(check_gradients(model.graph, model.ops, batch, model.seed))


def check_gradients(
    graph: Graph, backend: Backend | None, batch_size: int = 4, seed: int = 0
) -> Iterator[GradientCheck]:
    """Check each node, then the whole graph, and then the fused graph on `backend` unless that is None."""
    rng = np.random.default_rng(seed)
    reference = Network(graph, NumpyBackend(np.float64), seed, fused=False)
    _jitter_parameters(reference, rng)
    sources = reference.get_sources(graph.outputs)
    nodes, _ = graph.find_dependencies(graph.outputs)
    inputs = [array.astype(float) for array in create_random_inputs(graph, sources, batch_size, rng)]

    checker = _FiniteDifferenceChecker(reference, dict(zip(sources, inputs, strict=True)), rng)
    for node in progress.track_items("Checking the layers", nodes):
        yield checker.check_subgraph(node.path, _Subgraph([node], node.inputs, node.outputs))
    yield checker.check_subgraph("whole model", _Subgraph(nodes, sources, graph.outputs))

    if backend is not None:
        fused = Network(graph, backend, seed, fused=True)
        errors = (
            _compute_kernel_error(fused, reference, create_random_inputs(graph, sources, batch_size, rng), rng)
            for _ in range(_KERNEL_ATTEMPTS)
        )
        error = _find_min_error(errors, _KERNEL_TOLERANCE)
        yield GradientCheck(f"fused {backend.name} kernels", "plain float64", error, _KERNEL_TOLERANCE)


def _jitter_parameters(network: Network, rng: np.random.Generator) -> None:
    """Add uniform noise to each trainable parameter, in proportion to its mean magnitude."""
    for name in network.store.gradients:
        parameter = network.store.values[name]
        magnitude = float(np.abs(parameter).mean()) or 1.0
        parameter += _JITTER * rng.uniform(-1, 1, network.graph.parameters[name].shape) * magnitude


def _find_min_error(errors: Iterable[float], tolerance: float) -> float:
    """Return the smallest of the lazily computed `errors`, stopping at the first one within `tolerance`."""
    min_error = math.inf
    for error in errors:
        min_error = min(min_error, error)
        if min_error <= tolerance:
            break
    return min_error


def _compute_norm(arrays: Sequence[np.ndarray]) -> float:
    """Return the L2 norm of all elements of `arrays`, computed in float64."""
    return math.sqrt(sum(np.sum(np.square(array, dtype=float)) for array in arrays))


class _Subgraph(NamedTuple):
    nodes: Sequence[Node]
    inputs: Sequence[ValueId]
    outputs: Sequence[ValueId]


class _Variable(NamedTuple):
    """An input or parameter, which is perturbed in place, and the gradient that the backward pass computed for it."""

    array: np.ndarray
    gradient: np.ndarray


class _FiniteDifferenceChecker:
    """Checks subgraphs of a float64 network near the activations of one forward pass.

    For f = Σ dy · outputs, with random dy, and a random direction d, it compares the analytic derivative ∇f · d with
    the central difference (f(x + εd) - f(x - εd)) / 2ε.
    """

    def __init__(self, network: Network, inputs: dict[ValueId, np.ndarray], rng: np.random.Generator) -> None:
        self._network = network
        self._rng = rng
        self._token_values = network.graph.find_vocabulary_sizes()
        nodes, values = network.graph.find_dependencies(network.graph.outputs)
        self._shapes = network.infer_shapes(nodes, inputs)
        _, activations = network.forward(list(values), list(inputs.values()), training=True)
        self._activations = dict(zip(values, activations, strict=True)) | inputs

    def check_subgraph(self, subject: str, subgraph: _Subgraph) -> GradientCheck:
        errors = (self._compute_error(subgraph, epsilon) for epsilon in _EPSILONS)
        error = _find_min_error(errors, _FINITE_DIFFERENCE_TOLERANCE)
        return GradientCheck(subject, "finite differences", error, _FINITE_DIFFERENCE_TOLERANCE)

    def _compute_error(self, subgraph: _Subgraph, epsilon: float) -> float:
        """Return the largest relative error over the subgraph's inputs and parameters."""
        inputs = self._create_jittered_inputs(subgraph)
        output_gradients, variables = self._run_backward(subgraph, inputs)
        # A single layer gets one direction per variable. The whole model gets one for all, to limit the passes.
        groups = [variables] if len(subgraph.nodes) > 1 else [[variable] for variable in variables]
        errors = [self._compute_group_error(subgraph, inputs, output_gradients, group, epsilon) for group in groups]
        return float(np.max(errors, initial=0.0))  # unlike the built-in max, this propagates NaN

    def _create_jittered_inputs(self, subgraph: _Subgraph) -> dict[ValueId, np.ndarray]:
        inputs = {}
        for value in subgraph.inputs:
            jitter = 0 if value in self._token_values else _JITTER * self._rng.random(self._shapes[value])
            inputs[value] = np.array(self._activations[value] + jitter)
        return inputs

    def _run_backward(
        self, subgraph: _Subgraph, inputs: dict[ValueId, np.ndarray]
    ) -> tuple[list[np.ndarray], list[_Variable]]:
        """Backpropagate random output gradients. Return them, and the differentiable inputs and parameters."""
        differentiable_inputs = [value for value in inputs if value not in self._token_values]
        executor = self._create_executor(subgraph)
        outputs = executor.forward(inputs, subgraph.outputs, training=True, gradient_sources=differentiable_inputs)
        output_gradients = [self._rng.standard_normal(y.shape) for y in outputs]
        input_gradients = executor.backward(zip(subgraph.outputs, output_gradients, strict=True))

        variables = []
        for value in differentiable_inputs:
            gradient = input_gradients.get(value, np.zeros_like(inputs[value]))
            variables.append(_Variable(inputs[value], np.array(gradient)))
        store = self._network.store
        parameter_names = {name for node in subgraph.nodes for name in node.parameters.values()}
        for name in sorted(parameter_names & store.gradients.keys()):
            variables.append(_Variable(store.values[name], store.gradients[name].copy()))
        return output_gradients, variables

    def _compute_group_error(
        self,
        subgraph: _Subgraph,
        inputs: dict[ValueId, np.ndarray],
        output_gradients: list[np.ndarray],
        variables: list[_Variable],
        epsilon: float,
    ) -> float:
        """Return the relative error of the derivative along one random direction in `variables`."""
        directions = [self._rng.standard_normal(variable.array.shape) for variable in variables]
        outputs_plus = self._run_perturbed(subgraph, inputs, variables, directions, epsilon)
        outputs_minus = self._run_perturbed(subgraph, inputs, variables, directions, -epsilon)
        difference = sum(
            np.sum(dy * (y_plus - y_minus))
            for dy, y_plus, y_minus in zip(output_gradients, outputs_plus, outputs_minus, strict=True)
        )
        numeric_derivative = difference / (2 * epsilon)

        gradients = [variable.gradient for variable in variables]
        analytic_derivative = sum(
            np.sum(gradient * direction) for gradient, direction in zip(gradients, directions, strict=True)
        )
        # Where the true gradient is zero, only the rounding error of the outputs remains, so they add to the scale.
        scale = _compute_norm(gradients) + 1e-2 * _compute_norm(outputs_plus) + 1e-9
        return abs(numeric_derivative - analytic_derivative) / scale

    def _run_perturbed(
        self,
        subgraph: _Subgraph,
        inputs: dict[ValueId, np.ndarray],
        variables: list[_Variable],
        directions: list[np.ndarray],
        step: float,
    ) -> list[np.ndarray]:
        """Return the outputs with `step * direction` added to each variable, which is restored afterward."""
        originals = [variable.array.copy() for variable in variables]
        for variable, direction in zip(variables, directions, strict=True):
            variable.array[...] += step * direction
        outputs = self._create_executor(subgraph).forward(inputs, subgraph.outputs, training=True)
        outputs = [np.array(y) for y in outputs]  # an output may be a view of a variable
        for variable, original in zip(variables, originals, strict=True):
            variable.array[...] = original
        return outputs

    def _create_executor(self, subgraph: _Subgraph) -> Executor:
        network = self._network
        return Executor(subgraph.nodes, self._shapes, network.store, network.ops, network.rng)


def _compute_kernel_error(
    fused: Network, reference: Network, inputs: Sequence[np.ndarray], rng: np.random.Generator
) -> float:
    """Return the largest relative error of `fused` in any output or gradient, given the parameters of `reference`."""
    fused.store.load_arrays(reference.store.export_arrays(reference.store.values))

    reference_executor, expected_outputs = _run_forward(reference, inputs)
    training_outputs = expected_outputs[len(reference.graph.outputs) :]
    output_gradients = [rng.standard_normal(y.shape) for y in training_outputs]
    expected_gradients = _collect_gradients(reference, reference_executor, output_gradients)

    fused_executor, actual_outputs = _run_forward(fused, inputs)
    actual_gradients = _collect_gradients(fused, fused_executor, output_gradients)

    errors = _compute_relative_errors(actual_outputs, expected_outputs, norm_floor=1e-3)
    errors += _compute_relative_errors(actual_gradients, expected_gradients, norm_floor=1e-1)
    return float(np.max(errors))


def _run_forward(network: Network, inputs: Sequence[np.ndarray]) -> tuple[Executor, list[np.ndarray]]:
    """Return the training pass's executor, and the outputs in evaluation mode followed by those in training mode."""
    targets = network.unoptimized_graph.outputs
    device_inputs = [network.ops.constant(x) for x in inputs]
    evaluation_outputs = network.compute_values(targets, inputs)
    executor, training_outputs = network.forward(targets, device_inputs, training=True, needs_source_gradients=True)
    return executor, evaluation_outputs + [network.ops.to_numpy(y) for y in training_outputs]


def _collect_gradients(network: Network, executor: Executor, output_gradients: list[np.ndarray]) -> list[np.ndarray]:
    """Run the backward pass, and return the gradients of the inputs followed by those of the parameters."""
    device_gradients = map(network.ops.constant, output_gradients)
    input_gradients = executor.backward(zip(network.unoptimized_graph.outputs, device_gradients, strict=True))
    gradients = [network.ops.to_numpy(input_gradients[value]) for value in sorted(input_gradients)]
    gradients += network.store.export_arrays(network.store.gradients).values()
    return gradients


def _compute_relative_errors(
    actual_arrays: list[np.ndarray], expected_arrays: list[np.ndarray], norm_floor: float
) -> list[float]:
    """Return ‖actual - expected‖ / scale for each array.

    The scale includes 1% of the norm of all expected arrays and of `norm_floor`, so that rounding errors in an array
    that is nearly zero do not fail the check.
    """
    total_norm = _compute_norm(expected_arrays)
    errors = []
    for actual, expected in zip(actual_arrays, expected_arrays, strict=True):
        scale = _compute_norm([expected]) + 1e-2 * total_norm + 1e-2 * norm_floor
        errors.append(_compute_norm([actual - expected]) / scale)
    return errors
