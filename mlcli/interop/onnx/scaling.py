"""The nodes that apply a run's input and target scaling in an exported file, and their removal on import.

The two name prefixes are a stored format: an import finds the nodes by them.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from mlcli.data.metadata import DatasetMetadata
from mlcli.data.normalization import MAX_CLIPPED_VALUE, InputScaler, Standardizer, TargetScaler
from mlcli.utils.shapes import Shape

NORMALIZE_PREFIX = "normalize"
DENORMALIZE_PREFIX = "denormalize"

_MAX_ROUNDING_ERROR = 1e-4  # in standard deviations


class ScalingNodes:
    """A chain of nodes under one name prefix.

    Attributes:
        nodes: The nodes, in order.
        constants: Their initializers, in order.
        output: The name of the last result.
    """

    def __init__(self, prefix: str, input_name: str, element_type: int, first_index: int = 0) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self.output = input_name
        self._prefix = prefix
        self._dtype = helper.tensor_dtype_to_np_dtype(element_type)
        self._first_index = first_index

    def add(self, operator: str, *operands: str | float | np.ndarray, **attributes: Any) -> str:
        """Add a node, and return the name of its result. An operand is a name or a constant."""
        node_name = f"{self._prefix}/{operator}_{self._first_index + len(self.nodes)}"
        input_names = []
        for index, operand in enumerate(operands):
            if not isinstance(operand, str):
                constant = numpy_helper.from_array(np.asarray(operand, self._dtype), f"{node_name}:in{index}")
                self.constants.append(constant)
                operand = constant.name
            input_names.append(operand)
        self.output = f"{node_name}:0"
        self.nodes.append(helper.make_node(operator, input_names, [self.output], node_name, **attributes))
        return self.output


def choose_element_type(scaler: Standardizer) -> int:
    """Return DOUBLE if float32 cannot resolve a value's variation around its mean, as for Unix times, or else FLOAT."""
    rounding_errors = np.abs(scaler.mean) * np.finfo(np.float32).eps / 2
    is_resolved = rounding_errors <= _MAX_ROUNDING_ERROR * np.array(scaler.std)
    return TensorProto.FLOAT if is_resolved.all() else TensorProto.DOUBLE


def create_normalization(x: str, scaler: InputScaler, broadcast_shape: Shape, element_type: int) -> ScalingNodes:
    """Compute z = (x - mean) / std in `element_type`, with the scaler's clipping. The result is float32."""
    chain = ScalingNodes(NORMALIZE_PREFIX, x, element_type)
    centered = chain.add("Sub", x, np.reshape(scaler.mean, broadcast_shape))
    z = chain.add("Div", centered, np.reshape(scaler.std, broadcast_shape))
    if scaler.clip is not None:  # z / √(1 + (z / clip)²)
        z = chain.add("Clip", z, -MAX_CLIPPED_VALUE, MAX_CLIPPED_VALUE)
        ratio = chain.add("Div", z, scaler.clip)
        square = chain.add("Mul", ratio, ratio)
        chain.add("Div", z, chain.add("Sqrt", chain.add("Add", square, 1.0)))
    if element_type != TensorProto.FLOAT:
        chain.add("Cast", chain.output, to=TensorProto.FLOAT)
    return chain


def create_denormalization(
    y: str, scaler: TargetScaler, sample_shape: Shape, element_type: int, first_index: int = 0
) -> ScalingNodes:
    """Compute y · std + mean in `element_type`."""
    chain = ScalingNodes(DENORMALIZE_PREFIX, y, element_type, first_index)
    if element_type != TensorProto.FLOAT:
        chain.add("Cast", y, to=element_type)
    scaled = chain.add("Mul", chain.output, np.reshape(scaler.std, sample_shape))
    chain.add("Add", scaled, np.reshape(scaler.mean, sample_shape))
    return chain


def remove_scaling_nodes(graph: onnx.GraphProto, metadata: DatasetMetadata) -> DatasetMetadata:
    """Remove the normalization and denormalization nodes from `graph` in place, because a run applies both itself.

    Nodes that another tool has modified stay in the graph. The returned metadata then omits that scaling, so that it
    is not applied twice.
    """
    element_types = (TensorProto.FLOAT, TensorProto.DOUBLE)
    input_scaler = metadata.input_scaler
    chains = [create_normalization("", input_scaler, (-1,), element_type) for element_type in element_types]
    if not _replace_with_identity(graph, NORMALIZE_PREFIX, chains, graph.input):
        metadata = replace(metadata, input_scaler=InputScaler.create_identity(input_scaler.pixels))
    if target_scaler := metadata.target_scaler:
        chains = [create_denormalization("", target_scaler, (-1,), element_type) for element_type in element_types]
        if not _replace_with_identity(graph, DENORMALIZE_PREFIX, chains, graph.output):
            metadata = replace(metadata, target_scaler=None)
    return metadata


def _replace_with_identity(
    graph: onnx.GraphProto, prefix: str, candidates: Sequence[ScalingNodes], interface: Sequence[onnx.ValueInfoProto]
) -> bool:
    """Turn the nodes under `prefix` into Identity nodes if they match a candidate, and return whether they did.

    `interface` holds the graph's inputs or outputs, which are float32 without those nodes.
    """
    nodes = [node for node in graph.node if node.name.startswith(f"{prefix}/")]
    initializers = {tensor.name: tensor for tensor in graph.initializer}
    constants = [initializers[name] for node in nodes for name in node.input if name in initializers]
    if _describe_chain(nodes, constants) not in [_describe_chain(chain.nodes, chain.constants) for chain in candidates]:
        return False
    for node in nodes:
        node.op_type = "Identity"
        del node.input[1:]
        del node.attribute[:]
    for value_info in interface:
        if value_info.type.tensor_type.elem_type == TensorProto.DOUBLE:
            value_info.type.tensor_type.elem_type = TensorProto.FLOAT
    return True


def _describe_chain(
    nodes: Sequence[onnx.NodeProto], constants: Sequence[onnx.TensorProto]
) -> tuple[list[str], list[bytes]]:
    return [node.op_type for node in nodes], [numpy_helper.to_array(constant).tobytes() for constant in constants]
