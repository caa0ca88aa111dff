"""Terminal charts: line charts in Braille characters, and one-line sparklines."""

import collections
import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from rich.text import Text

from mlcli.cli.ui.console import stdout_console
from mlcli.report.curves import downsample_curve, needs_log_scale
from mlcli.runs.metrics_log import CurvePoints
from mlcli.training.metrics import VALIDATION_PREFIX, get_metric

_CURVE_COLORS = ("cyan", "magenta", "yellow", "green", "blue", "red")
_MAX_CURVE_POINTS = 25  # with more, the noise of single batches hides the trend

# In characters.
_CANVAS_HEIGHT = 11
_MIN_CANVAS_WIDTH = 20
_MAX_CHART_WIDTH = 100
_LEFT_MARGIN = 10
_RIGHT_MARGIN = 6

# A Braille character is a grid of 2 × 4 dots.
_DOTS_PER_COLUMN = 2
_DOTS_PER_ROW = 4
_BLANK_BRAILLE = "\u2800"
_NON_BLANK_BRAILLE = re.compile("[\u2801-\u28ff]")

_SPARKLINE_GLYPHS = "▁▂▃▄▅▆▇█"
_ASCII_SPARKLINE_GLYPHS = "_.-=*#"


@dataclass(frozen=True)
class _Axis:
    low: float
    high: float
    is_logarithmic: bool = False

    @classmethod
    def from_values(cls, metric_name: str, values: Sequence[float]) -> Self:
        low = min(values)
        high = max(values)
        if math.isclose(low, high):
            margin = abs(low) / 100 or 1
            return cls(low - margin, high + margin)
        return cls(low, high, needs_log_scale(metric_name, values))

    def normalize(self, value: float) -> float:
        """Map [low, high] to [0, 1]."""
        if self.is_logarithmic:
            return math.log(value / self.low) / math.log(self.high / self.low)
        return (value - self.low) / (self.high - self.low)

    def denormalize(self, fraction: float) -> float:
        if self.is_logarithmic:
            return self.low * (self.high / self.low) ** fraction
        return self.low + (self.high - self.low) * fraction


def get_curve_color(curve_index: int) -> str:
    return _CURVE_COLORS[curve_index % len(_CURVE_COLORS)]


def render_line_chart(metric_name: str, curves: Sequence[CurvePoints]) -> Text:
    """Plot a metric against the step. Each curve ends in its 1-based number, which identifies it without color."""
    curves = [downsample_curve(curve, _MAX_CURVE_POINTS) for curve in curves]
    points = list(itertools.chain.from_iterable(curves))
    x_axis = _Axis(0, max(1, *(step for step, _ in points)))
    y_axis = _Axis.from_values(metric_name, [value for _, value in points])
    chart_width = min(stdout_console.width, _MAX_CHART_WIDTH)
    canvas_width = max(_MIN_CANVAS_WIDTH, chart_width - _LEFT_MARGIN - _RIGHT_MARGIN)

    title = Text.assemble((_format_chart_title(metric_name), "bold"))
    if y_axis.is_logarithmic:
        title.append("  log scale", "dim")
    lines = [title]
    for row_index, row in enumerate(_draw_curves(curves, x_axis, y_axis, canvas_width)):
        tick_label = ""
        if row_index in (0, _CANVAS_HEIGHT // 2, _CANVAS_HEIGHT - 1):
            tick_label = get_metric(metric_name).format_tick(y_axis.denormalize(1 - row_index / (_CANVAS_HEIGHT - 1)))
        lines.append(Text.assemble((f"{tick_label:>{_LEFT_MARGIN - 1}} |", "dim"), row))
    lines.append(Text("0".rjust(_LEFT_MARGIN + 1) + f"step {x_axis.high:,}".rjust(canvas_width), "dim"))
    return Text("\n").join(lines)


def _format_chart_title(metric_name: str) -> str:
    if metric_name.startswith(VALIDATION_PREFIX):
        return f"validation {metric_name.removeprefix(VALIDATION_PREFIX)}"
    return f"training {metric_name}"


def _draw_curves(curves: Sequence[CurvePoints], x_axis: _Axis, y_axis: _Axis, canvas_width: int) -> list[Text]:
    """Return the rows of the plot area, from top to bottom."""
    import plotille  # type: ignore[import-untyped]

    max_dot_x = canvas_width * _DOTS_PER_COLUMN - 1
    max_dot_y = _CANVAS_HEIGHT * _DOTS_PER_ROW - 1
    canvas = plotille.Canvas(canvas_width, _CANVAS_HEIGHT, xmax=max_dot_x + 1, ymax=max_dot_y + 1)
    endpoints_by_row: dict[int, list[tuple[int, int]]] = collections.defaultdict(list)  # (column, curve index)
    for curve_index, curve in enumerate(curves):
        if not curve:
            continue
        dots = [
            (round(x_axis.normalize(step) * max_dot_x), round(y_axis.normalize(value) * max_dot_y))
            for step, value in curve
        ]
        for start, end in itertools.pairwise([dots[0], *dots]):  # the repeated dot draws a curve of one point
            canvas.line(*start, *end, color=get_curve_color(curve_index))
        last_x, last_y = dots[-1]
        last_row_index = _CANVAS_HEIGHT - 1 - last_y // _DOTS_PER_ROW
        endpoints_by_row[last_row_index].append((last_x // _DOTS_PER_COLUMN, curve_index))

    drawing = canvas.plot(linesep="\n").replace(_BLANK_BRAILLE, " ")
    if stdout_console.options.ascii_only:
        drawing = _NON_BLANK_BRAILLE.sub("*", drawing)
    return [
        _label_endpoints(Text.from_ansi(row), endpoints_by_row[row_index])
        for row_index, row in enumerate(drawing.split("\n"))
    ]


def _label_endpoints(row: Text, endpoints: list[tuple[int, int]]) -> Text:
    """Write each curve's number after its endpoint, shifted right where labels would overlap."""
    label_end = 0
    for column, curve_index in sorted(endpoints):
        label = Text(f"{curve_index + 1} ", f"bold {get_curve_color(curve_index)}")
        label_start = max(column + 1, label_end)
        label_end = label_start + len(label)
        remainder = row[label_end:] if label_end < len(row) else ""
        row = Text.assemble(row[:label_start], label, remainder)
    row.rstrip()
    return row


def render_sparkline(curve: CurvePoints, width: int, ascii_only: bool = False) -> str:
    """Draw a non-empty loss curve in at most `width` characters, on a log scale if all values are positive."""
    glyphs = _ASCII_SPARKLINE_GLYPHS if ascii_only else _SPARKLINE_GLYPHS
    heights = [value for _, value in downsample_curve(curve, width)]
    if min(heights) > 0:
        heights = [math.log(height) for height in heights]
    min_height = min(heights)
    height_range = (max(heights) - min_height) or 1
    return "".join(glyphs[round((height - min_height) / height_range * (len(glyphs) - 1))] for height in heights)
