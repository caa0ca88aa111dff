"""`mlcli eval`: scores beside their baseline, scores per class or label, and the confusion matrix."""

import collections
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypedDict

from typer import Option, Typer

from mlcli.cli.options import (
    CheckpointOption,
    DeviceOption,
    JsonOption,
    RunArgument,
    ThreadsOption,
    create_choice_option,
)
from mlcli.cli.startup import suspend_garbage_collection
from mlcli.utils.formatting import format_count, format_percentage

if TYPE_CHECKING:
    import numpy as np
    from rich.table import Table

    from mlcli.training.class_scores import ClassScores, LabelScores
    from mlcli.workflows.evaluate import ClassifiedSamples, Evaluation

app = Typer()

_MAX_CONFUSED_PAIRS = 10
_MIN_HIGHLIGHTED_ERROR_RATE = 0.01  # of the samples of the true class

ClassEntry = TypedDict(
    "ClassEntry",
    {"class": int | str, "count": int, "precision": float | None, "recall": float | None, "f1": float | None},
)


class LabelEntry(TypedDict):
    label: str
    scores: dict[str, float]
    baseline: dict[str, float]


@app.command("eval", epilog="Example: mlcli eval runs/mnist --split validation")
def run_eval_command(
    run: RunArgument,
    split: Annotated[
        str, create_choice_option("train", "validation", "test", description="The split to evaluate on.")
    ] = "test",
    data_path: Annotated[
        Path | None, Option("--data", metavar="PATH", description="Evaluate on the data at this path instead.")
    ] = None,
    checkpoint: CheckpointOption = None,
    device: DeviceOption = "cpu",
    threads: ThreadsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Evaluate a run: scores, baseline, confusion matrix."""
    with suspend_garbage_collection():
        from mlcli import evaluate
        from mlcli.cli.ui.progress import show_progress

    with show_progress("Evaluating"):
        evaluation = evaluate(run, split, data=data_path, checkpoint=checkpoint, device=device, threads=threads)
    if as_json:
        _print_document(evaluation)
    else:
        _print_evaluation(evaluation)


def _print_document(evaluation: Evaluation) -> None:
    """Print the JSON document. The confusion matrix is written row by row, because it grows as classes²."""
    from mlcli.cli.ui.console import encode_json, print_json

    document: dict[str, object] = {"split": evaluation.split, "count": evaluation.sample_count}
    document |= evaluation.scores | evaluation.additional_scores
    document["baseline"] = evaluation.baseline
    if evaluation.label_scores:
        document["labels"] = [
            LabelEntry(label=name, scores=scores, baseline=baseline)
            for name, scores, baseline in evaluation.label_scores
        ]
    if evaluation.classes is None or evaluation.samples is None:
        print_json(document)
        return
    document["classes"] = [_build_class_entry(scores) for scores in evaluation.class_scores]
    print(encode_json(document).removesuffix("}"), end=', "confusion": [')
    for true_class, counts in enumerate(_iterate_confusion_rows(evaluation.samples, len(evaluation.classes))):
        print(", " if true_class else "", encode_json(counts), sep="", end="")
    print("]}")


def _iterate_confusion_rows(samples: ClassifiedSamples, class_count: int) -> Iterator[list[int]]:
    """Yield the counts of each true class, without the column of outputs that have no class."""
    import numpy as np

    for true_class in range(class_count):
        predicted_classes = samples.predicted_classes[samples.true_classes == true_class]
        yield np.bincount(predicted_classes, minlength=class_count)[:class_count].tolist()


def _build_class_entry(scores: ClassScores) -> ClassEntry:
    return {
        "class": scores.label,
        "count": scores.sample_count,
        "precision": scores.precision,
        "recall": scores.recall,
        "f1": scores.f1,
    }


def _print_evaluation(evaluation: Evaluation) -> None:
    from mlcli.cli.ui.console import print_scores

    title = f"{evaluation.split}  {format_count(evaluation.sample_count, 'sample')}"
    print_scores(title, evaluation.scores | evaluation.additional_scores, evaluation.baseline, style="bold")
    if len(evaluation.label_scores) > 1:
        _print_label_scores(evaluation.label_scores)
    if evaluation.classes is not None and evaluation.samples is not None:
        _print_class_scores(evaluation.class_scores)
        _print_confusion(evaluation, evaluation.classes, evaluation.samples)


def _print_label_scores(label_scores: Sequence[LabelScores]) -> None:
    from mlcli.cli.ui.console import stdout_console
    from mlcli.cli.ui.tables import print_long_table
    from mlcli.report.scores import format_label_cells

    stdout_console.print("", "Scores of each label, with the baseline in parentheses", sep="\n", style="dim")
    rows = [[label.name, *format_label_cells(label)] for label in label_scores]
    print_long_table(["label", *label_scores[0].scores], rows, text_column_count=1)


def _print_class_scores(class_scores: Sequence[ClassScores]) -> None:
    from mlcli.cli.ui.console import stdout_console
    from mlcli.cli.ui.tables import print_long_table

    rows = []
    for scores in class_scores:
        percentages = map(format_percentage, (scores.precision, scores.recall, scores.f1))
        rows.append([str(scores.label), f"{scores.sample_count:,}", *percentages])
    stdout_console.print()
    print_long_table(["class", "samples", "precision", "recall", "F1"], rows, text_column_count=1)
    stdout_console.print()


def _print_confusion(evaluation: Evaluation, classes: Sequence[int | str], samples: ClassifiedSamples) -> None:
    """Print the confusion matrix if it fits the console, otherwise its largest off-diagonal entries."""
    from mlcli.cli.ui.console import stdout_console
    from mlcli.cli.ui.formatting import escape_text
    from mlcli.report.scores import get_confusion_column_names

    column_names = [escape_text(name) for name in get_confusion_column_names(classes, samples.predicted_classes)]
    confusion = evaluation.confusion if len(classes) < stdout_console.width else None
    if confusion is not None:
        cell_width = max(len(str(confusion.max())), *map(len, column_names)) + 2
        if cell_width * (len(column_names) + 1) <= stdout_console.width:
            stdout_console.print("Confusion matrix: rows are true classes, columns are predicted classes", style="dim")
            stdout_console.print(_create_confusion_table(column_names, confusion))
            return
    stdout_console.print("Most frequent misclassifications (--json has the full confusion matrix)", style="dim")
    stdout_console.print(_create_confused_pairs_table(column_names, samples))


def _create_confusion_table(column_names: list[str], confusion: np.ndarray) -> Table:
    from rich.text import Text

    from mlcli.cli.ui.tables import create_table

    table = create_table("", *column_names)
    for true_index, counts in enumerate(confusion.tolist()):
        cells = [
            Text(str(count), _get_cell_style(count, sum(counts), is_diagonal=predicted_index == true_index))
            for predicted_index, count in enumerate(counts[: len(column_names)])
        ]
        table.add_row(Text(column_names[true_index], "bold"), *cells)
    return table


def _get_cell_style(count: int, row_total: int, is_diagonal: bool) -> str:
    if is_diagonal:
        return "green"
    if count > _MIN_HIGHLIGHTED_ERROR_RATE * row_total:
        return "red"
    return "" if count else "dim"


def _create_confused_pairs_table(column_names: list[str], samples: ClassifiedSamples) -> Table:
    from mlcli.cli.ui.tables import create_table

    is_error = samples.true_classes != samples.predicted_classes
    pairs = zip(samples.true_classes[is_error].tolist(), samples.predicted_classes[is_error].tolist(), strict=True)
    table = create_table("true", "predicted", "samples", text_column_count=2)
    for (true_class, predicted_class), count in collections.Counter(pairs).most_common(_MAX_CONFUSED_PAIRS):
        table.add_row(column_names[true_class], column_names[predicted_class], f"{count:,}")
    return table
