"""Exports a run or a `Model` as an ONNX file."""

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

import mlcli.interop.onnx.ops  # noqa: F401 (registers the layer writers)
from mlcli import __version__
from mlcli.errors import InputError
from mlcli.graph.ir import Node
from mlcli.interop.onnx import scaling
from mlcli.interop.onnx.metadata import encode_label_entries, encode_training_entry
from mlcli.interop.onnx.writer import IR_VERSION, OPSET_VERSION, Writer
from mlcli.layers.base import ValueId
from mlcli.model import Model
from mlcli.utils.filesystem import write_atomically
from mlcli.utils.shapes import BatchSize, N, Shape, is_batched
from mlcli.workflows.load import open_run
from mlcli.workflows.sharing import log_contents, redact_metadata

_MAX_WEIGHT_BYTES = 2**31 - 2**20  # protobuf's limit of 2 GiB per message, less 1 MiB for the nodes

Dimension = int | str | None  # a static size, the name of a dynamic axis, or an unnamed dynamic axis


def export_onnx(
    run: str | Path | Model, output: str | Path, *, checkpoint: str | None = None, keep_rare_categories: bool = False
) -> onnx.ModelProto:
    """Write a run or a model as an ONNX file (opset 20) that computes the same as `Model.predict`.

    The graph includes the input normalization and, for a regression, the conversion to the targets' units. Its batch
    axis is dynamic. Inputs are float32, with pixels from 0 to 1, except that token ids are int64. An input or a
    regression output is float64 if float32 cannot resolve its values, as for Unix times. The metadata holds the classes
    and the vocabulary and, for a run, the settings from which `import_onnx` rebuilds it. Like a packed run, it has no
    path and no category that fewer than five training rows have.

    Args:
        run: A run directory, a `.safetensors` checkpoint in one, or a built `Model`.
        output: Path of the `.onnx` file, in an existing directory. An existing file is replaced atomically.
        checkpoint: "best" or "last". Defaults to the best checkpoint. Ignored if `run` is a `Model`.
        keep_rare_categories: Include the categories of fewer than five training rows, for which no data is needed.

    Returns:
        The `onnx.ModelProto` that was written.

    Raises:
        InputError: If the `onnx` package is missing, `output` is not a valid `.onnx` path, the run cannot be loaded,
            the weights exceed 2 GB, or a custom layer has no exporter (see `mlcli.interop.writing.writes`).
        OSError: If the file cannot be written.
    """
    output = Path(output)
    if output.suffix.lower() != ".onnx" or not output.parent.is_dir() or output.is_dir():
        raise InputError(f"Cannot write {output}. The output must be an .onnx file in an existing directory.")
    if isinstance(run, Model):
        return _write_file(output, _build_model_proto(run, graph_name=output.stem), encode_label_entries(run))

    loaded_run = open_run(Path(run), checkpoint, "numpy", None)
    model, config, _ = loaded_run
    dataset_metadata, _ = redact_metadata(loaded_run.metadata, loaded_run, keep_rare_categories)
    training_entry = encode_training_entry(config, dataset_metadata, loaded_run.label_means)
    metadata_entries = encode_label_entries(model) | training_entry
    proto = _write_file(output, _build_model_proto(model, graph_name=config.name), metadata_entries)
    log_contents(dataset_metadata, "the data and loss settings")
    return proto


def _write_file(path: Path, proto: onnx.ModelProto, metadata_entries: dict[str, str]) -> onnx.ModelProto:
    helper.set_model_props(proto, metadata_entries)
    write_atomically(path, proto.SerializeToString())
    return proto


def _build_model_proto(model: Model, graph_name: str) -> onnx.ModelProto:
    graph = model.graph
    state_dict = model.state_dict()
    weight_bytes = sum(array.nbytes for array in state_dict.values())
    if weight_bytes > _MAX_WEIGHT_BYTES:
        raise InputError(f"The weights take {weight_bytes:,} bytes, but an ONNX file is limited to 2 GB.")

    layer_nodes, used_values = graph.find_dependencies(graph.outputs)
    input_names = {value: name for name, value in graph.inputs.items()}
    if graph.label in used_values:
        input_names[graph.label] = "label"
    output_names = _choose_output_names(model, set(input_names.values()))

    writer = Writer(graph, state_dict)
    for value, name in input_names.items():
        if value not in graph.outputs and _has_only_token_consumers(value, layer_nodes):
            writer.integers.add(name)
    element_types = _write_graph_nodes(writer, model, layer_nodes, input_names, output_names)

    dimensions = _infer_dimensions(model, list(input_names))

    def create_value_info(value: ValueId, name: str) -> onnx.ValueInfoProto:
        element_type = TensorProto.INT64 if name in writer.integers else element_types.get(name, TensorProto.FLOAT)
        return helper.make_tensor_value_info(name, element_type, dimensions[value])

    graph_proto = helper.make_graph(
        writer.nodes,
        graph_name,
        inputs=[create_value_info(value, name) for value, name in input_names.items()],
        outputs=[create_value_info(value, name) for value, name in zip(graph.outputs, output_names, strict=True)],
        initializer=list(writer.initializers.values()),
    )
    return helper.make_model(
        graph_proto,
        opset_imports=[helper.make_opsetid("", OPSET_VERSION)],
        ir_version=IR_VERSION,
        producer_name="mlcli",
        producer_version=__version__,
    )


