"""Loads and validates an ONNX file, and determines how its batch axis is imported."""

import functools
import logging
import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnx.inliner
from google.protobuf.message import DecodeError

from mlcli.errors import InputError, Location
from mlcli.interop.config_emitter import ModelDefinition, emit_model_config
from mlcli.interop.model_format import ImportedModel, ModelFormat
from mlcli.interop.onnx.metadata import decode_training_entry
from mlcli.interop.onnx.scaling import remove_scaling_nodes
from mlcli.interop.onnx.translator import translate_graph
from mlcli.utils import memory
from mlcli.utils.shapes import Shape

MAX_NODE_COUNT = 100_000
_MAX_SAMPLE_ELEMENTS = 2**31
_MEMORY_TO_FILE_SIZE_RATIO = 4  # an import holds several copies of the weights

_DYNAMIC = 0  # the size of a dynamic axis, which is also what protobuf returns for an unset `dim_value`
_INPUT_DTYPES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64"),
)
_INPUT_ELEMENT_TYPES = {onnx.helper.np_dtype_to_tensor_dtype(np.dtype(name)) for name in _INPUT_DTYPES}

logger = logging.getLogger(__name__)


class OnnxFormat(ModelFormat):
    """Reads `.onnx` files."""

    def read_model(self, path: Path, sample_shape: Shape | None) -> ImportedModel:
        proto = load_model_proto(path)
        metadata = decode_training_entry(proto)
        if metadata is not None:
            metadata = replace(metadata, dataset_metadata=remove_scaling_nodes(proto.graph, metadata.dataset_metadata))
            sample_shape = sample_shape or metadata.dataset_metadata.input_shape
        return ImportedModel(convert_model_proto(proto, sample_shape), metadata)


def load_model_proto(path: Path) -> onnx.ModelProto:
    """Load an ONNX file with its external weights, validate it, and inline its local functions."""
    if not path.is_file():
        raise InputError("File not found. Give the path of an .onnx file.")
    required_bytes = _MEMORY_TO_FILE_SIZE_RATIO * path.stat().st_size
    memory.require_memory(required_bytes, "The file", "Use a smaller model.", Location(str(path)))
    try:
        proto = onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError:
        raise InputError("The file is not an ONNX model, or is truncated. Export or copy it again.") from None
    try:
        # onnx rejects a location that is absolute, is outside the base directory, or is a link.
        onnx.load_external_data_for_model(proto, str(path.absolute().parent))
    except (onnx.checker.ValidationError, OSError, ValueError) as error:
        hint = "They must be in a regular file in the model's directory."
        raise InputError(f"Cannot read the model's external weights. {hint} ({error})") from None
    try:
        onnx.checker.check_model(proto)
    except (onnx.checker.ValidationError, ValueError) as error:
        cause = str(error).splitlines()[0]
        raise InputError(f"The file is not a valid ONNX model: {cause} Export it again.") from None
    node_count = _count_inlined_nodes(proto)
    if node_count > MAX_NODE_COUNT:
        raise InputError(f"The model has {node_count:,} nodes, which exceeds the limit of {MAX_NODE_COUNT:,}.")
    return onnx.inliner.inline_local_functions(proto) if proto.functions else proto


def convert_model_proto(proto: onnx.ModelProto, sample_shape: Shape | None) -> ModelDefinition:
    """Convert an ONNX graph into a model config and its weights.

    Args:
        proto: A valid model without local functions.
        sample_shape: The input shape without the batch axis. Required if any of those axes is dynamic.

    Raises:
        InputError: If an input is invalid, or the graph has unsupported nodes.
    """
    input_shapes = _resolve_input_shapes(proto.graph, sample_shape)
    first_axis_sizes = {shape[0] if shape else None for shape in input_shapes.values()}
    if first_axis_sizes == {_DYNAMIC}:
        return _convert_with_dynamic_batch(proto, input_shapes)
    if _DYNAMIC in first_axis_sizes:
        dynamic_names = ", ".join(name for name, shape in input_shapes.items() if shape[:1] == (_DYNAMIC,))
        raise InputError(
            f"The first axis is dynamic in only some of the inputs ({dynamic_names}). "
            "Export the model with static shapes."
        )
    batch_size = first_axis_sizes.pop() if len(first_axis_sizes) == 1 else None
    return _convert_with_static_batch(proto, input_shapes, batch_size)


def _convert_with_static_batch(
    proto: onnx.ModelProto, input_shapes: Mapping[str, Shape], batch_size: int | None
) -> ModelDefinition:
    """Treat the first axis as the batch if the graph allows that, and as an ordinary axis otherwise."""
    graph = translate_graph(proto, input_shapes, batch_size)
    if not graph.find_unsupported_nodes():
        return emit_model_config(graph)
    definition = emit_model_config(translate_graph(proto, input_shapes, batch_size=None))
    logger.warning("The first axis is not a batch of independent samples, so the model has `batched: false`.")
    return definition


