"""The public `train` and `resume` functions. Each selects a launcher and passes it to a workflow."""

import time
from collections.abc import Sequence
from pathlib import Path

from mlcli.distributed.config import Workers, parse_workers
from mlcli.distributed.launchers import create_launcher, inherit_worker_settings, run_on_rank_zero
from mlcli.runs.config import read_config
from mlcli.training.callbacks import Callback
from mlcli.workflows.resume import open_stored_run, report_finished_run, resume_run
from mlcli.workflows.train import SetupHook, TrainResult, start_run


def train(
    config: str | Path,
    overrides: Sequence[str] = (),
    *,
    run: str | Path | None = None,
    device: str = "cpu",
    threads: int | None = None,
    workers: int | Workers | None = None,
    callbacks: Sequence[Callback] = (),
    on_setup: SetupHook | None = None,
) -> TrainResult:
    """Train a config in a new run directory, then evaluate the best checkpoint on the test split.

    Args:
        config: The path of a YAML file, or the name of a shipped config such as `"mnist"`.
        overrides: `KEY=VALUE` strings that replace config fields, such as `"train.lr=3e-3"`.
        run: The run directory, which must be new or empty. Defaults to the first unused one of `runs/<name>`,
            `runs/<name>-2` and so on.
        device: `"cpu"`, `"numpy"` or `"cuda"`.
        threads: The number of threads per process. Defaults to the physical core count, divided among the workers
            on a host.
        workers: The number of local worker processes for data-parallel training, or a `Workers` with hosts and
            options. Pass `Workers()` to use the processes of an enclosing `mpiexec` or `srun`. Defaults to training
            in this process.
        callbacks: Callbacks for the training loop. With several workers they still run in this process.
        on_setup: A function that receives the `RunContext` just before training, and may return more callbacks.

    Returns:
        The run directory, the step count, the elapsed time, the test metrics and the best epoch.

    Raises:
        InputError: The config, the data or an argument is invalid, or a worker fails its startup checks.
        TrainingError: Training diverged, or the run directory cannot be written.
        KeyboardInterrupt: SIGINT, SIGTERM or SIGHUP arrived. A checkpoint is saved first, for `resume`.
    """
    start_time = time.perf_counter()
    workers = parse_workers(workers)
    with run_on_rank_zero(
        "train", workers, config=config, overrides=list(overrides), run=run, device=device, threads=threads
    ):
        run_config = read_config(config, overrides)
        with create_launcher(workers, threads) as launcher:
            return start_run(
                run_config,
                launcher,
                run_path=None if run is None else Path(run),
                device=device,
                callbacks=callbacks,
                on_setup=on_setup,
                start_time=start_time,
            )


def resume(
    run: str | Path,
    overrides: Sequence[str] = (),
    *,
    device: str | None = None,
    threads: int | None = None,
    workers: int | Workers | None = None,
    callbacks: Sequence[Callback] = (),
    on_setup: SetupHook | None = None,
) -> TrainResult:
    """Continue a run from its last checkpoint, then evaluate the best checkpoint on the test split.

    With the run's own `device`, `threads` and `workers`, the weights and metrics are bit-identical to those of an
    uninterrupted run. With several workers this also requires fixed `shares`. A finished run is left unchanged, unless
    `overrides` changes its `train` section. It is then first copied to its subdirectory previous/, and restored if
    training diverges before it improves.

    Args:
        run: The run directory, or a path inside it.
        overrides: `KEY=VALUE` strings. They may change `epochs`, `lr`, `schedule`, `clip_norm`, `early_stopping`,
            `checkpoint_every` and `precision` in `train`, and the path of data that has moved.
        device: `"cpu"`, `"numpy"` or `"cuda"`. Defaults to the run's device.
        threads: The number of threads per process. Defaults to the run's thread count.
        workers: As for `train`. Defaults to the run's local workers and their options. Hosts are never read from the
            run, and must be passed again.
        callbacks: Callbacks for the training loop. With several workers they still run in this process.
        on_setup: A function that receives the `RunContext` just before training, and may return more callbacks.

    Returns:
        The run directory, the total step count, the elapsed time of this call, the test metrics and the best epoch.

    Raises:
        InputError: The run is missing, corrupt or locked by another process, its training data has changed, or an
            override changes a field that must stay fixed.
        TrainingError: Training diverged, or the run directory cannot be written.
        KeyboardInterrupt: SIGINT, SIGTERM or SIGHUP arrived. A checkpoint is saved first.
    """
    start_time = time.perf_counter()
    workers = parse_workers(workers)
    with (
        run_on_rank_zero("resume", workers, run=run, overrides=list(overrides), device=device, threads=threads),
        open_stored_run(Path(run), overrides) as stored_run,
    ):
        if stored_run.is_complete:
            return report_finished_run(stored_run, start_time)
        workers, threads = inherit_worker_settings(workers, threads, stored_run.metadata)
        with create_launcher(workers, threads) as launcher:
            return resume_run(
                stored_run, launcher, device=device, callbacks=callbacks, on_setup=on_setup, start_time=start_time
            )
