"""Translates an ONNX graph into a `LayerGraph`, node by node.

A node whose inputs are all constants is folded. Any other node is passed to the reader of its operator. An
unsupported node does not stop the translation: it becomes a placeholder, so that one error can list all of them.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

import mlcli.interop.onnx.ops  # noqa: F401 (registers the operator readers)
from mlcli.errors import InputError
from mlcli.interop.ir import (
    LayerGraph,
    LayerNode,
    LayerOutput,
    UnsupportedNode,
    UnsupportedOperatorError,
    create_graph_input,
    sort_topologically,
)
from mlcli.interop.onnx.constant_folding import FOLDABLE_OPERATORS, ConstantFolder
from mlcli.interop.onnx.node import INTEGER_OPERATORS, OPERATOR_READERS, OnnxNode, Operand
from mlcli.interop.onnx.tensor_views import AxisMap, TensorView
from mlcli.utils.shapes import N, Shape

_STANDARD_DOMAINS = ("", "ai.onnx")
_FLOAT_TYPES = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16)
_SHAPE_OPERATORS = ("Shape", "Size")  # their output is a constant even if their input is not
_MAX_OPSET_VERSION = 29  # a later version of an operator may have other semantics
_MAX_SHAPE_DATA_ELEMENTS = 1024  # a constant up to this size may hold sizes or axes, which shape inference needs


class _TensorType(NamedTuple):
    shape: Shape
    element_type: int  # a TensorProto.DataType


_OutputTypes = Mapping[str, _TensorType]  # by value name; outputs whose shape is unknown are omitted


def translate_graph(proto: onnx.ModelProto, input_shapes: Mapping[str, Shape], batch_size: int | None) -> LayerGraph:
    """Translate an ONNX graph for static input shapes.

    Args:
        proto: A valid model without local functions.
        input_shapes: The full shape of each graph input, by name.
        batch_size: The size of the first axis of every input, or None if that axis is not to be treated as a batch.

    Returns:
        The layer graph, which may contain unsupported nodes.
    """
    translator = _GraphTranslator(proto, batch_size)
    inputs = {
        value_info.name: translator.add_input(value_info, input_shapes[value_info.name])
        for value_info in proto.graph.input
        if value_info.name in input_shapes
    }
    for index, node in enumerate(proto.graph.node):
        translator.translate_node(node, node.name or f"node {index}")
    outputs = [translator.resolve_output(value_info.name) for value_info in proto.graph.output]
    return LayerGraph(inputs, outputs)


class _GraphTranslator:
    """Holds the operand and the type of every ONNX value that has been translated so far."""

    def __init__(self, proto: onnx.ModelProto, batch_size: int | None) -> None:
        self._batch_size = batch_size
        self._opset_imports = list(proto.opset_import)
        standard_versions = (opset.version for opset in proto.opset_import if opset.domain in _STANDARD_DOMAINS)
        self._opset_version = next(standard_versions, 1)
        self._constant_folder = ConstantFolder(self._opset_version)

        self._used_names = {name for node in proto.graph.node for name in node.input}
        self._used_names.update(value_info.name for value_info in proto.graph.output)
        self._operands: dict[str, Operand] = {}
        # A value without a type depends on an unsupported node whose output shape is unknown.
        self._types: dict[str, onnx.TypeProto] = {}
        # The values without a type that would have been constants.
        self._unresolved_constants: set[str] = set()
        # The name of a constant -> the name of the initializer that it was folded from.
        self._initializer_names: dict[str, str] = {}
        for tensor in proto.graph.initializer:
            self._define_value(tensor.name, numpy_helper.to_array(tensor), tensor.data_type)
            self._initializer_names[tensor.name] = tensor.name

    def add_input(self, value_info: onnx.ValueInfoProto, shape: Shape) -> LayerOutput:
        graph_input = create_graph_input(self._get_layer_shape(shape))
        view = TensorView.from_layer_output(graph_input, shape, self._batch_size or 1)
        self._define_value(value_info.name, view, value_info.type.tensor_type.elem_type)
        return graph_input

    def translate_node(self, node: onnx.NodeProto, node_name: str) -> None:
        """Define the outputs of `node`. `node_name` identifies it in error messages."""
        input_names = _get_input_names(node)
        if node.domain not in _STANDARD_DOMAINS or any(name not in self._types for name in input_names):
            self._skip_untyped_node(node, node_name)
            return

        is_constant = all(self._is_constant(name) for name in input_names)
        output_types: _OutputTypes = {}
        try:
            schema = onnx.defs.get_schema(node.op_type, self._opset_version)
            output_types = self._infer_output_types(node, schema)
            self._check_node_supported(node, schema, output_types, is_constant)
            if is_constant:
                outputs = self._fold_node(node, output_types)
            else:
                outputs = self._call_reader(node, node_name, schema, output_types)
        except (UnsupportedOperatorError, InputError) as error:
            cause = str(error).rstrip(".")
            reason = f"{node.op_type} with {cause}" if cause else node.op_type
            if is_constant:
                self._unresolved_constants.update(node.output)
                output_types = {}
            self._define_placeholders(node, output_types, UnsupportedNode(reason, node_name))
            return
        for name, output in zip(node.output, outputs, strict=False):
            if output is not None and name in output_types:
                self._define_value(name, output, output_types[name].element_type)

    def resolve_output(self, name: str) -> LayerOutput:
        """Return the layer output for the graph output `name`, or a placeholder if it is unsupported."""
        operand = self._operands.get(name)
        if not isinstance(operand, TensorView):
            return _create_output_placeholder(name, (), "An output that is a constant")
        if name not in self._types:  # already a placeholder
            return operand.source
        if not self._is_float(name):
            return _create_output_placeholder(name, (operand.source,), "An output of a non-float type")
        if self._batch_size and not _is_batch_first(operand, self._batch_size):
            return _create_output_placeholder(name, (operand.source,), "An output without the batch as its first axis")
        return AxisMap(operand).materialize_view(operand)

    def _define_value(self, name: str, operand: Operand, element_type: int) -> None:
        self._operands[name] = operand
        self._types[name] = helper.make_tensor_type_proto(element_type, operand.shape)

    def _is_constant(self, name: str) -> bool:
        return isinstance(self._operands.get(name), np.ndarray)

    def _is_float(self, name: str) -> bool:
        return self._types[name].tensor_type.elem_type in _FLOAT_TYPES

    def _get_layer_shape(self, onnx_shape: Shape) -> Shape:
        return (N, *onnx_shape[1:]) if self._batch_size else onnx_shape

    def _find_initializer_name(self, node: onnx.NodeProto) -> str:
        """Return the initializer that the first constant input of `node` derives from, or ""."""
        return next((self._initializer_names[name] for name in node.input if self._initializer_names.get(name)), "")

    def _skip_untyped_node(self, node: onnx.NodeProto, node_name: str) -> None:
        """Handle a node on which shape inference cannot run. It is reported only if its operator is unknown."""
        operator = node.op_type if node.domain in _STANDARD_DOMAINS else f"{node.domain}.{node.op_type}"
        input_names = _get_input_names(node)
        is_constant = all(name in self._unresolved_constants or self._is_constant(name) for name in input_names)
        if is_constant or operator in _SHAPE_OPERATORS:
            self._unresolved_constants.update(node.output)
        supported_operators = FOLDABLE_OPERATORS if is_constant else OPERATOR_READERS
        unsupported = None if operator in supported_operators else UnsupportedNode(operator, node_name)
        self._define_placeholders(node, {}, unsupported)

    def _infer_output_types(self, node: onnx.NodeProto, schema: onnx.defs.OpSchema) -> _OutputTypes:
        input_types = {}
        input_data = {}
        for name in _get_input_names(node):
            input_types[name] = self._types[name]
            operand = self._operands[name]
            if isinstance(operand, np.ndarray) and operand.size <= _MAX_SHAPE_DATA_ELEMENTS:
                input_data[name] = numpy_helper.from_array(operand, name)
        try:
            type_protos = onnx.shape_inference.infer_node_outputs(
                schema, node, input_types, input_data, opset_imports=self._opset_imports
            )
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
            raise UnsupportedOperatorError(f"invalid inputs ({error})") from None

        output_types = {}
        for name, type_proto in type_protos.items():
            tensor_type = type_proto.tensor_type
            dimensions = tensor_type.shape.dim
            is_static = all(dimension.HasField("dim_value") and dimension.dim_value >= 0 for dimension in dimensions)
            if tensor_type.HasField("shape") and is_static:
                shape = tuple(dimension.dim_value for dimension in dimensions)
                output_types[name] = _TensorType(shape, tensor_type.elem_type)
        return output_types

    def _check_node_supported(
        self, node: onnx.NodeProto, schema: onnx.defs.OpSchema, output_types: _OutputTypes, is_constant: bool
    ) -> None:
        supported_operators = FOLDABLE_OPERATORS if is_constant else OPERATOR_READERS
        if node.op_type not in supported_operators:
            # An error without a message is reported as the bare operator name.
            raise UnsupportedOperatorError("only constant inputs" if node.op_type in OPERATOR_READERS else "")
        if schema.since_version > _MAX_OPSET_VERSION and not is_constant:
            raise UnsupportedOperatorError(f"version {schema.since_version} (the maximum is {_MAX_OPSET_VERSION})")
        for name in node.output:
            if name in self._used_names and name not in output_types:
                raise UnsupportedOperatorError(f"an output {name} of data-dependent shape")

    def _fold_node(self, node: onnx.NodeProto, output_types: _OutputTypes) -> Sequence[Operand | None]:
        inputs = {name: np.asarray(self._operands[name]) for name in _get_input_names(node)}
        self._initializer_names.update(dict.fromkeys(node.output, self._find_initializer_name(node)))
        output_shapes = [output_type.shape for output_type in output_types.values()]
        return self._constant_folder.fold_node(node, inputs, output_shapes)

    def _call_reader(
        self, node: onnx.NodeProto, node_name: str, schema: onnx.defs.OpSchema, output_types: _OutputTypes
    ) -> Sequence[Operand | None]:
        first_output_type = next(iter(output_types.values()), _TensorType((), TensorProto.FLOAT))
        if first_output_type.element_type not in _FLOAT_TYPES and node.op_type not in INTEGER_OPERATORS:
            type_name = TensorProto.DataType.Name(first_output_type.element_type).lower()
            raise UnsupportedOperatorError(f"values of type {type_name}")
        has_empty_output = any(0 in output_type.shape for output_type in output_types.values())
        if has_empty_output and node.op_type not in _SHAPE_OPERATORS:
            raise UnsupportedOperatorError("an empty output")

        onnx_node = OnnxNode(
            node,
            schema,
            inputs=[self._operands.get(name) for name in node.input],
            is_output_used=[name in self._used_names for name in node.output],
            output_shape=first_output_type.shape,
            has_float_input=self._is_float(node.input[0]),
            initializer_name=self._find_initializer_name(node),
        )
        try:
            result = OPERATOR_READERS[node.op_type](onnx_node)
        except InputError:  # a ValueError, but with a message for users
            raise
        except (IndexError, TypeError, ValueError) as error:  # shape inference accepts some malformed inputs
            raise UnsupportedOperatorError(f"invalid inputs ({error})") from error
        outputs = [result] if isinstance(result, TensorView | np.ndarray) else list(result)

        onnx_node.reject_unread_attributes()
        for index, is_used in enumerate(onnx_node.is_output_used):
            if is_used and (index >= len(outputs) or outputs[index] is None):
                raise UnsupportedOperatorError(f"its output {schema.outputs[index].name} in use")
        for output in outputs:
            if isinstance(output, TensorView):
                _set_marker_node_name(output.source.producer, node_name)
        return outputs

    def _define_placeholders(
        self, node: onnx.NodeProto, output_types: _OutputTypes, unsupported: UnsupportedNode | None
    ) -> None:
        """Define the outputs of an untranslated node, with shapes if possible, so that later nodes are checked too."""
        operands = [self._operands.get(name) for name in node.input]
        inputs = tuple(operand.source for operand in operands if isinstance(operand, TensorView))
        for name in node.output:
            if not name:
                continue
            shape, element_type = output_types.get(name, _TensorType((), TensorProto.UNDEFINED))
            placeholder = LayerOutput(LayerNode(None, inputs, [self._get_layer_shape(shape)], unsupported=unsupported))
            has_expected_batch = not self._batch_size or shape[:1] == (self._batch_size,)
            if element_type != TensorProto.UNDEFINED and 0 not in shape and has_expected_batch:
                view = TensorView.from_layer_output(placeholder, shape, self._batch_size or 1)
                self._define_value(name, view, element_type)
            else:
                self._operands[name] = TensorView(placeholder, axes=())


def _get_input_names(node: onnx.NodeProto) -> list[str]:
    """Return the node's input names without the empty ones, which mark omitted optional inputs."""
    return [name for name in node.input if name]


def _is_batch_first(view: TensorView, batch_size: int) -> bool:
    return view.shape[:1] == (batch_size,) and all(factor.is_batch for factor in view.axes[0])


def _set_marker_node_name(layer_node: LayerNode, node_name: str) -> None:
    """Fill in the node name that `start_pattern` leaves empty."""
    if layer_node.unsupported and not layer_node.unsupported.node_name:
        layer_node.unsupported = UnsupportedNode(layer_node.unsupported.reason, node_name)


def _create_output_placeholder(name: str, inputs: tuple[LayerOutput, ...], reason: str) -> LayerOutput:
    """Create the placeholder of an unsupported graph output. It is not reported if an earlier node is the cause."""
    has_earlier_cause = any(node.unsupported for node in sort_topologically(inputs))
    unsupported = None if has_earlier_cause else UnsupportedNode(reason, name)
    return LayerOutput(LayerNode(None, inputs, [()], unsupported=unsupported))
