"""`mlcli predict`: predictions as a table, CSV or JSON."""

import csv
import io
import itertools
import math
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NotRequired, TypedDict

from typer import Argument, Option, Typer

from mlcli.cli.options import CheckpointOption, DeviceOption, JsonOption, RunArgument, ThreadsOption
from mlcli.cli.startup import suspend_garbage_collection
from mlcli.errors import InputError

if TYPE_CHECKING:
    import numpy as np

    from mlcli.workflows.predict import Predictions

app = Typer()

_MAX_TABLE_ROWS = 200
_MAX_TABLE_COLUMNS = 8
_ALTERNATIVE_CLASS_COUNT = 2
# CSV and JSON are written in chunks, because a million rows as Python objects would take gigabytes.
_VALUES_PER_CHUNK = 20_000
_SPREADSHEET_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")
_PLAIN_NUMBER = re.compile(r"[+-]?[0-9]*[.,]?[0-9]+([eE][+-]?[0-9]+)?")

type Columns = Mapping[str, Sequence[Any]]


class ClassificationEntry(TypedDict):
    input: str
    label: int | str
    probability: float
    probabilities: dict[str, float]
    columns: NotRequired[dict[str, Any]]


class RegressionEntry(TypedDict):
    input: str
    values: dict[str, float]
    columns: NotRequired[dict[str, Any]]


