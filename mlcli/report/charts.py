"""Training curves as inline SVG, drawn with matplotlib.

matplotlib receives only numbers. Run names are added to the SVG as text nodes, so they are never parsed as mathtext or
markup, and the browser picks their font. style.css sets all colors, so that they follow the page's color scheme.
"""

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from xml.etree import ElementTree

import matplotlib.style
from markupsafe import Markup
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mlcli.report.curves import downsample_curve, needs_log_scale
from mlcli.runs.metrics_log import CurvePoints
from mlcli.training.metrics import VALIDATION_PREFIX, get_metric

_RUN_COLOR_COUNT = 8  # the classes .color-0 to .color-7 in style.css
_MAX_CURVE_POINTS = 400  # about one per pixel
_MAX_MARKED_POINTS = 40
_MAX_TICK_COUNT = 6
_LEARNING_RATE_NAME = "lr"

_STYLE = {
    "figure.figsize": (5.8, 3.55),
    "figure.subplot.left": 0.14,
    "figure.subplot.right": 0.96,
    "figure.subplot.bottom": 0.1,
    "figure.subplot.top": 0.97,
    "font.size": 13,
    "font.family": "DejaVu Sans",  # shipped with matplotlib, and used only for measuring
    "text.parse_math": False,
    "lines.markersize": 5.5,
    "lines.markeredgewidth": 0,  # the style sheet cannot recolor the outline of a marker, which is a <use> element
    "svg.fonttype": "none",  # text elements instead of glyph outlines
}
_NO_SVG_METADATA = {"Creator": None, "Date": None, "Format": None, "Type": None}


@dataclass(frozen=True)
class Chart:
    title: str
    is_logarithmic: bool
    svg: Markup


@dataclass(frozen=True)
class _Curve:
    run_index: int
    run_name: str
    is_validation: bool
    points: CurvePoints

    @property
    def element_id(self) -> str:
        return f"curve-{self.run_index}-{self.split}"

    @property
    def split(self) -> str:
        return "validation" if self.is_validation else "training"


def get_run_color_class(run_index: int) -> str:
    return f"color-{run_index % _RUN_COLOR_COUNT}"


def draw_charts(run_names: Sequence[str], curves_per_run: Sequence[Mapping[str, CurvePoints]]) -> list[Chart]:
    """Draw one chart per metric, with the training and validation curves of all runs. The learning rate is last."""
    metric_names = dict.fromkeys(name.removeprefix(VALIDATION_PREFIX) for curves in curves_per_run for name in curves)
    return [
        _draw_chart(metric_name, _collect_curves(metric_name, run_names, curves_per_run), chart_index)
        for chart_index, metric_name in enumerate(sorted(metric_names, key=lambda name: name == _LEARNING_RATE_NAME))
    ]


def _collect_curves(
    metric_name: str, run_names: Sequence[str], curves_per_run: Sequence[Mapping[str, CurvePoints]]
) -> list[_Curve]:
    """Return the curves of one metric. Validation curves come last, so that they are drawn on top."""
    curves = []
    for key, is_validation in ((metric_name, False), (VALIDATION_PREFIX + metric_name, True)):
        for run_index, run_curves in enumerate(curves_per_run):
            if key in run_curves:
                points = downsample_curve(run_curves[key], _MAX_CURVE_POINTS)
                curves.append(_Curve(run_index, run_names[run_index], is_validation, points))
    return curves


def _draw_chart(metric_name: str, curves: Sequence[_Curve], chart_index: int) -> Chart:
    values = [value for curve in curves for _, value in curve.points]
    last_step = max(step for curve in curves for step, _ in curve.points)
    is_logarithmic = needs_log_scale(metric_name, values)

    # "default" overrides the user's matplotlibrc. The salt makes element ids reproducible, and unique within the page.
    with matplotlib.style.context(["default", _STYLE, {"svg.hashsalt": f"chart-{chart_index}"}]):
        figure = Figure()
        axes = figure.add_subplot(frameon=False)
        for curve in curves:
            _plot_curve(axes, curve)
        _configure_step_axis(axes, last_step)
        _configure_value_axis(axes, metric_name, is_logarithmic)
        buffer = io.StringIO()
        figure.savefig(buffer, format="svg", transparent=True, metadata=_NO_SVG_METADATA)

    title = "learning rate" if metric_name == _LEARNING_RATE_NAME else metric_name
    return Chart(title, is_logarithmic, _convert_to_inline_svg(buffer.getvalue(), title, curves))


def _plot_curve(axes: Axes, curve: _Curve) -> None:
    point_count = len(curve.points)
    has_markers = point_count == 1 or (curve.is_validation and point_count <= _MAX_MARKED_POINTS)
    axes.plot(
        [float(step) for step, _ in curve.points],
        [float(value) for _, value in curve.points],
        linewidth=2.4 if curve.is_validation else 1.4,
        marker="o" if has_markers else "none",
        clip_on=False,
        gid=curve.element_id,
    )


def _configure_step_axis(axes: Axes, last_step: int) -> None:
    axes.set_xlim(0, float(max(1, last_step)))
    axes.xaxis.set_major_locator(ticker.MaxNLocator(_MAX_TICK_COUNT - 1, steps=[1, 2, 5], integer=True))
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.tick_params(axis="x", bottom=False)


def _configure_value_axis(axes: Axes, metric_name: str, is_logarithmic: bool) -> None:
    if is_logarithmic:
        axes.set_yscale("log")
        low, high = axes.get_ylim()
        multiples = (1, 3) if high / low < 1000 else (1,)
        axes.yaxis.set_major_locator(ticker.LogLocator(subs=multiples, numticks=_MAX_TICK_COUNT))
        axes.minorticks_off()
    else:
        axes.yaxis.set_major_locator(ticker.MaxNLocator(_MAX_TICK_COUNT, steps=[1, 2, 5]))
    axes.yaxis.set_major_formatter(lambda value, _: get_metric(metric_name).format_tick(value))
    axes.tick_params(axis="y", left=False)
    axes.grid(axis="y")


def _convert_to_inline_svg(document: str, title: str, curves: Sequence[_Curve]) -> Markup:
    """Turn a standalone SVG document into a responsive HTML element, with CSS classes and a tooltip for each curve."""
    root = ElementTree.fromstring(document)
    root.attrib = {"viewBox": root.attrib["viewBox"], "role": "img", "aria-label": f"{title} by step"}
    for element in root.iter():  # HTML has no XML namespaces
        element.tag = _strip_namespace(element.tag)
        element.attrib = {_strip_namespace(name): value for name, value in element.items()}
    for definitions in root.findall("defs[style]"):  # matplotlib's style sheet would apply to the whole page
        root.remove(definitions)

    curves_by_id = {curve.element_id: curve for curve in curves}
    for group in root.iter("g"):
        group_id = group.attrib.pop("id", "")  # the same group ids occur in every chart
        if curve := curves_by_id.get(group_id):
            group.set("class", f"curve {curve.split} {get_run_color_class(curve.run_index)}")
            ElementTree.SubElement(group, "title").text = curve.run_name
    return Markup(ElementTree.tostring(root, encoding="unicode"))


def _strip_namespace(qualified_name: str) -> str:
    return qualified_name.rpartition("}")[2]
