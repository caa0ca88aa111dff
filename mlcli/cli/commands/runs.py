"""`mlcli runs`: list the runs in a directory."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypedDict

from typer import Argument, Typer

from mlcli.cli.options import JsonOption
from mlcli.utils.formatting import format_count, format_step_and_time_cells

if TYPE_CHECKING:
    from mlcli.runs.summary import RunSummary

app = Typer()


class RunEntry(TypedDict):
    """One run in the documents of `runs`, `compare` and `sweep`."""

    run: str
    status: str
    steps: int
    seconds: float
    validation: dict[str, float]
    test: dict[str, float]
    error: str | None


class RunsDocument(TypedDict):
    runs: list[RunEntry]


@app.command("runs", epilog="Example: mlcli runs runs/mnist-sweep")
def run_runs_command(
    directory: Annotated[
        Path | None, Argument(metavar="DIR", description="The directory to search.  [default: runs]")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """List runs, with their status and scores."""
    from mlcli.cli.ui.console import print_json
    from mlcli.runs.directory import DEFAULT_RUNS_DIRECTORY
    from mlcli.runs.summary import list_runs

    # A missing directory is an error only if the user named it.
    is_default_missing = directory is None and not DEFAULT_RUNS_DIRECTORY.exists()
    directory = directory or DEFAULT_RUNS_DIRECTORY
    summaries = [] if is_default_missing else list_runs(directory)
    if as_json:
        print_json(RunsDocument(runs=[build_run_entry(summary) for summary in summaries]))
    else:
        _print_runs(directory, summaries)


def build_run_entry(summary: RunSummary) -> RunEntry:
    return {
        "run": summary.run,
        "status": summary.status,
        "steps": summary.steps,
        "seconds": summary.seconds,
        "validation": summary.validation,
        "test": summary.test,
        "error": summary.error,
    }


def _print_runs(directory: Path, summaries: Sequence[RunSummary]) -> None:
    import shlex

    from mlcli.cli.ui.console import stdout_console
    from mlcli.cli.ui.formatting import RUN_STATUS_COLORS, format_main_score
    from mlcli.cli.ui.tables import print_long_table

    if not summaries:
        stdout_console.print(f"Found no runs in {directory}. Create one with `mlcli train mnist`.")
        return
    headers = ["run", "status", "steps", "time", "validation", "test", "baseline"]
    rows = [
        [
            summary.run,
            summary.status,
            *format_step_and_time_cells(summary.steps, summary.seconds),
            format_main_score(summary.validation),
            format_main_score(summary.test),
            format_main_score(summary.baseline),
        ]
        for summary in summaries
    ]
    print_long_table(headers, rows, text_column_count=2, cell_colors=RUN_STATUS_COLORS)
    stdout_console.print(f"\n{format_count(len(summaries), 'run')}", style="dim")

    stopped_runs = [summary.run for summary in summaries if summary.status in ("killed", "interrupted")]
    if stopped_runs:
        stdout_console.print(f"Resume a stopped run with `mlcli resume {shlex.quote(stopped_runs[0])}`.", style="dim")