@app.command("predict", epilog="Example: mlcli predict runs/mnist seven.png")
def run_predict_command(
    run: RunArgument,
    input_paths: Annotated[list[Path], Argument(metavar="FILE", description="Images, directories, tables or arrays.")],
    column_list: Annotated[
        str | None,
        Option("--columns", metavar="A,B", description="The columns to print, from the input's and the prediction's."),
    ] = None,
    checkpoint: CheckpointOption = None,
    device: DeviceOption = "cpu",
    threads: ThreadsOption = None,
    as_csv: Annotated[bool, Option("--csv", description="Print every row and probability as CSV.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Predict labels or values for new files."""
    with suspend_garbage_collection():
        from mlcli import predict
        from mlcli.cli.ui.progress import show_progress

    if as_csv and as_json:
        raise InputError("--csv and --json are mutually exclusive. Choose one.")
    with show_progress("Reading and predicting"):
        predictions = predict(run, input_paths, checkpoint=checkpoint, device=device, threads=threads)
        columns = {} if column_list is None else predictions.select_columns(_parse_column_names(column_list))
    if as_json:
        _print_json(predictions, columns)
    elif as_csv:
        _print_csv(predictions, columns)
    elif columns:
        _print_selected_table(predictions, columns)
    elif predictions.labels:
        _print_classification_table(predictions)
    else:
        _print_regression_table(predictions)


def _parse_column_names(column_list: str) -> list[str]:
    """Parse one line of CSV, so that a name in double quotes may contain a comma."""
    names = [name for row in csv.reader(column_list.splitlines(), skipinitialspace=True) for name in row]
    if not names:
        raise InputError("--columns is empty. List column names, as in --columns id,label.")
    return names


def _iterate_table_rows(predictions: Predictions) -> Iterator[tuple[str, np.ndarray]]:
    rows = (row for _, values in predictions.iterate_values() for row in values)
    return zip(predictions.inputs[:_MAX_TABLE_ROWS], rows, strict=False)


def _print_selected_table(predictions: Predictions, columns: Columns) -> None:
    from mlcli.cli.ui.tables import print_long_table

    rows = itertools.islice(zip(*columns.values(), strict=True), _MAX_TABLE_ROWS)
    cells = [[f"{value:.7g}" if isinstance(value, float) else str(value) for value in row] for row in rows]
    print_long_table(list(columns), cells, text_column_count=len(columns))
    if len(predictions.inputs) > _MAX_TABLE_ROWS:
        _print_truncation_notice(predictions)


def _print_classification_table(predictions: Predictions) -> None:
    from mlcli.cli.ui.tables import print_long_table

    class_names = predictions.columns
    rows = []
    for input_name, probabilities in _iterate_table_rows(predictions):
        top_index, *alternative_indices = (-probabilities).argsort(kind="stable")[: 1 + _ALTERNATIVE_CLASS_COUNT]
        alternatives = ", ".join(f"{class_names[index]} {probabilities[index]:.1%}" for index in alternative_indices)
        rows.append([input_name, class_names[top_index], f"{probabilities[top_index]:.1%}", alternatives])
    print_long_table(["input", "label", "probability", "alternatives"], rows, text_column_count=4)
    if len(predictions.inputs) > _MAX_TABLE_ROWS:
        _print_truncation_notice(predictions)


def _print_regression_table(predictions: Predictions) -> None:
    from mlcli.cli.ui.tables import print_long_table

    rows = []
    for input_name, values in _iterate_table_rows(predictions):
        rows.append([input_name, *(f"{value:.7g}" for value in values[:_MAX_TABLE_COLUMNS])])
    print_long_table(["input", *predictions.columns[:_MAX_TABLE_COLUMNS]], rows, text_column_count=1)
    if len(predictions.inputs) > _MAX_TABLE_ROWS or len(predictions.columns) > _MAX_TABLE_COLUMNS:
        _print_truncation_notice(predictions)


def _print_truncation_notice(predictions: Predictions) -> None:
    from mlcli.cli.ui.console import stderr_console

    row_count = len(predictions.inputs)
    stderr_console.print(f"The table is truncated. --csv and --json print all {row_count:,} rows in full.", style="dim")


def _print_csv(predictions: Predictions, selected_columns: Columns) -> None:
    from mlcli.cli.ui.progress import show_progress

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # with "?", different labels would look the same
    headers = ["input", *predictions.columns]
    chunks = (_get_default_columns(predictions, rows, values) for rows, values in _iterate_chunks(predictions))
    if selected_columns:
        headers = list(selected_columns)
        row_slices = _iterate_slices(len(predictions.inputs), len(headers))
        chunks = ([cells[rows] for cells in selected_columns.values()] for rows in row_slices)
    elif predictions.labels:
        headers = ["input", "label", "probability", *(f"p({name})" for name in predictions.columns)]

    number_format = ".7g" if predictions.labels else ".12g"  # a target may be a large number that varies little
    _write_csv_rows([map(_escape_formula, headers)])
    with show_progress():
        for columns in chunks:
            _write_csv_rows(zip(*(_format_csv_cells(cells, number_format) for cells in columns), strict=True))


def _get_default_columns(predictions: Predictions, rows: slice, values: np.ndarray) -> list[Sequence[Any]]:
    columns: list[Sequence[Any]] = [predictions.inputs[rows]]
    if predictions.labels:
        columns += [predictions.labels[rows], values.max(axis=1).tolist()]
    return columns + values.T.tolist()


def _format_csv_cells(cells: Sequence[Any], number_format: str) -> Sequence[int | str]:
    if isinstance(cells[0], float):
        return (f"%{number_format}\n" * len(cells) % tuple(cells)).split()  # one call is faster than one per cell
    lines = "\n" + "\n".join(map(str, cells))
    if not any(f"\n{prefix}" in lines for prefix in _SPREADSHEET_FORMULA_PREFIXES):
        return cells
    return [_escape_formula(cell) for cell in cells]


def _escape_formula(cell: int | str) -> int | str:
    """Prefix an apostrophe to text that a spreadsheet would execute as a formula."""
    if isinstance(cell, str) and cell.startswith(_SPREADSHEET_FORMULA_PREFIXES) and not _PLAIN_NUMBER.fullmatch(cell):
        return f"'{cell}"
    return cell


def _write_csv_rows(rows: Iterable[Iterable[object]]) -> None:
    from mlcli.cli.ui.progress import suspend_progress

    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n").writerows(rows)
    with suspend_progress():
        sys.stdout.write(buffer.getvalue())


def _print_json(predictions: Predictions, selected_columns: Columns) -> None:
    """Stream `{"predictions": [entry, …]}`, one line per chunk."""
    from mlcli.cli.ui.console import encode_json
    from mlcli.cli.ui.progress import show_progress, suspend_progress

    with show_progress():
        for rows, values in _iterate_chunks(predictions):
            entries = _build_entries(predictions, rows, values)
            if selected_columns:
                for row, entry in enumerate(entries, rows.start):
                    entry["columns"] = {name: cells[row] for name, cells in selected_columns.items()}
            prefix = '{"predictions": [' if rows.start == 0 else ""
            suffix = "]}" if rows.stop == len(predictions.inputs) else ","
            text = encode_json(entries)[1:-1]  # without the list's brackets
            with suspend_progress():
                print(prefix + text + suffix)


def _build_entries(
    predictions: Predictions, rows: slice, values: np.ndarray
) -> list[ClassificationEntry | RegressionEntry]:
    input_names = predictions.inputs[rows]
    mappings = [dict(zip(predictions.columns, row, strict=True)) for row in values.tolist()]
    if not predictions.labels:
        return [RegressionEntry(input=name, values=row) for name, row in zip(input_names, mappings, strict=True)]
    fields = zip(input_names, predictions.labels[rows], values.max(axis=1).tolist(), mappings, strict=True)
    return [
        ClassificationEntry(input=name, label=label, probability=probability, probabilities=row)
        for name, label, probability, row in fields
    ]


def _iterate_chunks(predictions: Predictions) -> Iterator[tuple[slice, np.ndarray]]:
    """Like `Predictions.iterate_values`, with at most about `_VALUES_PER_CHUNK` values at a time."""
    from mlcli.utils import progress

    with progress.track_task("Writing predictions", len(predictions.inputs)) as task:
        for batch_rows, values in predictions.iterate_values():
            for rows in _iterate_slices(*values.shape):
                yield slice(batch_rows.start + rows.start, batch_rows.start + rows.stop), values[rows]
            task.completed = batch_rows.stop


def _iterate_slices(row_count: int, column_count: int) -> Iterator[slice]:
    rows_per_chunk = math.ceil(_VALUES_PER_CHUNK / column_count)
    for start in range(0, row_count, rows_per_chunk):
        yield slice(start, min(start + rows_per_chunk, row_count))
