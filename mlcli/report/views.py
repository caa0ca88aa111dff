"""The data that the templates read, already formatted.

Templates access attributes by name, which no type checker verifies. They therefore read only the classes of this module
and `Chart`, never those of another package.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mlcli import __version__
from mlcli.graph.summary import LayerCost, LayerSummary
from mlcli.report.analysis import Misclassification, RunAnalysis
from mlcli.report.charts import Chart, draw_charts, get_run_color_class
from mlcli.report.images import encode_filter_image, encode_sample_image
from mlcli.report.poems import format_poem_title, punctuate_lines
from mlcli.report.scores import NO_CLASS_NAME, format_label_cells, format_score_columns, get_confusion_column_names
from mlcli.runs.comparison import Comparison
from mlcli.runs.directory import RunDirectory
from mlcli.runs.summary import RunSummary
from mlcli.training.class_scores import ClassScores
from mlcli.training.metrics import format_score
from mlcli.utils.formatting import (
    format_config_value,
    format_count,
    format_duration,
    format_percentage,
    format_quantity,
    format_step_and_time_cells,
)
from mlcli.workflows.evaluate import Evaluation

_MAX_DISPLAYED_CLASSES = 40
_MAX_INDENT_DEPTH = 12
_CELL_INTENSITY_GAMMA = 0.4  # below 1, so that rare errors in the confusion matrix stay visible


@dataclass(frozen=True)
class StatisticView:
    label: str
    value: str
    baseline: str = ""


@dataclass(frozen=True)
class ConfusionCellView:
    count: int
    is_diagonal: bool
    intensity: float  # in [0, 1]


@dataclass(frozen=True)
class ConfusionMatrixView:
    column_names: list[str]  # the row names are a prefix of these
    rows: list[list[ConfusionCellView]]


@dataclass(frozen=True)
class ClassScoresView:
    name: str
    sample_count: str
    precision: str
    recall: str
    f1: str


@dataclass(frozen=True)
class ClassificationView:
    sample_count: str
    confusion_matrix: ConfusionMatrixView | None  # None if there are too many classes
    scores_caption: str
    class_scores: list[ClassScoresView]


@dataclass(frozen=True)
class LabelScoresView:
    score_names: list[str]
    cells_by_label: dict[str, list[str]]


@dataclass(frozen=True)
class MisclassificationView:
    image_uri: str
    true_name: str
    predicted_name: str
    probability: str


@dataclass(frozen=True)
class FiltersView:
    image_uris: list[str]
    is_single_channel: bool


@dataclass(frozen=True)
class PoemView:
    title: str
    lines: list[str]


@dataclass(frozen=True)
class LayerView:
    name: str
    kind: str
    indent_depth: int
    output_shapes: str
    parameter_count: str
    flops: str
    flops_percentage: float


@dataclass(frozen=True)
class ModelView:
    parameter_count: str
    flops: str
    layers: list[LayerView]


@dataclass(frozen=True)
class RunView:
    name: str
    anchor: str
    color_class: str
    status: str
    is_best: bool
    steps: str
    time: str
    statistics: list[StatisticView]
    warnings: list[str]
    generated_text: str
    poems: list[PoemView]
    classification: ClassificationView | None
    label_scores: LabelScoresView | None
    misclassifications: list[MisclassificationView]
    filters: FiltersView | None
    model: ModelView | None
    config_text: str


@dataclass(frozen=True)
class ReportView:
    title: str
    runs: list[RunView]
    score_columns: dict[str, list[str]]  # one cell per run
    differing_settings: dict[str, list[str]]  # one cell per run
    charts: list[Chart]
    version: str


def build_report_view(comparison: Comparison, analyses: Sequence[RunAnalysis]) -> ReportView:
    """`analyses` has one entry per run of `comparison`."""
    summaries = comparison.runs
    best_run = comparison.best
    runs = [
        _build_run_view(run_index, summary, analysis, is_best=summary is best_run)
        for run_index, (summary, analysis) in enumerate(zip(summaries, analyses, strict=True))
    ]
    return ReportView(
        title=format_count(len(runs), "run") if len(runs) > 1 else runs[0].name,
        runs=runs,
        score_columns=format_score_columns(summaries),
        differing_settings={key: list(map(format_config_value, values)) for key, values in comparison.settings.items()},
        charts=draw_charts([run.name for run in runs], comparison.curves),
        version=__version__,
    )


def _build_run_view(run_index: int, summary: RunSummary, analysis: RunAnalysis, is_best: bool) -> RunView:
    run_path = Path(summary.run)
    steps, time = format_step_and_time_cells(summary.steps, summary.seconds)
    warnings = list(analysis.warnings)
    if summary.status != "finished":
        warnings.insert(0, f"Status: {summary.status}. {summary.error or ''}")
    classes = analysis.evaluation.classes if analysis.evaluation else None
    return RunView(
        name=run_path.resolve().name,
        anchor=f"run-{run_index}",
        color_class=get_run_color_class(run_index),
        status=summary.status,
        is_best=is_best,
        steps=steps,
        time=time,
        statistics=_build_statistics(summary, analysis),
        warnings=warnings,
        generated_text=analysis.generated_text,
        poems=[PoemView(format_poem_title(poem), punctuate_lines(poem)) for poem in analysis.poems],
        classification=_build_classification_view(analysis.evaluation),
        label_scores=_build_label_scores_view(analysis.evaluation),
        misclassifications=[_build_misclassification_view(item, classes or ()) for item in analysis.misclassifications],
        filters=_build_filters_view(analysis.filters),
        model=_build_model_view(analysis.layers, analysis.total_cost),
        config_text=_read_config_text(run_path),
    )


def _read_config_text(run_path: Path) -> str:
    config_path = RunDirectory(run_path).config_path
    return config_path.read_text(encoding="utf-8", errors="replace") if config_path.is_file() else ""


def _build_statistics(summary: RunSummary, analysis: RunAnalysis) -> list[StatisticView]:
    split = "test" if summary.test else "validation"
    scores = dict(sorted((summary.test or summary.validation).items()))
    baseline = {}
    if split == analysis.held_out_split:
        baseline = {name: format_score(name, value) for name, value in analysis.baseline.items()}
        scores |= analysis.evaluation.additional_scores if analysis.evaluation else {}
    statistics = [
        StatisticView(f"{split} {name}", format_score(name, value), baseline.get(name, ""))
        for name, value in scores.items()
    ]
    if analysis.total_cost is not None:
        statistics.append(StatisticView("parameters", format_quantity(analysis.total_cost.parameters)))
    if summary.steps:
        statistics.append(StatisticView(format_count(summary.steps, "step"), format_duration(summary.seconds)))
    return statistics


def _build_classification_view(evaluation: Evaluation | None) -> ClassificationView | None:
    if evaluation is None or evaluation.classes is None or evaluation.samples is None:
        return None
    class_scores = evaluation.class_scores
    if len(class_scores) <= _MAX_DISPLAYED_CLASSES and evaluation.confusion is not None:
        column_names = get_confusion_column_names(evaluation.classes, evaluation.samples.predicted_classes)
        confusion_matrix = _build_confusion_matrix_view(column_names, evaluation.confusion)
        scores_caption = "Per-class scores"
    else:
        confusion_matrix = None
        scores_caption = f"The {_MAX_DISPLAYED_CLASSES} classes with the lowest recall"
        present_classes = [scores for scores in class_scores if scores.sample_count]
        class_scores = sorted(present_classes, key=lambda scores: scores.recall or 0)[:_MAX_DISPLAYED_CLASSES]
    return ClassificationView(
        sample_count=format_count(evaluation.sample_count, f"{evaluation.split} sample"),
        confusion_matrix=confusion_matrix,
        scores_caption=scores_caption,
        class_scores=[_build_class_scores_view(scores) for scores in class_scores],
    )


def _build_confusion_matrix_view(column_names: list[str], confusion: np.ndarray) -> ConfusionMatrixView:
    rows = []
    for true_index, counts in enumerate(confusion.tolist()):
        row_total = sum(counts) or 1
        rows.append(
            [
                ConfusionCellView(count, predicted_index == true_index, (count / row_total) ** _CELL_INTENSITY_GAMMA)
                for predicted_index, count in enumerate(counts[: len(column_names)])
            ]
        )
    return ConfusionMatrixView(column_names, rows)


def _build_class_scores_view(scores: ClassScores) -> ClassScoresView:
    return ClassScoresView(
        name=str(scores.label),
        sample_count=f"{scores.sample_count:,}",
        precision=format_percentage(scores.precision),
        recall=format_percentage(scores.recall),
        f1=format_percentage(scores.f1),
    )


def _build_label_scores_view(evaluation: Evaluation | None) -> LabelScoresView | None:
    if evaluation is None or len(evaluation.label_scores) < 2:
        return None
    cells_by_label = {label.name: format_label_cells(label) for label in evaluation.label_scores}
    return LabelScoresView(list(evaluation.label_scores[0].scores), cells_by_label)


def _build_misclassification_view(item: Misclassification, classes: Sequence[int | str]) -> MisclassificationView:
    has_class = item.predicted_index < len(classes)
    return MisclassificationView(
        image_uri=encode_sample_image(item.image),
        true_name=str(classes[item.true_index]),
        predicted_name=str(classes[item.predicted_index]) if has_class else NO_CLASS_NAME,
        probability=f"{item.predicted_probability:.1%}",
    )


def _build_filters_view(filters: Sequence[np.ndarray]) -> FiltersView | None:
    if not filters:
        return None
    return FiltersView([encode_filter_image(weights) for weights in filters], is_single_channel=len(filters[0]) == 1)


def _build_model_view(layers: Sequence[LayerSummary], total_cost: LayerCost | None) -> ModelView | None:
    if not layers or total_cost is None:
        return None
    return ModelView(
        parameter_count=format_count(total_cost.parameters, "parameter"),
        flops=format_quantity(total_cost.flops, "FLOPs"),
        layers=[_build_layer_view(layer, total_cost.flops) for layer in layers],
    )


def _build_layer_view(layer: LayerSummary, total_flops: int) -> LayerView:
    return LayerView(
        name=layer.path,
        kind=layer.kind,
        indent_depth=min(layer.depth, _MAX_INDENT_DEPTH),
        output_shapes=" ".join(map(str, layer.shapes)),
        parameter_count=f"{layer.cost.parameters:,}" if layer.cost.parameters else "",
        flops=format_quantity(layer.cost.flops) if layer.cost.flops else "",
        flops_percentage=100 * layer.cost.flops / (total_flops or 1),
    )
