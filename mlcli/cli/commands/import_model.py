"""`mlcli import`: create a run from an ONNX model."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Literal, TypedDict

from typer import Argument, Option, Typer

from mlcli.cli.options import JsonOption, NewRunOption
from mlcli.cli.startup import suspend_garbage_collection
from mlcli.errors import InputError
from mlcli.utils.formatting import format_count

app = Typer()

_MAX_CLASS_FILE_BYTES = 10_000_000


class ImportDocument(TypedDict):
    run: str
    layers: int
    parameters: int
    loss: str


@app.command("import", epilog="Example: mlcli import resnet.onnx --run runs/resnet --classes names.txt")
def run_import_command(
    model_path: Annotated[Path, Argument(metavar="FILE.onnx", description="The model file.")],
    run: NewRunOption = None,
    input_shape: Annotated[
        str | None,
        Option("--input", metavar="3,224,224", description="The shape of one sample, if the model's is dynamic."),
    ] = None,
    classes_path: Annotated[
        Path | None, Option("--classes", metavar="FILE", description="The class name of each output, one per line.")
    ] = None,
    mean: Annotated[
        str | None, Option(metavar="A,B,C", description="The per-channel mean to subtract, in [0, 1] or [0, 255].")
    ] = None,
    std: Annotated[
        str | None, Option(metavar="A,B,C", description="The per-channel standard deviation to divide by.")
    ] = None,
    task: Annotated[
        Literal["classify", "regress"] | None,
        Option(metavar="classify|regress", description="The model's task.  [default: classify, for several outputs]"),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Import an ONNX model as a run, to use or fine-tune it."""
    with suspend_garbage_collection():
        from mlcli import import_onnx
        from mlcli.cli.ui.console import print_json
        from mlcli.cli.ui.progress import show_progress

    class_names = _read_class_names(classes_path) if classes_path else None
    with show_progress("Importing"):
        run_path = import_onnx(
            model_path,
            run,
            input=_parse_numbers("--input", input_shape, int),
            classes=class_names,
            mean=_parse_numbers("--mean", mean, float),
            std=_parse_numbers("--std", std, float),
            task=task,
        )
    document = _build_document(run_path)
    if as_json:
        print_json(document)
    else:
        _print_imported_model(run_path, document)


def _read_class_names(path: Path) -> list[str]:
    from mlcli.utils.encoding import read_text

    lines = read_text(path, _MAX_CLASS_FILE_BYTES).splitlines()
    return [line.strip() for line in lines if line.strip()]


def _parse_numbers[Number: (int, float)](
    option_name: str, text: str | None, parse_number: Callable[[str], Number]
) -> tuple[Number, ...] | None:
    if text is None:
        return None
    try:
        return tuple(map(parse_number, text.strip("[]() ").split(",")))
    except ValueError:
        raise InputError(f"{option_name} must be numbers separated by commas, not '{text}'.") from None


def _build_document(run_path: Path) -> ImportDocument:
    from mlcli.graph.summary import summarize_graph
    from mlcli.inspection.random_inputs import build_graph_from_config
    from mlcli.runs.config import read_config
    from mlcli.runs.directory import RunDirectory

    run_config = read_config(RunDirectory(run_path).config_path)
    layers, total_cost = summarize_graph(build_graph_from_config(run_config))
    return {
        "run": str(run_path),
        "layers": len(layers),
        "parameters": total_cost.parameters,
        "loss": run_config.train.loss[0].kind,
    }


def _print_imported_model(run_path: Path, document: ImportDocument) -> None:
    """Print the size of the model, and what was assumed about it if the file had no mlcli metadata."""
    from mlcli.cli.ui.console import stdout_console
    from mlcli.runs.directory import RunDirectory

    size = f"{format_count(document['layers'], 'layer')}, {format_count(document['parameters'], 'parameter')}"
    stdout_console.print(f"Imported into {run_path}: {size}.")

    dataset_metadata = RunDirectory(run_path).read_metadata().data
    if not dataset_metadata.is_imported:
        return
    if dataset_metadata.classes:
        assumed_task = f"classification with {len(dataset_metadata.classes)} classes"
    else:
        assumed_task = f"the loss {document['loss']}"
    stdout_console.print(f"Assuming {assumed_task}. Use --task to change that.", style="dim")

    input_scaler = dataset_metadata.input_scaler
    if input_scaler.pixels and input_scaler.mean == [0] and input_scaler.std == [1]:
        stdout_console.print(
            "Pixels are scaled to [0, 1]. If the model was trained on normalized images, pass --mean and --std.",
            style="dim",
        )
