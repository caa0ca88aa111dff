"""`mlcli compare`: the settings, scores and curves of several runs."""

from typing import TYPE_CHECKING, TypedDict

from typer import Typer

from mlcli.cli.commands.runs import RunEntry, build_run_entry
from mlcli.cli.options import JsonOption, RunsArgument
from mlcli.utils.formatting import format_config_value, format_step_and_time_cells

if TYPE_CHECKING:
    from rich.text import Text

    from mlcli.runs.comparison import Comparison

app = Typer()

# The smallest widths that stay readable, in characters.
_KEY_COLUMN_WIDTH = 30
_RUN_COLUMN_WIDTH = 10


class ComparedRunEntry(RunEntry):
    curves: dict[str, list[tuple[int, float]]]  # (step, value) pairs by metric name


class CompareDocument(TypedDict):
    runs: list[ComparedRunEntry]
    settings: dict[str, list[object]]  # the config keys that differ, with one value per run
    best: str | None


@app.command("compare", epilog="Example: mlcli compare runs/mnist runs/mnist-2")
def run_compare_command(runs: RunsArgument, as_json: JsonOption = False) -> None:
    """Compare the settings, scores and curves of runs."""
    from mlcli.cli.ui.console import print_json
    from mlcli.cli.ui.progress import show_progress
    from mlcli.runs.comparison import compare_runs

    with show_progress("Reading the runs"):
        comparison = compare_runs(runs)
    if as_json:
        print_json(_build_document(comparison))
    else:
        _print_legend(comparison)
        _print_tables(comparison)
        _print_charts(comparison)


def _build_document(comparison: Comparison) -> CompareDocument:
    best_run = comparison.best
    return {
        "runs": [
            {**build_run_entry(summary), "curves": curves}
            for summary, curves in zip(comparison.runs, comparison.curves, strict=True)
        ],
        "settings": comparison.settings,
        "best": best_run.run if best_run else None,
    }


def _render_run_number(run_index: int) -> Text:
    from rich.text import Text

    from mlcli.cli.ui.charts import get_curve_color

    return Text(str(run_index + 1), f"bold {get_curve_color(run_index)}")


def _print_legend(comparison: Comparison) -> None:
    from rich.text import Text

    from mlcli.cli.ui.console import stdout_console
    from mlcli.cli.ui.formatting import escape_text

    best_run = comparison.best
    for run_index, summary in enumerate(comparison.runs):
        line = Text.assemble(_render_run_number(run_index), f"  {escape_text(summary.run)}")
        if summary is best_run:
            line.append("  best on validation data", "green")
        if summary.error:
            line.append(f"  {escape_text(summary.error.rstrip())}", "dim")
        stdout_console.print(line)


def _print_tables(comparison: Comparison) -> None:
    """Print one column per run, in as many tables as the console's width requires."""
    from mlcli.cli.ui.console import stdout_console
    from mlcli.cli.ui.tables import create_table
    from mlcli.report.scores import format_score_columns

    summaries = comparison.runs
    setting_rows = {key: list(map(format_config_value, values)) for key, values in comparison.settings.items()}
    steps_and_times = [format_step_and_time_cells(summary.steps, summary.seconds) for summary in summaries]
    result_rows = {
        "status": [summary.status for summary in summaries],
        "steps": [steps for steps, _ in steps_and_times],
        "time": [time for _, time in steps_and_times],
        **format_score_columns(summaries),
    }

    runs_per_table = max(1, (stdout_console.width - _KEY_COLUMN_WIDTH) // _RUN_COLUMN_WIDTH)
    for start in range(0, len(summaries), runs_per_table):
        stop = min(start + runs_per_table, len(summaries))
        table = create_table("")
        for run_index in range(start, stop):
            table.add_column(_render_run_number(run_index), justify="right", overflow="fold")
        for section in (setting_rows, result_rows):
            for key, cells in section.items():
                table.add_row(key, *cells[start:stop])
            table.add_section()
        stdout_console.print("", table, sep="\n")
    if len(summaries) > 1 and not setting_rows:
        stdout_console.print("\nThe settings are identical.", style="dim")


def _print_charts(comparison: Comparison) -> None:
    from mlcli.cli.ui.charts import render_line_chart
    from mlcli.cli.ui.console import stdout_console
    from mlcli.training.metrics import LOSS, VALIDATION_PREFIX, Metric, Selection

    selection_metrics = [name for name, metric in Metric.registry.items() if metric.selection is Selection.BY_VALUE]
    validation_names = [VALIDATION_PREFIX + name for name in (LOSS, *selection_metrics)]
    for metric_name in (LOSS, *validation_names):
        curves = [run_curves.get(metric_name, []) for run_curves in comparison.curves]
        if any(curves):
            stdout_console.print("", render_line_chart(metric_name, curves), sep="\n")
