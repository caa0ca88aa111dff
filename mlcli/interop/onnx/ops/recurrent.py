"""LSTM and GRU.

mlcli's layers take (N, T, C) and use PyTorch's gate order. ONNX takes (T, N, C) by default, orders the gates
differently, and has an axis for the D directions: Y is (T, D, N, H) and Y_h is (D, N, H).
"""

from typing import Any

import numpy as np

from mlcli.interop.ir import UnsupportedOperatorError
from mlcli.interop.onnx.node import OnnxNode, register_reader
from mlcli.interop.onnx.ops.slicing import concatenate_views, slice_axis
from mlcli.interop.onnx.tensor_views import AxisMap, TensorView
from mlcli.interop.onnx.writer import Writer, writes
from mlcli.layers import GRU, LSTM
from mlcli.layers.recurrent import Recurrent
from mlcli.utils.shapes import invert_permutation

# For each ONNX gate, its index in mlcli. LSTM: (i, o, f, c) from (i, f, c, o). GRU: (z, r, h) from (r, z, h).
_GATE_ORDERS = {"LSTM": (0, 3, 1, 2), "GRU": (1, 0, 2)}
_DEFAULT_ACTIVATIONS = {"LSTM": ["Sigmoid", "Tanh", "Tanh"], "GRU": ["Sigmoid", "Tanh"]}
_REVERSE_FLAGS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}  # one per direction
_ZERO_ONLY_INPUTS = {5: "initial_h", 6: "initial_c", 7: "peephole weights P"}  # by input index
_SWAP_BATCH_AND_TIME = (1, 0, 2)


@writes(LSTM, GRU)
def write_recurrent(writer: Writer, layer: Recurrent, x: str) -> str:
    operator = layer.kind.upper()

    def get_onnx_parameter(key: str) -> np.ndarray:
        return _reorder_gates(writer.array(key), _GATE_ORDERS[operator])[np.newaxis]  # D = 1

    input_weight = writer.weight("weight_ih", get_onnx_parameter("weight_ih"))
    hidden_weight = writer.weight("weight_hh", get_onnx_parameter("weight_hh"))
    bias = writer.weight("bias_ih", np.hstack([get_onnx_parameter("bias_ih"), get_onnx_parameter("bias_hh")]))
    attributes: dict[str, Any] = {"hidden_size": layer.units, "direction": "reverse" if layer.reverse else "forward"}
    if operator == "GRU":
        attributes["linear_before_reset"] = 1

    time_major_x = writer.op("Transpose", x, perm=_SWAP_BATCH_AND_TIME)
    sequence, last_state = writer.op_with(2, operator, time_major_x, input_weight, hidden_weight, bias, **attributes)
    if layer.sequences:
        return writer.op("Transpose", writer.op("Squeeze", sequence, [1]), perm=_SWAP_BATCH_AND_TIME)
    return writer.op("Squeeze", last_state, [0])


@register_reader("LSTM", "GRU")
def read_recurrent(node: OnnxNode) -> list[TensorView | None]:
    """Import as one layer per direction. Provides the outputs Y and Y_h, but not the cell state Y_c."""
    reverse_flags = _REVERSE_FLAGS[node.require_attribute("direction", *_REVERSE_FLAGS)]
    direction_count = len(reverse_flags)
    is_batch_first = bool(node.get_attribute("layout"))
    x = node.get_view() if is_batch_first else node.get_view().transpose(_SWAP_BATCH_AND_TIME)
    batch_size, step_count, _ = x.shape
    direction_weights = [_get_direction_weights(node, direction) for direction in range(direction_count)]
    _reject_unsupported_options(node, direction_count, step_count)
    hidden_size = node.require_attribute("hidden_size", node.get_constant(2).shape[2])

    layer_type = LSTM if node.operator == "LSTM" else GRU
    returns_sequence = node.is_output_used[0]
    output_step_count = step_count if returns_sequence else 1
    axis_map = AxisMap(x, operator_axes=[1, 2])
    sequences = []
    last_states = []
    for reverse, weights in zip(reverse_flags, direction_weights, strict=True):
        layer = layer_type(units=hidden_size, sequences=returns_sequence, reverse=reverse)
        output = node.apply_named_layer(layer, axis_map.materialize_view(x), **weights)
        sequence = axis_map.create_view(output, (batch_size, output_step_count, hidden_size))
        last_step = 0 if reverse else output_step_count - 1
        sequences.append(sequence)
        last_states.append(slice_axis(sequence, 1, last_step, last_step + 1))

    y = concatenate_views(sequences, axis=2).reshape((batch_size, output_step_count, direction_count, hidden_size))
    y_h = concatenate_views(last_states, axis=2).reshape((batch_size, direction_count, hidden_size))
    if is_batch_first:
        return [y, y_h]
    return [y.transpose([1, 2, 0, 3]), y_h.transpose([1, 0, 2])]


def _reorder_gates(array: np.ndarray, gate_order: tuple[int, ...]) -> np.ndarray:
    """Permute the equal blocks along axis 0, one per gate."""
    return array.reshape(len(gate_order), -1)[list(gate_order)].reshape(array.shape)


def _get_direction_weights(node: OnnxNode, direction: int) -> dict[str, np.ndarray]:
    """Return one direction's parameters in mlcli's gate order. G is the number of gates."""
    input_weight = node.get_constant(1)[direction]  # (G·H, C)
    hidden_weight = node.get_constant(2)[direction]  # (G·H, H)
    biases = node.get_optional_constant(3)  # (D, 2·G·H)
    input_bias, hidden_bias = np.split(np.zeros(2 * len(hidden_weight)) if biases is None else biases[direction], 2)
    weights = {"weight_ih": input_weight, "weight_hh": hidden_weight, "bias_ih": input_bias, "bias_hh": hidden_bias}
    gate_order = invert_permutation(_GATE_ORDERS[node.operator])
    return {key: _reorder_gates(array, gate_order) for key, array in weights.items()}


def _reject_unsupported_options(node: OnnxNode, direction_count: int, step_count: int) -> None:
    node.require_attribute("activations", _DEFAULT_ACTIVATIONS[node.operator] * direction_count)
    if node.operator == "GRU" and not node.get_attribute("linear_before_reset"):
        raise UnsupportedOperatorError("linear_before_reset=0")
    if any(length != step_count for length in node.get_attribute("sequence_lens", ())):
        raise UnsupportedOperatorError("sequence_lens")
    for index, input_name in _ZERO_ONLY_INPUTS.items():
        constant = node.get_optional_constant(index)
        if constant is not None and constant.any():
            raise UnsupportedOperatorError(f"nonzero {input_name}")
