"""`mlcli export`: write the model of a run as ONNX."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypedDict

from typer import Option, Typer

from mlcli.cli.options import CheckpointOption, JsonOption, KeepRareCategoriesOption, RunArgument
from mlcli.cli.startup import suspend_garbage_collection

if TYPE_CHECKING:
    import onnx

app = Typer()


class TensorEntry(TypedDict):
    name: str
    type: str  # a NumPy dtype name
    shape: list[int | str | None]  # a size, the name of a dynamic dimension, or None if unknown


class ExportDocument(TypedDict):
    file: str
    inputs: list[TensorEntry]
    outputs: list[TensorEntry]


@app.command("export", epilog="Example: mlcli export runs/mnist --output mnist.onnx")
def run_export_command(
    run: RunArgument,
    output_path: Annotated[Path, Option("--output", metavar="FILE.onnx", description="The file to write.")],
    checkpoint: CheckpointOption = None,
    keep_rare_categories: KeepRareCategoriesOption = False,
    as_json: JsonOption = False,
) -> None:
    """Export the model of a run to ONNX.

    The file includes the run's input normalization and class names.
    """
    with suspend_garbage_collection():
        from mlcli import export_onnx
        from mlcli.cli.ui.console import print_json, warn_on_overwrite
        from mlcli.cli.ui.progress import show_progress

    with warn_on_overwrite(output_path), show_progress("Exporting"):
        onnx_model = export_onnx(run, output_path, checkpoint=checkpoint, keep_rare_categories=keep_rare_categories)
    inputs = [_build_tensor_entry(value_info) for value_info in onnx_model.graph.input]
    outputs = [_build_tensor_entry(value_info) for value_info in onnx_model.graph.output]
    if as_json:
        print_json(ExportDocument(file=str(output_path), inputs=inputs, outputs=outputs))
    else:
        _print_signature(output_path, inputs + outputs)


def _build_tensor_entry(value_info: onnx.ValueInfoProto) -> TensorEntry:
    from onnx.helper import tensor_dtype_to_np_dtype

    tensor_type = value_info.type.tensor_type
    return {
        "name": value_info.name,
        "type": tensor_dtype_to_np_dtype(tensor_type.elem_type).name,
        "shape": [dimension.dim_value or dimension.dim_param or None for dimension in tensor_type.shape.dim],
    }


def _print_signature(output_path: Path, tensors: list[TensorEntry]) -> None:
    from mlcli.cli.ui.console import print_output_path, stdout_console

    print_output_path(output_path, output_path.stat().st_size)
    for tensor in tensors:
        shape = ", ".join(str(size or "?") for size in tensor["shape"])
        stdout_console.print(f"  {tensor['name']}: {tensor['type']} ({shape})")
