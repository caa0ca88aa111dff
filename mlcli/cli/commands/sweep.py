"""`mlcli sweep`: hyperparameter search."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypedDict

from typer import Argument, Option, Typer

from mlcli.cli.commands.runs import RunEntry, build_run_entry
from mlcli.cli.options import (
    ConfigArgument,
    DeviceOption,
    HostsOption,
    JsonOption,
    ThreadsOption,
    TimeoutOption,
    WorkerCountOption,
    parse_worker_options,
)
from mlcli.cli.startup import suspend_garbage_collection
from mlcli.errors import TrainingError
from mlcli.utils.formatting import MISSING_VALUE, format_step_and_time_cells

if TYPE_CHECKING:
    from mlcli.sweeps.runner import Sweep, TrialResult
    from mlcli.sweeps.trial import Trial

app = Typer()


class TrialEntry(RunEntry):
    settings: dict[str, str]  # the values that vary, as typed


class SweepDocument(TypedDict):
    folder: str
    best: str | None
    trials: list[TrialEntry]  # best first


@app.command("sweep", epilog="Example: mlcli sweep mnist train.lr=1e-3,3e-3 train.batch_size=64,256")
def run_sweep_command(
    config: ConfigArgument,
    search_space: Annotated[
        list[str],
        Argument(metavar="KEY=A,B", description="The values to try. With --random also LOW..HIGH or log:LOW..HIGH."),
    ],
    random_trial_count: Annotated[
        int | None, Option("--random", metavar="N", description="Random search with N trials, instead of grid search.")
    ] = None,
    seed: Annotated[int, Option(metavar="S", ge=0, description="The seed of the random search.")] = 0,
    directory: Annotated[
        Path | None,
        Option("--dir", metavar="DIR", description="The directory for the trials.  [default: runs/NAME-sweep]"),
    ] = None,
    device: DeviceOption = "cpu",
    threads: ThreadsOption = None,
    worker_count: WorkerCountOption = None,
    hosts: HostsOption = None,
    timeout: TimeoutOption = None,
    as_json: JsonOption = False,
) -> None:
    """Search hyperparameters, and rank the trials.

    Trials are ranked on validation data. Running the same command again resumes an interrupted sweep.
    """
    with suspend_garbage_collection():
        from mlcli.cli.ui.console import print_json
        from mlcli.cli.ui.progress import show_progress
        from mlcli.cli.ui.training import set_up_training_display
        from mlcli.sweeps.runner import plan_sweep, run_sweep

    workers = parse_worker_options(count=worker_count, hosts=hosts, timeout=timeout)
    try:
        with show_progress("Preparing the trials"):
            sweep = plan_sweep(
                config, search_space, directory=directory, random_trial_count=random_trial_count, seed=seed
            )
            ranked_results = run_sweep(
                sweep,
                device=device,
                threads=threads,
                workers=workers,
                on_trial=functools.partial(_print_trial_start, len(sweep.trials)),
                on_setup=set_up_training_display,
                on_result=_print_trial_result,
            )
    except KeyboardInterrupt:
        raise KeyboardInterrupt("Run the same command to resume the sweep.") from None

    if as_json:
        print_json(_build_document(sweep, ranked_results))
    else:
        _print_ranking(sweep, ranked_results)
    if not _is_finished(ranked_results[0]):
        raise TrainingError("No trial finished. The error of each trial is printed above.")


def _is_finished(result: TrialResult) -> bool:
    return result.summary.status == "finished"


def _format_trial_settings(trial: Trial) -> str:
    return " ".join(f"{key}={value}" for key, value in trial.varied_settings.items())


def _print_trial_start(trial_count: int, trial_number: int, trial: Trial) -> None:
    from rich.text import Text

    from mlcli.cli.ui.console import stderr_console
    from mlcli.cli.ui.progress import start_stage
    from mlcli.cli.ui.training import LOADING_STAGE

    description = _format_trial_settings(trial)
    if trial.worker_name:
        description += f"  on {trial.worker_name}"
    stderr_console.print(Text(f"trial {trial_number}/{trial_count}", "bold cyan"), description, sep="  ")
    start_stage("Waiting for the workers" if trial.worker_name else LOADING_STAGE)


def _print_trial_result(result: TrialResult) -> None:
    from mlcli.cli.ui.console import stderr_console
    from mlcli.training.metrics import format_scores

    summary = result.summary
    if _is_finished(result):
        message = f"finished with validation {format_scores(summary.validation)}"
        style = "green"
    else:
        message = f"{summary.status}: {summary.error}"
        style = "red"
    if result.trial.worker_name:  # workers finish in any order, so the line has to identify its trial
        stderr_console.print(f"{_format_trial_settings(result.trial)}  {message}", style=style)
    else:
        stderr_console.print(f"{message}\n", style=style)


def _build_document(sweep: Sweep, ranked_results: Sequence[TrialResult]) -> SweepDocument:
    best_result = ranked_results[0]
    return {
        "folder": str(sweep.directory),
        "best": best_result.summary.run if _is_finished(best_result) else None,
        "trials": [
            {**build_run_entry(result.summary), "settings": result.trial.varied_settings} for result in ranked_results
        ],
    }


def _print_ranking(sweep: Sweep, ranked_results: Sequence[TrialResult]) -> None:
    """Print the trials by rank. Only the best one shows test scores, to discourage selecting on the test split."""
    import shlex

    from mlcli.cli.ui.console import print_scores, stdout_console
    from mlcli.cli.ui.formatting import RUN_STATUS_COLORS, format_main_score
    from mlcli.cli.ui.tables import print_long_table

    rows = []
    for rank, result in enumerate(ranked_results, start=1):
        summary = result.summary
        _, time = format_step_and_time_cells(summary.steps, summary.seconds)
        validation_score = format_main_score(summary.validation) if _is_finished(result) else MISSING_VALUE
        rows.append([str(rank), *result.trial.varied_settings.values(), summary.status, time, validation_score])

    best_result = ranked_results[0]
    text_headers = ["", *best_result.trial.varied_settings, "status"]
    print_long_table([*text_headers, "time", "validation"], rows, len(text_headers), RUN_STATUS_COLORS)
    if _is_finished(best_result):
        stdout_console.print(f"\nThe best trial on validation data is {best_result.trial.run}")
        if best_result.summary.test:
            print_scores("test", best_result.summary.test, best_result.summary.baseline, style="bold green")
        quoted_directory = shlex.quote(str(sweep.directory))
        stdout_console.print(f"Compare all trials with `mlcli compare {quoted_directory}`.", style="dim")
