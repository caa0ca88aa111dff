"""`mlcli summary`: the layer tree of a model."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypedDict

from typer import Typer

from mlcli.cli.options import ConfigArgument, JsonOption, OverridesArgument
from mlcli.cli.startup import suspend_garbage_collection
from mlcli.utils.formatting import format_count, format_quantity

if TYPE_CHECKING:
    from rich.text import Text

    from mlcli.graph.summary import LayerCost, LayerSummary

app = Typer()

_MAX_INDENT_DEPTH = 12  # deeper layers show their depth as a number


class CostEntry(TypedDict):
    parameters: int
    flops: int  # per sample
    bytes: int  # of activations, per sample


class LayerEntry(CostEntry):
    name: str
    kind: str
    depth: int
    shapes: list[list[int | None]]  # None is the batch dimension


class SummaryDocument(CostEntry):
    layers: list[LayerEntry]


@app.command("summary", epilog="Example: mlcli summary lenet")
def run_summary_command(
    config: ConfigArgument, overrides: OverridesArgument = None, as_json: JsonOption = False
) -> None:
    """Show the layers with their shapes, parameters and FLOPs."""
    with suspend_garbage_collection():
        from mlcli.cli.ui.console import print_json
        from mlcli.cli.ui.progress import show_progress
        from mlcli.graph.summary import summarize_graph
        from mlcli.inspection.random_inputs import build_graph_from_config
        from mlcli.runs.config import read_config

    with show_progress("Reading the model and its data"):
        run_config = read_config(config, overrides or ())
        layers, total_cost = summarize_graph(build_graph_from_config(run_config))
    if as_json:
        print_json(_build_document(layers, total_cost))
    else:
        _print_layer_tree(layers)
        _print_totals(total_cost, batch_size=run_config.train.batch_size if run_config.model.batched else 1)


def _build_document(layers: Sequence[LayerSummary], total_cost: LayerCost) -> SummaryDocument:
    return {"layers": [_build_layer_entry(layer) for layer in layers], **_build_cost_entry(total_cost)}


def _build_layer_entry(layer: LayerSummary) -> LayerEntry:
    from mlcli.utils.shapes import BatchSize

    return {
        "name": layer.path,
        "kind": layer.kind,
        "depth": layer.depth,
        "shapes": [[None if isinstance(size, BatchSize) else size for size in shape] for shape in layer.shapes],
        **_build_cost_entry(layer.cost),
    }


def _build_cost_entry(cost: LayerCost) -> CostEntry:
    return {"parameters": cost.parameters, "flops": cost.flops, "bytes": cost.activation_bytes}


def _print_layer_tree(layers: Sequence[LayerSummary]) -> None:
    from rich.text import Text

    from mlcli.cli.ui.console import stdout_console
    from mlcli.cli.ui.tables import create_table

    table = create_table("layer", "output", "parameters", "FLOPs", "memory", text_column_count=2)
    prefix_by_depth = {0: ""}  # the path of the enclosing container
    for index, layer in enumerate(layers):
        local_name = layer.path.removeprefix(prefix_by_depth[layer.depth])
        prefix_by_depth[layer.depth + 1] = f"{layer.path}."
        is_container = index + 1 < len(layers) and layers[index + 1].depth > layer.depth
        cost_cells = [Text(cell, "dim" if is_container else "") for cell in _format_cost(layer.cost)]
        output_shapes = " ".join(map(str, layer.shapes))
        table.add_row(_render_layer_label(layer, local_name, is_container), output_shapes, *cost_cells)
    stdout_console.print(table, "", sep="\n")


def _render_layer_label(layer: LayerSummary, local_name: str, is_container: bool) -> Text:
    from rich.text import Text

    from mlcli.cli.ui.formatting import escape_text

    indent = "  " * min(layer.depth, _MAX_INDENT_DEPTH)
    if layer.depth > _MAX_INDENT_DEPTH:
        indent += f"{layer.depth}: "
    label = Text(indent + escape_text(local_name), "bold" if is_container else "")
    name_contains_kind = re.search(rf"(^|\.){re.escape(layer.kind)}_\d", local_name)  # as in conv2d_0
    if not name_contains_kind:
        label.append(f" {escape_text(layer.kind)}", "dim")
    return label


def _format_cost(cost: LayerCost) -> list[str]:
    return [
        f"{cost.parameters:,}" if cost.parameters else "",
        format_quantity(cost.flops) if cost.flops else "",
        format_quantity(cost.activation_bytes, "B") if cost.activation_bytes else "",
    ]


def _print_totals(total_cost: LayerCost, batch_size: int) -> None:
    from mlcli.cli.ui.console import stdout_console
    from mlcli.graph.summary import FLOAT32_BYTES

    parameter_memory = format_quantity(total_cost.parameters * FLOAT32_BYTES, "B")
    flops = format_quantity(total_cost.flops, "FLOPs")
    sample_memory = format_quantity(total_cost.activation_bytes, "B")
    batch_memory = format_quantity(total_cost.activation_bytes * batch_size, "B")
    stdout_console.print(f"{format_count(total_cost.parameters, 'parameter')} ({parameter_memory})", style="bold")
    stdout_console.print(f"Forward pass per sample: {flops} in matmuls, {sample_memory} of activations")
    stdout_console.print(f"Batch of {batch_size}: up to {batch_memory} of activations, before layer fusion")
