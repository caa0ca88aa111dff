"""The separately called forward and backward passes behind `Model.forward` and `Model.backward`."""

from collections.abc import Sequence

import numpy as np

from mlcli.errors import InputError
from mlcli.graph.executor import Executor
from mlcli.graph.network import Network
from mlcli.utils.shapes import Array


class ManualPass:
    """A training-mode forward pass and its backward pass, for inputs with the shapes of `example_inputs`.

    Both are captured in the backend's separate arena, so a prediction between them cannot overwrite the saved values.
    """

    _executor: Executor  # set by the forward pass

    def __init__(self, network: Network, example_inputs: Sequence[np.ndarray]) -> None:
        self._network = network
        self._ops = network.ops
        self._input_buffers = [self._ops.persistent(array.shape) for array in example_inputs]
        self._output_gradient_buffers: list[Array] = []  # allocated once the output shapes are known
        self._captured_forward = self._ops.capture(self._run_forward, separate_arena=True)
        self._captured_backward = self._ops.capture(self._run_backward, separate_arena=True)

    def forward(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Return a copy of each output of the graph."""
        self._network.write_buffers(self._input_buffers, inputs)
        self._network.rng.advance_step()
        outputs = self._captured_forward()
        if not self._output_gradient_buffers:
            self._output_gradient_buffers = [self._ops.persistent(output.shape) for output in outputs]
        return [self._ops.to_numpy(output) for output in outputs]

    def check_gradient_shapes(self, output_gradients: Sequence[np.ndarray]) -> None:
        """Raise `InputError` unless the gradients have the shapes of the outputs of `forward`."""
        expected_shapes = [buffer.shape for buffer in self._output_gradient_buffers]
        actual_shapes = [gradient.shape for gradient in output_gradients]
        if actual_shapes != expected_shapes:
            raise InputError(f"backward needs gradients of shapes {expected_shapes}, not {actual_shapes}.")

    def backward(self, output_gradients: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Return a copy of each input's gradient, which is zero if the input does not affect the outputs."""
        self._network.write_buffers(self._output_gradient_buffers, output_gradients)
        input_gradients = []
        for gradient, input_buffer in zip(self._captured_backward(), self._input_buffers, strict=True):
            if gradient is None:
                input_gradients.append(np.zeros(input_buffer.shape, input_buffer.dtype))
            else:
                input_gradients.append(self._ops.to_numpy(gradient))
        return input_gradients

    def _run_forward(self) -> list[Array]:
        targets = self._network.graph.outputs
        self._executor, outputs = self._network.forward(
            targets, self._input_buffers, training=True, needs_source_gradients=True
        )
        return outputs

    def _run_backward(self) -> list[Array | None]:
        targets = self._network.graph.outputs
        gradients = self._executor.backward(zip(targets, self._output_gradient_buffers, strict=True))
        return [gradients.get(source) for source in self._network.get_sources(targets)]
