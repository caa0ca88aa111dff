"""Planning a sweep, running its trials and ranking them.

A sweep stores no state of its own. A trial's directory name ends in a hash of its config and of its data's content,
so a later sweep finds the same trial again, and never mistakes a changed config or edited data for an old one.
"""

import contextlib
import dataclasses
import hashlib
import json
import re
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from mlcli.data.splits import compute_data_digest
from mlcli.distributed.config import Workers, parse_workers, reject_unused_options
from mlcli.errors import InputError
from mlcli.runs.comparison import get_run_sort_key
from mlcli.runs.config import RunConfig, read_config
from mlcli.runs.directory import DEFAULT_RUNS_DIRECTORY, RunDirectory
from mlcli.runs.summary import RunSummary, summarize_run
from mlcli.sweeps.search_space import SearchPoint, expand_grid, find_varied_keys, parse_search_space, sample_points
from mlcli.sweeps.trial import CompletedTrial, Trial, train_trial
from mlcli.workflows.train import SetupHook

_MAX_LABEL_LENGTH = 60
_HASH_LENGTH = 8


@dataclass(frozen=True)
class Sweep:
    """A planned sweep.

    Attributes:
        config: The config file, or shipped config name, that each trial overrides.
        directory: The parent of the trials' run directories.
        trials: The trials, without duplicates.
        are_losses_comparable: Whether all trials have the same loss in the same units. If not, a metric ranks them.
    """

    config: str | Path
    directory: Path
    trials: list[Trial]
    are_losses_comparable: bool


@dataclass(frozen=True)
class TrialResult:
    """A trial, and the status and scores of its run."""

    trial: Trial
    summary: RunSummary


def sweep(
    config: str | Path,
    search_space: Sequence[str],
    *,
    directory: str | Path | None = None,
    random_trial_count: int | None = None,
    seed: int = 0,
    device: str = "cpu",
    threads: int | None = None,
    workers: int | Workers | None = None,
) -> list[TrialResult]:
    """Train a run for each point of a search space, and rank them. Repeating the call resumes an interrupted sweep.

    Args:
        config: A config file, or the name of a shipped config.
        search_space: `KEY=A,B` strings. A random search also takes `KEY=LOW..HIGH` and `KEY=log:LOW..HIGH`.
        directory: The parent of the trials' run directories. Defaults to `runs/<name>-sweep`.
        random_trial_count: The number of trials for a random search. Defaults to a grid search.
        seed: The seed of the random search.
        device: As for `mlcli.train`.
        threads: As for `mlcli.train`.
        workers: Worker processes, each of which trains whole trials.

    Returns:
        The results, best validation scores first and unfinished trials last.

    Raises:
        InputError: If the search space or a trial's config is invalid, or every trial fails with one.
    """
    sweep_path = None if directory is None else Path(directory)
    plan = plan_sweep(config, search_space, directory=sweep_path, random_trial_count=random_trial_count, seed=seed)
    return run_sweep(plan, device=device, threads=threads, workers=workers)


def plan_sweep(
    config: str | Path,
    search_space: Sequence[str],
    *,
    directory: Path | None = None,
    random_trial_count: int | None = None,
    seed: int = 0,
) -> Sweep:
    """List a sweep's trials and validate the config of each. The data is read, but no run is written.

    See `sweep` for the arguments.

    Raises:
        InputError: The search space or a trial's config is invalid, or the trials cannot be ranked.
    """
    space = parse_search_space(search_space)
    points = expand_grid(space) if random_trial_count is None else sample_points(space, random_trial_count, seed)
    trial_configs = [_read_trial_config(config, point) for point in points]

    sweep_path = directory or DEFAULT_RUNS_DIRECTORY / f"{trial_configs[0].name}-sweep"
    if sweep_path.is_file() or RunDirectory(sweep_path).has_metadata():
        raise InputError(f"{sweep_path} is a file or a run, so it cannot hold trials. Choose another one with --dir.")

    varied_keys = find_varied_keys(space)
    trials_by_hash: dict[str, Trial] = {}
    data_digests = _compute_data_digests(trial_configs)
    for point, trial_config, data_digest in zip(points, trial_configs, data_digests, strict=True):
        config_hash = _hash_trial(trial_config, data_digest)
        varied_values = {key: point[key] for key in varied_keys}
        # An earlier sweep that varied other keys has given the same trial another label.
        existing_path = next(sweep_path.glob(f"*-{config_hash}"), None)
        run_path = existing_path or sweep_path / f"{_format_label(varied_values)}-{config_hash}"
        trials_by_hash.setdefault(config_hash, Trial(run_path, _format_overrides(point), varied_values))

    are_losses_comparable = _have_same_loss(trial_configs)
    if not are_losses_comparable:
        _require_common_metric(trial_configs)
    return Sweep(config, sweep_path, list(trials_by_hash.values()), are_losses_comparable)


