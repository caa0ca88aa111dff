"""Describing a run to its workers, checking that their software and data match, and loading each one's replica."""

import contextlib
import hashlib
import json
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import mlcli
from mlcli.backends.threads import compute_default_thread_count, list_available_cores
from mlcli.config import yaml
from mlcli.data.dataset import IGNORE_INDEX
from mlcli.data.metadata import DatasetMetadata
from mlcli.data.splits import Splits
from mlcli.distributed.communicator import MpiCommunicator
from mlcli.distributed.config import Workers
from mlcli.distributed.hosts import abbreviate_home
from mlcli.distributed.protocol import TrainingJob
from mlcli.distributed.strategies import AllReduceStrategy, DataParallelStrategy, LocalSGDStrategy, WorkerGroup
from mlcli.errors import InputError
from mlcli.model import Model
from mlcli.runs.config import RunConfig, parse_config
from mlcli.runs.metadata import RunMetadata, WorkersMetadata
from mlcli.workflows.load import build_model

_MIN_BENCHMARK_TIME = 0.02  # seconds


# The side that runs the command


def create_training_job(
    config: RunConfig, model: Model, metadata: RunMetadata, workers: Workers, threads: int | None
) -> TrainingJob:
    """Describe a run for its workers.

    Raises:
        InputError: The model is on a GPU, or its batches cannot be sharded.
    """
    if model.ops.name == "cuda":
        raise InputError("Several workers train on CPUs only. Use --device cpu, or --workers 1 for one GPU.")
    if not model.network.graph.supports_sharding(model.trainer.objective.required_values):
        raise InputError(
            "The model mixes the samples of a batch, as a layer with `axis: 0` or `mixes_samples` does, so a batch "
            "cannot be sharded across workers. Train it in one process, or keep axis 0 as the batch axis.",
            config.model.get_location(),
        )
    return TrainingJob(
        config_yaml=serialize_config(config),
        run_metadata=json.loads(metadata.model_dump_json()),
        device=model.ops.name,
        threads=threads,
        average_every=workers.average_every,
    )


def serialize_config(config: RunConfig) -> str:
    """Return the config as YAML for another host, with data paths relative to the home directory where possible."""
    values = config.to_resolved_config()
    for key in ("path", "test"):
        path = values["data"].get(key)
        if isinstance(path, str):  # data.test may also be a fraction
            values["data"][key] = abbreviate_home(path)
    return yaml.dump_yaml(values)


def resolve_fixed_shares(workers: Workers, names: Sequence[str]) -> dict[str, float] | None:
    """Return the unnormalized share of each named worker, or None if the shares follow the measured speeds."""
    if workers.shares == "auto":
        return None
    if workers.shares == "equal":
        return dict.fromkeys(names, 1.0)
    if len(workers.shares) != len(names):
        raise InputError(f"--shares needs a number for each of {', '.join(names)}, but it has {len(workers.shares)}.")
    return dict(zip(names, workers.shares, strict=True))


def create_workers_metadata(workers: Workers, threads: int | None, device_infos: dict[str, Any]) -> WorkersMetadata:
    """Return the `workers` entry of run.json, from the device info of each worker by name."""
    return WorkersMetadata(
        settings=workers.to_config(include_defaults=True), threads=threads, device_info_by_worker=device_infos
    )


# Startup checks. Each error text completes a sentence that begins with the worker's name.


