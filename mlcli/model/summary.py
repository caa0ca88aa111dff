"""A model's layers as a plain text table."""

import html

from mlcli.graph.ir import Graph
from mlcli.graph.summary import LayerCost, LayerSummary, summarize_graph
from mlcli.utils.formatting import format_count, format_quantity

_HEADERS = ("layer", "kind", "output", "parameters", "FLOPs")
_ALIGNMENTS = "<<<>>"


class ModelSummary(str):
    """A table of a model's layers. It is a string that a console or a notebook displays without quotes.

    Attributes:
        layers: Each layer and container in config order, with its `path`, `kind`, `depth`, output `shapes` and `cost`.
        total: The model's `parameters`, and the `flops` and `activation_bytes` of one sample's forward pass.
    """

    layers: list[LayerSummary]
    total: LayerCost

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return format_html(self)


def create_summary(graph: Graph) -> ModelSummary:
    layers, total = summarize_graph(graph)
    rows = [_HEADERS, *map(_format_cells, layers)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    row_format = "  ".join(f"{{:{alignment}{width}}}" for alignment, width in zip(_ALIGNMENTS, widths, strict=True))
    header, *lines = [row_format.format(*row).rstrip() for row in rows]
    rule = "-" * len(header)
    footer = f"{format_count(total.parameters, 'parameter')}, {format_quantity(total.flops, 'FLOPs')} per sample"

    summary = ModelSummary("\n".join([header, rule, *lines, rule, footer]))
    summary.layers = layers
    summary.total = total
    return summary


def format_html(text: str) -> str:
    return f"<pre>{html.escape(text)}</pre>"


def _format_cells(layer: LayerSummary) -> tuple[str, ...]:
    return (
        layer.path,
        layer.kind,
        " ".join(map(str, layer.shapes)),
        f"{layer.cost.parameters:,}" if layer.cost.parameters else "",
        format_quantity(layer.cost.flops) if layer.cost.flops else "",
    )
