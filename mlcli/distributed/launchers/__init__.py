"""Selecting a launcher from the `Workers` options.

The distributed launchers are imported on demand, so that single-process training imports nothing of MPI.
"""

import contextlib
import importlib.util
import logging
import os
import shlex

from mlcli.distributed.config import MISSING_MPI_MESSAGE, Workers, get_external_world_size, reject_unused_options
from mlcli.errors import InputError
from mlcli.runs.metadata import RunMetadata
from mlcli.workflows.launcher import Launcher, LocalLauncher

logger = logging.getLogger(__name__)


def create_launcher(workers: Workers | None, threads: int | None) -> Launcher:
    """Return the launcher for `workers`, to be used in a `with` block. `threads` is the thread count per process."""
    if workers is not None and _is_externally_launched(workers):
        from mlcli.distributed.launchers.external import ExternalLauncher

        return ExternalLauncher(workers, threads)
    if workers is not None and workers.needs_subprocesses:
        _require_mpi4py()
        from mlcli.distributed.launchers.subprocess import SubprocessLauncher

        return SubprocessLauncher(workers, threads)
    reject_unused_options(workers)
    return LocalLauncher(threads)


def run_on_rank_zero(
    command: str, workers: Workers | None, **arguments: object
) -> contextlib.AbstractContextManager[None]:
    """Return a context manager whose block, under `mpiexec` or `srun`, runs only on rank 0.

    The other ranks execute rank 0's commands and then exit the process. Without an external launcher it does nothing.

    Args:
        command: The name of the calling function.
        workers: Its `workers` argument.
        **arguments: Its other arguments. All three must be equal on every rank, because only rank 0's take effect.
    """
    if workers is not None and _is_externally_launched(workers):
        _require_mpi4py()
        from mlcli.distributed.hosts import abbreviate_home
        from mlcli.distributed.launchers.external import lead_or_follow

        worker_options = workers.model_dump(exclude={"count", "hosts"})
        call = {"command": command, **arguments, **worker_options}
        formatted_call = {name: abbreviate_home(str(value)) for name, value in call.items()}
        return lead_or_follow(formatted_call, workers.timeout)

    expects_external_launcher = workers is not None and not workers.count and not workers.hosts
    if expects_external_launcher and os.environ.get("SLURM_STEP_NUM_TASKS", "1") != "1":
        logger.warning("Each Slurm task trains independently. To train together, start them with `srun --mpi=pmi2`.")
    return contextlib.nullcontext()


def inherit_worker_settings(
    workers: Workers | None, threads: int | None, metadata: RunMetadata
) -> tuple[Workers | None, int | None]:
    """Return `workers` and `threads` for resuming a run, with unset values taken from its `metadata`.

    Hosts are never inherited: anyone may have written the run, so it must not decide where ssh connects.
    """
    is_external = _is_externally_launched(workers)
    requested = workers or Workers()
    if metadata.workers is None:
        stays_single_process = not is_external and not requested.needs_subprocesses
        if stays_single_process and threads is None:
            threads = int(metadata.device_info["threads"])
        return workers, threads

    stored = Workers.from_mapping(metadata.workers.settings)
    has_explicit_workers = bool(requested.count or requested.hosts or is_external)
    count = requested.count if has_explicit_workers else stored.count
    if count == 1:
        return workers, threads
    if not has_explicit_workers and not count:
        hint = f"add --hosts {shlex.quote(','.join(stored.hosts))}" if stored.hosts else "start it with mpiexec or srun"
        logger.warning("Resuming in a single process. To use the run's workers, %s.", hint)
        return workers, threads

    # Shares and thread counts are specific to a set of workers, so they carry over only if that set is unchanged.
    has_same_workers = count == stored.count and requested.hosts == stored.hosts
    if is_external and get_external_world_size() != len(metadata.workers.device_info_by_worker):
        has_same_workers = False
    if has_same_workers and threads is None:
        threads = metadata.workers.threads
    inherited_fields = stored.to_config() | {
        "count": count,
        "hosts": requested.hosts,
        "shares": stored.shares if has_same_workers else "auto",
    }
    return Workers.from_mapping(inherited_fields | requested.to_config()), threads


def _is_externally_launched(workers: Workers | None) -> bool:
    """Return whether the workers are the processes that `mpiexec` or `srun` started together with this one."""
    world_size = get_external_world_size()
    if workers is None or workers.count == 1 or world_size == 1:
        return False
    if workers.hosts or workers.count not in (None, world_size):
        raise InputError(f"An MPI launcher has already started {world_size} workers. Omit --workers and --hosts.")
    return True


def _require_mpi4py() -> None:
    if not importlib.util.find_spec("mpi4py"):
        raise InputError(MISSING_MPI_MESSAGE)