def get_software_versions() -> dict[str, str]:
    """Return the versions that must match on every host.

    Two checkouts can differ under one version number, so mlcli's includes a hash of its sources. NumPy's version
    determines how the data is shuffled.
    """
    digest = hashlib.sha256()
    for path in sorted(Path(mlcli.__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return {"mlcli": f"{mlcli.__version__} (sources {digest.hexdigest()[:8]})", "NumPy": np.__version__}


def find_version_mismatch(expected_versions: Mapping[str, str], worker_versions: Mapping[str, str]) -> str | None:
    """Return the error text for the first package whose version differs on a worker, or None if all match."""
    for package, expected_version in expected_versions.items():
        worker_version = worker_versions.get(package)
        if worker_version != expected_version:
            installed = f"no {package}" if worker_version is None else f"{package} {worker_version}"
            return f"has {installed}, but this host has {package} {expected_version}. Install the same version there."
    return None


def create_data_mismatch_error(config: RunConfig) -> InputError:
    data = config.require_data()
    location = data.path or f"its {data.source} dataset"
    return InputError(f"has different data in {location}. Copy this host's files there.")


@contextlib.contextmanager
def reword_load_errors() -> Iterator[None]:
    """Turn an error in loading a job into a worker's error text, without the line in its copy of the config."""
    try:
        yield
    except InputError as error:
        raise InputError(f"cannot load the job: {error.message}") from None
    except OSError as error:
        raise InputError(f"cannot load the job: {error}") from None


# The worker's side


def resolve_worker_threads(requested_threads: int | None, local_world_size: int) -> int:
    """Return a worker's thread count. By default the workers on a host divide its cores equally."""
    if requested_threads is not None:
        return requested_threads
    return compute_default_thread_count([list_available_cores()] * local_world_size)


@dataclass(frozen=True)
class Replica:
    """One rank's copy of the model and the data."""

    model: Model
    splits: Splits
    average_every: int
    seconds_per_input_value: float | None  # see `benchmark_full_batch`

    def create_strategy(
        self, communicator: MpiCommunicator, worker_names: Sequence[str], fixed_shares: Mapping[str, float] | None
    ) -> DataParallelStrategy:
        shares_by_rank = None if fixed_shares is None else [fixed_shares[name] for name in worker_names]
        group = WorkerGroup(communicator, worker_names, shares_by_rank, self.seconds_per_input_value)
        if self.average_every > 1:
            return LocalSGDStrategy(self.model.trainer, group, self.average_every)
        labels = self.splits.train.labels
        has_padded_labels = labels is not None and bool((labels == IGNORE_INDEX).any())
        return AllReduceStrategy(self.model.trainer, group, has_padded_labels)


def load_replica(job: TrainingJob, threads: int) -> Replica:
    """Load the job's data from this host's files, and build its model.

    Raises:
        InputError: This host cannot run the job. The text completes a sentence that begins with the worker's name.
    """
    dataset_metadata = RunMetadata.model_validate(job.run_metadata).data
    with reword_load_errors():
        config = parse_config(job.config_yaml)
        splits = _load_matching_splits(config, dataset_metadata)
    if splits is None:
        raise create_data_mismatch_error(config)
    with reword_load_errors():
        seconds_per_value = benchmark_full_batch(config, splits, job.device, threads)
        model = build_model(config, dataset_metadata, job.device, threads)
    if model.ops.name != job.device:  # the cpu device falls back to numpy if Numba is unusable
        raise InputError("cannot load Numba. Reinstall it there, or use --device numpy.")
    return Replica(model, splits, job.average_every, seconds_per_value)


def benchmark_full_batch(config: RunConfig, splits: Splits, device: str, threads: int | None) -> float | None:
    """Return the seconds per input value of a step on a full batch, or None if one does not fit in memory.

    The steps run on a temporary model. They also compile the kernels, before any other rank waits for this one.
    """
    trainer = build_model(config, splits.metadata, device, threads).trainer
    dataset = splits.train
    largest_batch_indices = max(dataset.create_batch_indices(trainer.config.batch_size), key=dataset.count_samples)
    step_times: list[float] = []
    try:
        while sum(step_times[1:]) < _MIN_BENCHMARK_TIME:  # the first step is a warm-up
            start_time = time.perf_counter()
            batch = dataset.get_batch(largest_batch_indices, (0, 0))
            trainer.step(batch, 0.0)
            step_times.append(time.perf_counter() - start_time)
    except InputError:
        return None
    return min(step_times) / batch[0].size


def _load_matching_splits(config: RunConfig, dataset_metadata: DatasetMetadata) -> Splits | None:
    """Load the data with the run's stored metadata. Return None if the files load but have another fingerprint."""
    try:
        return config.load_splits(dataset_metadata)
    except InputError:
        if config.load_splits().metadata.fingerprint == dataset_metadata.fingerprint:
            raise
        return None
