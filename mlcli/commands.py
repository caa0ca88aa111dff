"""The public functions of those commands whose implementation takes parsed configs or catalog entries."""

from collections.abc import Sequence
from pathlib import Path

from mlcli.bench.model import ModelProfile, profile_model
from mlcli.data.datasets import catalog, download, local_import, storage
from mlcli.inspection.random_inputs import build_graph_from_config
from mlcli.model.summary import ModelSummary, create_summary
from mlcli.runs.config import read_config


def summarize_config(config: str | Path, overrides: Sequence[str] = ()) -> ModelSummary:
    """Return the table of a config's layers, without allocating its parameters.

    Args:
        config: A YAML file, a run directory, or the name of a shipped config.
        overrides: `KEY=VALUE` strings that replace config fields.

    Raises:
        InputError: If the config is invalid, or its data is needed for the input shape and cannot be read.
    """
    return create_summary(build_graph_from_config(read_config(config, overrides)))


def benchmark_model(
    config: str | Path, overrides: Sequence[str] = (), *, device: str = "cpu", threads: int | None = None
) -> ModelProfile:
    """Time a training step, each of its layers, and a prediction, on one random batch of `train.batch_size` samples.

    Args:
        config: A YAML file, a run directory, or the name of a shipped config.
        overrides: `KEY=VALUE` strings that replace config fields.
        device: The backend to compute on.
        threads: The number of CPU threads, or None for the default.
    """
    return profile_model(read_config(config, overrides), device, threads)


def list_datasets() -> dict[str, Path | None]:
    """Return the directory of each named dataset, or None if it is not on this machine."""
    return {name: storage.find_dataset_directory(dataset) for name, dataset in catalog.DATASETS.items()}


def fetch_dataset(name: str, mirror: str | None = None) -> Path:
    """Download the missing or corrupt files of a named dataset, and return its directory.

    Args:
        name: A name from `list_datasets`.
        mirror: A URL that serves `NAME/FILE`. Defaults to `$MLCLI_MIRROR`, or else the dataset's own mirrors.

    Raises:
        InputError: If the name is unknown, or the download fails.
    """
    directory, _ = download.fetch_dataset(catalog.get_dataset(name), mirror)
    return directory


def add_dataset(name: str, path: str | Path) -> Path:
    """Copy the files of a named dataset from disk, and return its directory.

    Args:
        name: A name from `list_datasets`.
        path: A file, a tar or zip archive, or a directory that contains these at any depth.

    Raises:
        InputError: If the name is unknown, or `path` lacks the dataset's files.
    """
    directory, _ = local_import.import_dataset(catalog.get_dataset(name), Path(path))
    return directory
