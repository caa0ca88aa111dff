"""Arguments and options that several commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from mlcli.cli.completion import complete_config, complete_run, create_choice_completer

if TYPE_CHECKING:
    from typer.models import OptionInfo

    from mlcli.distributed.config import Workers


def create_choice_option(*choices: str, description: str) -> OptionInfo:
    """Create an option that lists and completes `choices`. The library validates the value and suggests the nearest."""
    return Option(metavar="|".join(choices), description=description, autocompletion=create_choice_completer(*choices))


def create_device_option(default_label: str | None = None) -> OptionInfo:
    description = "The backend: compiled CPU kernels, NumPy, or a GPU."
    if default_label:
        description += f"  [default: {default_label}]"
    return create_choice_option("cpu", "numpy", "cuda", description=description)


def create_threads_option(default_label: str) -> OptionInfo:
    return Option(metavar="N", ge=1, le=256, description=f"The number of threads.  [default: {default_label}]")


ConfigArgument = Annotated[
    str,
    Argument(
        metavar="CONFIG",
        description="A YAML file, a run directory, or the name of a shipped config.",
        autocompletion=complete_config,
    ),
]
OverridesArgument = Annotated[
    list[str] | None, Argument(metavar="KEY=VALUE", description="Config overrides, such as train.epochs=10.")
]
RunArgument = Annotated[Path, Argument(metavar="RUN", description="A run directory.", autocompletion=complete_run)]
RunsArgument = Annotated[
    list[Path],
    Argument(metavar="RUN", description="Runs, or directories of runs such as a sweep's.", autocompletion=complete_run),
]
NewRunOption = Annotated[
    Path | None, Option("--run", metavar="DIR", description="The run directory to create.  [default: runs/NAME]")
]
CheckpointOption = Annotated[
    str | None, create_choice_option("best", "last", description="The checkpoint to load.  [default: best]")
]
DeviceOption = Annotated[str, create_device_option()]
ThreadsOption = Annotated[int | None, create_threads_option("one per core")]
KeepRareCategoriesOption = Annotated[
    bool, Option("--keep-rare-categories", description="Include categories that fewer than five training rows have.")
]
JsonOption = Annotated[bool, Option("--json", description="Print the result as one JSON document.")]

# Text generation

GenerationThreadsOption = Annotated[int | None, create_threads_option("1 with numpy, otherwise one per core")]
SeedOption = Annotated[
    int | None, Option(metavar="S", ge=0, description="The same seed generates the same text.  [default: random]")
]
TemperatureOption = Annotated[
    float,
    Option(metavar="T", ge=0, le=100, description="The sampling temperature: higher is more random, 0 is greedy."),
]
TopPOption = Annotated[
    float,
    Option(
        metavar="P",
        gt=0,
        le=1,
        description="Nucleus sampling: keep the most probable characters up to a total probability of P.",
    ),
]

# Distributed training

WorkerCountOption = Annotated[
    int | None, Option("--workers", metavar="N", ge=1, le=256, description="Train in N processes on this host.")
]
HostsOption = Annotated[str | None, Option(metavar="A,B...", description="Also train on these hosts, over ssh.")]
SharesOption = Annotated[
    str | None,
    Option(
        metavar="auto|equal|3,1...",
        description="How each batch is split among the workers.  [default: auto, by measured speed]",
        autocompletion=create_choice_completer("auto", "equal"),
    ),
]
AverageEveryOption = Annotated[
    int | None,
    Option(metavar="K", ge=1, description="Local SGD, for slow networks: average the workers' weights every K steps."),
]
TimeoutOption = Annotated[
    float | None,
    Option(
        metavar="SECONDS", ge=2, le=86400, description="Drop a worker that is unresponsive this long.  [default: 30]"
    ),
]


def parse_worker_options(**options: object) -> Workers:
    """Validate the distributed training options. An option that is None keeps the default of `Workers`."""
    from mlcli.distributed.config import Workers

    return Workers.from_mapping({name: value for name, value in options.items() if value is not None})