def _convert_with_dynamic_batch(proto: onnx.ModelProto, input_shapes: Mapping[str, Shape]) -> ModelDefinition:
    """Translate the graph for two batch sizes. Any difference means that a layer depends on the batch size."""

    def convert_for_batch_size(batch_size: int) -> ModelDefinition:
        static_shapes = {name: (batch_size, *shape[1:]) for name, shape in input_shapes.items()}
        return emit_model_config(translate_graph(proto, static_shapes, batch_size))

    definition = convert_for_batch_size(2)
    if not _are_definitions_equal(definition, convert_for_batch_size(3)):
        raise InputError("The model's computation depends on the batch size. Export it with a static batch size.")
    return definition


def _are_definitions_equal(first: ModelDefinition, second: ModelDefinition) -> bool:
    if first.config != second.config:
        return False
    return all(np.array_equal(array, second.state_dict[key]) for key, array in first.state_dict.items())


def _count_inlined_nodes(proto: onnx.ModelProto) -> int:
    """Count the nodes that inlining would produce, which can be exponential in the file size.

    The recursion terminates because the ONNX checker rejects recursive functions.
    """
    function_bodies = {
        (function.domain, function.name, function.overload): function.node for function in proto.functions
    }

    @functools.cache
    def count_call_nodes(function_id: tuple[str, str, str]) -> int:
        return count_nodes(function_bodies[function_id]) if function_id in function_bodies else 1

    def count_nodes(nodes: Iterable[onnx.NodeProto]) -> int:
        node_count = 0
        for node in nodes:
            node_count += count_call_nodes((node.domain, node.op_type, node.overload))
            node_count += sum(count_nodes(attribute.g.node) for attribute in node.attribute)  # subgraphs
        return node_count

    return count_nodes(proto.graph.node)


def _resolve_input_shapes(graph: onnx.GraphProto, sample_shape: Shape | None) -> dict[str, Shape]:
    """Return the full shape of each input. Only the first axis can be `_DYNAMIC`."""
    initializer_names = {tensor.name for tensor in graph.initializer}
    inputs = [value_info for value_info in graph.input if value_info.name not in initializer_names]
    if not inputs:
        raise InputError("The model has no input.")
    if sample_shape and len(inputs) > 1:
        raise InputError(f"--input requires a model with one input, but the model has {len(inputs)}.")
    return {value_info.name: _resolve_input_shape(value_info, sample_shape) for value_info in inputs}


def _resolve_input_shape(value_info: onnx.ValueInfoProto, sample_shape: Shape | None) -> Shape:
    name = value_info.name
    if value_info.type.tensor_type.elem_type not in _INPUT_ELEMENT_TYPES:
        raise InputError(f"Input {name} is not a tensor of floats or integers. Export it as float32.")
    dimensions = value_info.type.tensor_type.shape.dim
    if any(dimension.HasField("dim_value") and dimension.dim_value == 0 for dimension in dimensions):
        raise InputError(f"Input {name} has an axis of size 0. Export the model with a positive size on each axis.")

    # Some exporters mark a dynamic axis with -1.
    declared_shape = tuple(max(dimension.dim_value, _DYNAMIC) for dimension in dimensions)
    shape = (*declared_shape[:1], *sample_shape) if sample_shape else declared_shape
    declared_sizes = ", ".join(str(dimension.dim_value or dimension.dim_param or "?") for dimension in dimensions)
    context = f"Input {name} has the shape ({declared_sizes})"
    if not _matches_declared_shape(shape, declared_shape):
        raise InputError(f"{context}, which {list(shape[1:])} does not match. Omit the batch axis from --input.")
    if _DYNAMIC in shape[1:]:
        example_size = 224 if len(shape) == 4 else 32
        example = ",".join(str(example_size if size == _DYNAMIC else size) for size in shape[1:])
        raise InputError(f"{context}. Specify the sizes after the batch axis, as in --input {example}.")
    if math.prod(shape[1:]) > _MAX_SAMPLE_ELEMENTS:
        raise InputError(f"{context}, which exceeds the limit of {_MAX_SAMPLE_ELEMENTS:,} elements per sample.")
    return shape


def _matches_declared_shape(shape: Shape, declared_shape: Shape) -> bool:
    if len(shape) != len(declared_shape):
        return False
    return all(declared in (_DYNAMIC, size) for declared, size in zip(declared_shape, shape, strict=True))
