"""The interface of operator readers: the functions that translate one ONNX node into mlcli layers."""

import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx

from mlcli.interop.ir import LayerOutput, UnsupportedOperatorError, apply_layer
from mlcli.interop.onnx.tensor_views import TensorView
from mlcli.layers import Layer
from mlcli.utils.shapes import Shape

Operand = TensorView | np.ndarray  # a value that is computed at run time, or a constant
OperatorReader = Callable[["OnnxNode"], "Operand | Sequence[TensorView | None]"]

OPERATOR_READERS: dict[str, OperatorReader] = {}
INTEGER_OPERATORS: set[str] = set()  # the operators that were registered with `allow_integers`


def register_reader[Reader: OperatorReader](
    *operators: str, allow_integers: bool = False
) -> Callable[[Reader], Reader]:
    """Register the decorated function as the reader of one or more ONNX operators.

    A reader takes an `OnnxNode` and returns the node's output, or a list of outputs with None for each one that it
    cannot provide. It raises `UnsupportedOperatorError` if no layers can express the node.

    Args:
        *operators: ONNX operator names, such as "Conv".
        allow_integers: If True, the node's output may have a non-float type. Only for operators that move data
            without arithmetic, because all layers compute in float32.
    """

    def add_to_registry(reader: Reader) -> Reader:
        OPERATOR_READERS.update(dict.fromkeys(operators, reader))
        if allow_integers:
            INTEGER_OPERATORS.update(operators)
        return reader

    return add_to_registry


class OnnxNode:
    """One ONNX node with its resolved inputs, as passed to an operator reader.

    The node tracks which attributes the reader has read. An unread attribute with a non-default value makes the node
    unsupported, so no attribute is ignored silently.

    Attributes:
        operator: The operator's name, such as "Conv".
        operator_version: The opset that introduced the version of the operator that this node uses.
        inputs: One operand per input, with None for an omitted optional input.
        is_output_used: For each output, whether another node or the graph output consumes it.
        output_shape: The shape of the first output, from ONNX shape inference.
        has_float_input: Whether the first input has a floating-point type.
    """

    def __init__(
        self,
        proto: onnx.NodeProto,
        schema: onnx.defs.OpSchema,
        *,
        inputs: Sequence[Operand | None],
        is_output_used: Sequence[bool],
        output_shape: Shape,
        has_float_input: bool,
        initializer_name: str,
    ) -> None:
        """`initializer_name` is the initializer that the node's first constant input derives from, or ""."""
        self.operator = proto.op_type
        self.operator_version = schema.since_version
        self.inputs = inputs
        self.is_output_used = is_output_used
        self.output_shape = output_shape
        self.has_float_input = has_float_input
        self._proto = proto
        self._input_names = [formal_input.name for formal_input in schema.inputs]
        self._initializer_name = initializer_name

        defaults = {name: _decode_attribute(attribute.default_value) for name, attribute in schema.attributes.items()}
        specified = {attribute.name: _decode_attribute(attribute) for attribute in proto.attribute}
        self._unread_attributes = {name: value for name, value in specified.items() if value != defaults.get(name)}
        self._attributes = defaults | self._unread_attributes

    def get_attribute(self, name: str, default: Any = None) -> Any:
        """Return an attribute, or the constant input of the same name that replaces it in later opsets."""
        self._unread_attributes.pop(name, None)
        if name in self._input_names:
            constant = self.get_optional_constant(self._input_names.index(name))
            if constant is not None:
                return constant.tolist()
        value = self._attributes.get(name)
        return default if value is None else value

    def require_attribute(self, name: str, *supported_values: Any) -> Any:
        """Return an attribute that must be one of `supported_values`, the first of which is the default."""
        value = self.get_attribute(name, supported_values[0])
        if value not in supported_values:
            raise UnsupportedOperatorError(f"{name}={value}")
        return value

    def ignore_attributes(self, *names: str) -> None:
        """Mark these attributes as read, so that any constant value is accepted."""
        for name in names:
            self.get_attribute(name)

    def reject_unread_attributes(self) -> None:
        if self._unread_attributes:
            settings = (f"{name}={value}" for name, value in self._unread_attributes.items())
            raise UnsupportedOperatorError(", ".join(settings))

    def get_view(self, index: int = 0) -> TensorView:
        """Return input `index`, which must be computed at run time."""
        operand = self.inputs[index]
        if not isinstance(operand, TensorView):
            raise UnsupportedOperatorError(f"a constant input {self._get_input_name(index)}")
        return operand

    def get_optional_constant(self, index: int) -> np.ndarray | None:
        """Return input `index`, which must be a constant, or None if it is omitted."""
        operand = self.inputs[index] if index < len(self.inputs) else None
        if isinstance(operand, TensorView):
            raise UnsupportedOperatorError(f"a non-constant input {self._get_input_name(index)}")
        return operand

    def get_constant(self, index: int) -> np.ndarray:
        """Return input `index`, which must be a constant."""
        constant = self.get_optional_constant(index)
        if constant is None:
            raise UnsupportedOperatorError(f"a missing input {self._get_input_name(index)}")
        return constant

    def apply_named_layer(self, layer: Layer, *inputs: LayerOutput, **weights: np.ndarray | None) -> LayerOutput:
        """Apply a layer that has parameters, and name it after this node's module."""
        return apply_layer(layer, *inputs, name=self.module_name, **weights)

    @property
    def module_name(self) -> str:
        """The dotted name of the PyTorch module or mlcli layer that this node was exported from, or ""."""
        if match := re.fullmatch(r"(.+)\.(weight\w*|bias\w*)", self._initializer_name):
            return match[1]
        return _parse_torchscript_module(self._proto) or _parse_dynamo_module(self._proto)

    def _get_input_name(self, index: int) -> str:
        last_index = len(self._input_names) - 1  # the last formal input may be variadic
        return self._input_names[min(index, last_index)]


def round_to_float32(value: Any) -> float:
    """Return the shortest decimal that rounds to the same float32, so that a config shows 0.1, not 0.10000000149."""
    with np.errstate(over="ignore"):
        return float(str(np.float32(np.asarray(value).item())))


def to_scalar(constant: np.ndarray | float | None) -> float | None:
    """Return the value of a one-element constant, rounded to float32. Returns None for any other constant."""
    if constant is None or np.size(constant) != 1:
        return None
    return round_to_float32(constant)


def _parse_torchscript_module(proto: onnx.NodeProto) -> str:
    """Parse a node name of PyTorch's TorchScript exporter: "/block/block.0/fc/Gemm" gives "block.0.fc"."""
    if not proto.name.startswith("/"):
        return ""
    scopes = proto.name.split("/")[1:-1]
    # The scope of a container's element, "block.0", already includes the container's name.
    pairs = itertools.pairwise([*scopes, ""])
    return ".".join(scope for scope, inner_scope in pairs if not inner_scope.startswith(f"{scope}."))


def _parse_dynamo_module(proto: onnx.NodeProto) -> str:
    """Parse the scopes of PyTorch's dynamo exporter: "['', 'block', 'block.0.fc', 'linear']" gives "block.0.fc"."""
    text = next((entry.value for entry in proto.metadata_props if entry.key.endswith("name_scopes")), "")
    scopes = re.findall(r"'([^']*)'", text)
    return scopes[-2] if len(scopes) >= 2 else ""


def _decode_attribute(attribute: onnx.AttributeProto) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    if isinstance(value, list):
        return [_decode_bytes(item) for item in value]
    return _decode_bytes(value)


def _decode_bytes(value: Any) -> Any:
    return value.decode(errors="replace") if isinstance(value, bytes) else value
