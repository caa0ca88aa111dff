"""The options for distributed training."""

import os
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, PlainValidator, model_validator

from mlcli.config.base import Settings
from mlcli.config.fields import Number, PositiveInt
from mlcli.errors import InputError

MAX_WORKERS = 256
STALL_TIMEOUT_FACTOR = 20  # a live worker may block the others for this multiple of `Workers.timeout`
MISSING_MPI_MESSAGE = (
    "Training on several workers requires the mpi extra. "
    'Run `pip install ".[mpi]"` in mlcli\'s source directory, or use --workers 1.'
)
_MAX_SHARE = 1e9

Shares = Literal["auto", "equal"] | tuple[float, ...]


def _split_commas(value: Any) -> Any:
    if isinstance(value, str):
        return [item.strip() for item in value.split(",")]
    return value


def _parse_shares(value: Any) -> Any:
    if value in ("auto", "equal"):
        return value
    try:
        shares = tuple(float(item) for item in _split_commas(value))
    except TypeError, ValueError:
        shares = ()
    if not shares or not all(0 < share < _MAX_SHARE for share in shares):
        raise InputError(
            f"--shares must be auto, equal, or a positive number for each worker such as 3,1, not {value!r}."
        )
    return shares


class Workers(Settings):
    """The worker processes for data-parallel training, and their options.

    With neither `count` nor `hosts`, the workers are the processes that `mpiexec` or `srun` started, if any.

    Args:
        count: The number of workers to start on this host.
        hosts: The hosts to start workers on through `ssh`, each as `[USER@]NAME[=PYTHON]`. This host always takes part,
            and a host that is listed twice runs two workers.
        shares: How each batch is divided: `"auto"` (by measured speed), `"equal"`, or one weight per worker.
        average_every: With 1, gradients are all-reduced at every step. With K > 1, workers train independently and
            average their weights every K steps (local SGD).
        timeout: The number of seconds without a heartbeat after which a worker counts as lost.

    Raises:
        InputError: A value is out of range, or both `count` and `hosts` are given.
    """

    positional: ClassVar = ("count",)
    count: Annotated[PositiveInt, Field(le=MAX_WORKERS)] | None = None
    hosts: Annotated[tuple[str, ...], BeforeValidator(_split_commas), Field(max_length=MAX_WORKERS)] = ()
    shares: Annotated[Shares, PlainValidator(_parse_shares)] = "auto"
    average_every: PositiveInt = 1
    timeout: Annotated[Number, Field(ge=2, le=86400)] = 30.0

    @model_validator(mode="after")
    def _check_count_or_hosts(self) -> Self:
        if self.count and self.hosts:
            raise ValueError("give --workers or --hosts, not both. A host that is listed twice runs two workers")
        return self

    @property
    def needs_subprocesses(self) -> bool:
        """Whether these options ask for new worker processes."""
        return bool(self.hosts) or (self.count is not None and self.count > 1)

    @classmethod
    def get_display_name(cls) -> str:
        return "Workers"


def parse_workers(workers: int | Workers | None) -> Workers | None:
    """Convert the `workers` argument of the public API, in which a number stands for `Workers(count)`."""
    if workers is None or isinstance(workers, Workers):
        return workers
    return Workers(count=workers)


def reject_unused_options(workers: Workers | None) -> None:
    """For a single process: raise `InputError` if an option for several workers is set without a worker count."""
    if workers is None or workers.count:
        return
    unused_fields = workers.model_fields_set - {"count", "hosts"}
    if unused_fields:
        option = "--" + min(unused_fields).replace("_", "-")
        raise InputError(f"{option} applies only to several workers. Add --workers or --hosts.")


def get_external_world_size() -> int:
    """Return the number of processes that `mpiexec` or `srun` started, including this one, or 1 without a launcher."""
    variables = ["PMI_SIZE", "OMPI_COMM_WORLD_SIZE"]
    if "PMIX_RANK" in os.environ:  # Slurm sets SLURM_NTASKS even for tasks that have no MPI support
        variables.append("SLURM_NTASKS")
    for variable in variables:
        if variable in os.environ:
            return int(os.environ[variable])
    return 1
