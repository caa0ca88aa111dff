"""`mlcli train` and `mlcli resume`."""

from typing import TYPE_CHECKING, Annotated, TypedDict

from typer import Typer

from mlcli.cli.options import (
    AverageEveryOption,
    ConfigArgument,
    DeviceOption,
    HostsOption,
    JsonOption,
    NewRunOption,
    OverridesArgument,
    RunArgument,
    SharesOption,
    ThreadsOption,
    TimeoutOption,
    WorkerCountOption,
    create_device_option,
    create_threads_option,
    parse_worker_options,
)
from mlcli.cli.startup import suspend_garbage_collection
from mlcli.utils.formatting import format_count, format_duration

if TYPE_CHECKING:
    from mlcli.workflows.train import TrainResult

app = Typer()


class TrainDocument(TypedDict):
    run: str
    steps: int
    seconds: float
    test: dict[str, float] | None
    baseline: dict[str, float]
    validation: dict[str, float] | None


@app.command("train", epilog="Example: mlcli train mnist train.epochs=10 train.lr=3e-3")
def run_train_command(
    config: ConfigArgument,
    overrides: OverridesArgument = None,
    run: NewRunOption = None,
    device: DeviceOption = "cpu",
    threads: ThreadsOption = None,
    worker_count: WorkerCountOption = None,
    hosts: HostsOption = None,
    shares: SharesOption = None,
    average_every: AverageEveryOption = None,
    timeout: TimeoutOption = None,
    as_json: JsonOption = False,
) -> None:
    """Train a model, then evaluate it on the test split."""
    with suspend_garbage_collection():
        from mlcli import train
        from mlcli.cli.ui.console import print_json
        from mlcli.cli.ui.progress import show_progress
        from mlcli.cli.ui.training import LOADING_STAGE, set_up_training_display

    workers = parse_worker_options(
        count=worker_count, hosts=hosts, shares=shares, average_every=average_every, timeout=timeout
    )
    with show_progress(LOADING_STAGE):
        result = train(
            config,
            overrides or (),
            run=run,
            device=device,
            threads=threads,
            workers=workers,
            on_setup=set_up_training_display,
        )
    if as_json:
        print_json(_build_document(result))
    else:
        _print_result(result)


@app.command("resume", epilog="Example: mlcli resume runs/mnist train.epochs=10")
def run_resume_command(
    run: RunArgument,
    overrides: OverridesArgument = None,
    device: Annotated[str | None, create_device_option("the run's")] = None,
    threads: Annotated[int | None, create_threads_option("the run's")] = None,
    worker_count: WorkerCountOption = None,
    hosts: HostsOption = None,
    shares: SharesOption = None,
    average_every: AverageEveryOption = None,
    timeout: TimeoutOption = None,
    as_json: JsonOption = False,
) -> None:
    """Resume a run from its last checkpoint, or extend it."""
    with suspend_garbage_collection():
        from mlcli import resume
        from mlcli.cli.ui.console import print_json
        from mlcli.cli.ui.progress import show_progress
        from mlcli.cli.ui.training import LOADING_STAGE, set_up_training_display

    workers = parse_worker_options(
        count=worker_count, hosts=hosts, shares=shares, average_every=average_every, timeout=timeout
    )
    with show_progress(LOADING_STAGE):
        result = resume(
            run, overrides or (), device=device, threads=threads, workers=workers, on_setup=set_up_training_display
        )
    if as_json:
        print_json(_build_document(result))
    else:
        _print_result(result)


def _build_document(result: TrainResult) -> TrainDocument:
    return {
        "run": str(result.run),
        "steps": result.steps,
        "seconds": result.seconds,
        "test": result.test,
        "baseline": result.baseline,
        "validation": result.validation,
    }


def _print_result(result: TrainResult) -> None:
    from mlcli.cli.ui.console import print_scores, stdout_console

    if scores := result.test or result.validation:
        print_scores("test" if result.test else "validation", scores, result.baseline, style="bold green")
    totals = f"{format_count(result.steps, 'step')}, {format_duration(result.seconds)}"
    if result.best_epoch is not None:
        totals += f"; the best epoch was {result.best_epoch}"
    stdout_console.print(f"{totals}. Saved in {result.run}")