def run_sweep(
    sweep: Sweep,
    *,
    device: str = "cpu",
    threads: int | None = None,
    workers: int | Workers | None = None,
    on_trial: Callable[[int, Trial], None] | None = None,
    on_setup: SetupHook | None = None,
    on_result: Callable[[TrialResult], None] | None = None,
) -> list[TrialResult]:
    """Train every trial that is not finished yet.

    Args:
        sweep: The result of `plan_sweep`.
        device: As for `mlcli.train`.
        threads: As for `mlcli.train`.
        workers: Worker processes, each of which trains whole trials.
        on_trial: Called before each trial, with its number counted from 1.
        on_setup: As for `mlcli.train`. Not called for trials on workers.
        on_result: Called after each trial.

    Returns:
        The results, best validation scores first and unfinished trials last.

    Raises:
        InputError: Every trial raised one, so the cause is common to all of them.
    """
    workers = parse_workers(workers)
    on_trial = on_trial or (lambda number, trial: None)
    if workers is not None and workers.needs_subprocesses:
        from mlcli.sweeps.scheduler import train_trials_on_workers

        completed_trials = train_trials_on_workers(sweep.config, sweep.trials, workers, device, threads, on_trial)
    else:
        reject_unused_options(workers)
        completed_trials = _train_trials_locally(sweep, device, threads, on_trial, on_setup)

    results = []
    input_errors = []
    with contextlib.closing(completed_trials):
        for trial, error in completed_trials:
            result = _create_result(trial, error)
            results.append(result)
            if isinstance(error, InputError):
                input_errors.append(error)
            if on_result is not None:
                on_result(result)
    if len(input_errors) == len(results):
        raise input_errors[0]
    return _rank_results(sweep, results)


def _train_trials_locally(
    sweep: Sweep, device: str, threads: int | None, on_trial: Callable[[int, Trial], None], on_setup: SetupHook | None
) -> Generator[CompletedTrial]:
    for number, trial in enumerate(sweep.trials, 1):
        on_trial(number, trial)
        error = train_trial(sweep.config, trial.overrides, trial.run, device=device, threads=threads, on_setup=on_setup)
        yield CompletedTrial(trial, error)


def _create_result(trial: Trial, error: Exception | None) -> TrialResult:
    run_summary = summarize_run(trial.run)
    if error is not None:
        run_summary = dataclasses.replace(run_summary, status="failed", error=str(error))
    return TrialResult(trial, run_summary)


def _rank_results(sweep: Sweep, results: Sequence[TrialResult]) -> list[TrialResult]:
    """Sort by status, then by validation scores. Ties keep the planned order, whichever worker was faster."""
    planned_indices = {trial.run: index for index, trial in enumerate(sweep.trials)}
    return sorted(
        results,
        key=lambda result: (
            result.summary.status != "finished",
            get_run_sort_key(result.summary, sweep.are_losses_comparable),
            planned_indices[result.trial.run],
        ),
    )


def _read_trial_config(config: str | Path, point: SearchPoint) -> RunConfig:
    trial_config = read_config(config, _format_overrides(point))
    if not trial_config.require_data().validation:
        raise InputError("Trials are ranked on validation data, but data.validation is 0. Set it above 0.")
    return trial_config


def _format_overrides(point: SearchPoint) -> list[str]:
    return [f"{key}={value}" for key, value in point.items()]


def _format_label(varied_values: SearchPoint) -> str:
    """Return a file name such as `lr=1e-3,batch_size=64`."""
    label = ",".join(f"{key.rpartition('.')[2]}={value}" for key, value in varied_values.items())
    safe_label = re.sub(r"[^\w.,=-]+", "_", label, flags=re.ASCII)
    return safe_label[:_MAX_LABEL_LENGTH] or "trial"


def _compute_data_digests(configs: Sequence[RunConfig]) -> Iterator[str | None]:
    """Yield the digest of each config's splits, or None if they are invalid, which the trial itself reports."""
    digests: dict[str, str | None] = {}
    for config in configs:
        key = repr((config.require_data().to_config(), config.seed, config.data_requirements))
        if key not in digests:
            try:
                digests[key] = compute_data_digest(config.load_splits())
            except InputError:
                digests[key] = None
        yield digests[key]


def _hash_trial(config: RunConfig, data_digest: str | None) -> str:
    canonical_json = json.dumps([config.to_resolved_config(), data_digest], sort_keys=True, default=str)
    return hashlib.sha256(canonical_json.encode()).hexdigest()[:_HASH_LENGTH]


def _have_same_loss(configs: Sequence[RunConfig]) -> bool:
    """Return whether the configs agree in their losses and in `data.normalize`, which sets the losses' units."""
    signatures = []
    for config in configs:
        losses = [loss.to_config(include_defaults=True) for loss in config.train.loss]
        signatures.append((losses, config.require_data().normalize))
    return all(signature == signatures[0] for signature in signatures)


def _require_common_metric(configs: Sequence[RunConfig]) -> None:
    metric_names = configs[0].metric_names
    if not metric_names or any(config.metric_names != metric_names for config in configs):
        hint = "Give them a metric in common, such as train.metrics=mae or train.metrics=accuracy."
        raise InputError(f"The trials differ in train.loss or data.normalize, so the loss cannot rank them. {hint}")
