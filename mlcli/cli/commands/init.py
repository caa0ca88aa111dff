"""`mlcli init`: create config files."""

import contextlib
import csv
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NotRequired, TypedDict

from typer import Argument, Option, Typer

from mlcli.cli.options import JsonOption, create_choice_option
from mlcli.cli.startup import suspend_garbage_collection
from mlcli.errors import InputError

if TYPE_CHECKING:
    from mlcli.data.description import DescriptionSection

app = Typer()


class InitDocument(TypedDict):
    config: str  # the one to train first
    written: list[str]
    kept: list[str]  # files that already existed
    description: NotRequired[dict[str, list[list[str]]]]  # with --data: the rows of each printed section


@app.command("init", epilog="Example: mlcli init --data houses.csv --label price")
def run_init_command(
    directory: Annotated[Path, Argument(metavar="DIR", description="The output directory.")] = Path(),
    data_path: Annotated[
        Path | None,
        Option("--data", metavar="PATH", description="A table, images, arrays, text, poems, or a named dataset."),
    ] = None,
    label: Annotated[
        list[str] | None, Option(metavar="COLUMN", description="A target column. Repeat it for several.")
    ] = None,
    drop: Annotated[list[str] | None, Option(metavar="A,B", description="Columns to ignore.")] = None,
    keep: Annotated[
        list[str] | None, Option(metavar="A,B", description="Columns to use although they look like identifiers.")
    ] = None,
    categorical: Annotated[
        list[str] | None, Option(metavar="A,B", description="Numeric or date columns to treat as categories.")
    ] = None,
    task: Annotated[
        str | None, create_choice_option("classify", "regress", description="By default the labels decide.")
    ] = None,
    test: Annotated[
        str | None,
        Option(metavar="PATH", description="Labeled test data, or the fraction to hold out. 0 holds out nothing."),
    ] = None,
    validation: Annotated[
        float | None, Option(metavar="FRACTION", description="The fraction held out to choose the best epoch.")
    ] = None,
    encoding: Annotated[str | None, Option(metavar="NAME", description="The text encoding, such as gbk.")] = None,
    decimal: Annotated[
        str | None, create_choice_option(".", ",", description="The decimal mark of a table, if it is ambiguous.")
    ] = None,
    date_order: Annotated[
        str | None, create_choice_option("day", "month", description="What comes first in a date such as 01/02/2024.")
    ] = None,
    sheet: Annotated[str | None, Option(metavar="NAME", description="The sheet of a spreadsheet.")] = None,
    source: Annotated[
        str | None, Option(metavar="NAME", description="The data source, such as text. By default it is detected.")
    ] = None,
    name: Annotated[
        str | None, Option("--name", metavar="NAME", description="The name of the config and of its runs.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Generate a config for your data, or copy the shipped ones."""
    with suspend_garbage_collection():
        from mlcli.cli.ui.console import print_json, reword_log_messages
        from mlcli.cli.ui.progress import show_progress
        from mlcli.workflows.scaffold import copy_shipped_configs, generate_config, replace_fields_with_options

    options: dict[str, Any] = {
        "label": label,
        "drop": _split_column_names(drop),
        "keep": _split_column_names(keep),
        "categorical": _split_column_names(categorical),
        "task": task,
        "test": _parse_path_or_fraction(test),
        "validation": validation,
        "encoding": encoding,
        "decimal": decimal,
        "date_order": date_order,
        "sheet": sheet,
        "source": source,
        "name": name,
    }
    description: list[DescriptionSection] = []
    if data_path is not None:
        with show_progress("Reading the data"), reword_log_messages(replace_fields_with_options):
            generated = generate_config(data_path, directory, **options)
        config_path = generated.path
        description = generated.description
        was_written = {config_path: True}
    elif option := next((option for option, value in options.items() if value is not None), None):
        raise InputError(
            f"--{option.replace('_', '-')} applies to the config for your data. Pass the data's path with --data."
        )
    else:
        config_path = directory / "mnist.yaml"
        was_written = copy_shipped_configs(directory)

    if as_json:
        print_json(_build_document(config_path, was_written, description))
    else:
        _print_configs(config_path, was_written, description)


def _split_column_names(values: Sequence[str] | None) -> list[str] | None:
    """Split each value as a line of CSV, in which a name that has a comma is quoted."""
    if not values:
        return None
    return [name for row in csv.reader(values, skipinitialspace=True) for name in row if name]


def _parse_path_or_fraction(text: str | None) -> str | float | None:
    if text is not None and not Path(text).exists():
        with contextlib.suppress(ValueError):
            return float(text)
    return text


def _build_document(
    config_path: Path, was_written: Mapping[Path, bool], description: Sequence[DescriptionSection]
) -> InitDocument:
    document: InitDocument = {
        "config": str(config_path),
        "written": [str(path) for path, is_new in was_written.items() if is_new],
        "kept": [str(path) for path, is_new in was_written.items() if not is_new],
    }
    if description:
        document["description"] = {section.title: [list(row) for row in section.rows] for section in description}
    return document


def _print_configs(
    config_path: Path, was_written: Mapping[Path, bool], description: Sequence[DescriptionSection]
) -> None:
    import shlex

    from mlcli.cli.ui.console import stderr_console, stdout_console

    if description:
        stdout_console.print(config_path.read_text(encoding="utf-8"))
    for section in description:
        stdout_console.print(section.title, style="bold")
        stdout_console.print(_align_rows(section.rows))
    for path, is_new in was_written.items():
        stdout_console.print(f"Wrote {path}." if is_new else f"Kept the existing {path}.")
    stderr_console.print(f"Next: mlcli train {shlex.quote(str(config_path))}", style="bold")


def _align_rows(rows: Sequence[Sequence[str]]) -> str:
    """Return the indented lines of a left-aligned table. The last cell of a row does not widen its column."""
    from rich.cells import cell_len, set_cell_size

    from mlcli.cli.ui.formatting import escape_text

    rows = [[escape_text(cell) for cell in row] for row in rows]
    leading_columns = itertools.zip_longest(*(row[:-1] for row in rows), fillvalue="")
    widths = [max(map(cell_len, column)) for column in leading_columns]
    lines = []
    for row in rows:
        cells = [*map(set_cell_size, row[:-1], widths, strict=False), *row[-1:]]
        lines.append(f"  {'  '.join(cells)}".rstrip() + "\n")
    return "".join(lines)