def _has_only_token_consumers(value: ValueId, layer_nodes: Sequence[Node]) -> bool:
    """Return whether `value` has consumers, and all of them take token ids."""
    consumers = [node.layer for node in layer_nodes if value in node.inputs]
    return bool(consumers) and all(layer.takes_token_ids for layer in consumers)


def _choose_output_names(model: Model, input_names: set[str]) -> list[str]:
    """Return the config's output names, or "output". Falls back to "output.0", ... if they are missing or collide."""
    output_count = len(model.graph.outputs)
    names = list(model.config.outputs or ["output"])
    available_names = set(names) - input_names - model.graph.parameters.keys()
    if len(available_names) == output_count:
        return names
    return [f"output.{index}" for index in range(output_count)]


def _write_graph_nodes(
    writer: Writer,
    model: Model,
    layer_nodes: Sequence[Node],
    input_names: Mapping[ValueId, str],
    output_names: Sequence[str],
) -> dict[str, int]:
    """Write the input normalization, the layers and the output denormalization.

    Returns:
        The element type of each input or output that is scaled, by name.
    """
    element_types = {}
    value_names = dict(input_names)
    first_input, x = next(iter(input_names.items()))
    input_scaler = model.input_scaler
    if input_scaler and (input_scaler.mean != [0] or input_scaler.std != [1] or input_scaler.clip):
        element_types[x] = scaling.choose_element_type(input_scaler)
        broadcast_shape = (-1, 1, 1) if len(model.graph.shapes[first_input]) == 4 else (-1,)
        chain = scaling.create_normalization(x, input_scaler, broadcast_shape, element_types[x])
        value_names[first_input] = _append_chain(writer, chain)

    for node in layer_nodes:
        layer_output_names = writer.add_layer(node, [value_names[value] for value in node.inputs])
        value_names.update(zip(node.outputs, layer_output_names, strict=True))

    for value, name in zip(model.graph.outputs, output_names, strict=True):
        y = value_names[value]
        if model.target_scaler and _is_trained_on_labels(model, value):
            element_types[name] = scaling.choose_element_type(model.target_scaler)
            shape = model.graph.shapes[value][1:]
            chain = scaling.create_denormalization(
                y, model.target_scaler, shape, element_types[name], len(writer.nodes)
            )
            y = _append_chain(writer, chain)
        writer.nodes.append(helper.make_node("Identity", [y], [name], f"{name}/Identity"))
    return element_types


def _append_chain(writer: Writer, chain: scaling.ScalingNodes) -> str:
    writer.nodes += chain.nodes
    writer.initializers |= {constant.name: constant for constant in chain.constants}
    return chain.output


def _is_trained_on_labels(model: Model, output: ValueId) -> bool:
    return any(term.output == output and term.target == model.graph.label for term in model.trainer.objective.terms)


def _infer_dimensions(model: Model, inputs: Sequence[ValueId]) -> dict[ValueId, list[Dimension]]:
    """Return the ONNX dimensions of the inputs and outputs.

    An axis is dynamic if its size changes when the batch is doubled or, for text, when one time step is removed.
    """
    graph = model.graph
    probe_shapes = _infer_probe_shapes(model, inputs, removed_steps=0)
    step_count = None
    if model.tokenizer:
        step_count = graph.shapes[inputs[0]][-1]
        with contextlib.suppress(InputError):  # the model may support only one sequence length
            probe_shapes = _infer_probe_shapes(model, inputs, removed_steps=1)

    def get_dimension(size: int, probe_size: int) -> Dimension:
        if isinstance(size, BatchSize):
            return "batch"
        if size == probe_size:
            return size
        if size == step_count and probe_size == size - 1:
            return "steps"
        return None

    return {
        value: list(map(get_dimension, graph.shapes[value], probe_shapes[value], strict=True))
        for value in (*inputs, *graph.outputs)
    }


def _infer_probe_shapes(model: Model, inputs: Sequence[ValueId], removed_steps: int) -> Mapping[ValueId, Shape]:
    """Run shape inference with twice the batch size, and with axis 1 shorter by `removed_steps`."""
    probe_inputs = {}
    for value in inputs:
        shape = list(model.graph.shapes[value])
        if is_batched(model.graph.shapes[value]):
            shape[0] = 2 * N
            if len(shape) > 1:
                shape[1] -= removed_steps
        probe_inputs[value] = np.broadcast_to(0, shape)  # allocates no memory
    layer_nodes, _ = model.network.graph.find_dependencies(model.graph.outputs)
    return model.network.infer_shapes(layer_nodes, probe_inputs)
