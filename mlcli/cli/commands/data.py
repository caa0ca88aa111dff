"""`mlcli data`: list, download and add named datasets."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypedDict

from typer import Argument, Option, Typer

from mlcli.cli.completion import complete_dataset
from mlcli.cli.options import JsonOption
from mlcli.utils.formatting import format_count

if TYPE_CHECKING:
    from mlcli.data.datasets.catalog import DatasetFile, NamedDataset

app = Typer(
    name="data", help="List, download and add named datasets.", epilog="Example: mlcli data list", no_args_is_help=True
)

DatasetArgument = Annotated[
    str, Argument(metavar="NAME", description="A dataset from `mlcli data list`.", autocompletion=complete_dataset)
]


class DatasetEntry(TypedDict):
    name: str
    description: str
    present: bool
    folder: str | None
    credit: str
    licence: str


class DatasetListDocument(TypedDict):
    home: str  # the directory for new datasets
    datasets: list[DatasetEntry]


class InstalledDatasetDocument(DatasetEntry):
    """The document of `data fetch` and `data add`."""

    new_files: list[str]


@app.command("list", epilog="Example: mlcli data list --json")
def run_list_command(as_json: JsonOption = False) -> None:
    """List the named datasets and their local directories."""
    from mlcli.cli.ui.console import print_json
    from mlcli.data.datasets import catalog, storage

    directories = {dataset: storage.find_dataset_directory(dataset) for dataset in catalog.DATASETS.values()}
    datasets_root = storage.get_datasets_root().absolute()
    if as_json:
        entries = [_build_dataset_entry(dataset, directory) for dataset, directory in directories.items()]
        print_json(DatasetListDocument(home=str(datasets_root), datasets=entries))
    else:
        _print_datasets(directories, datasets_root)


@app.command("fetch", epilog="Example: mlcli data fetch fashion-mnist")
def run_fetch_command(
    name: DatasetArgument,
    mirror: Annotated[
        str | None, Option(metavar="URL", description="Download only from URL/NAME/.  [default: $MLCLI_MIRROR]")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Download the missing or corrupt files of a dataset."""
    from mlcli.cli.ui.console import print_json
    from mlcli.cli.ui.progress import show_progress
    from mlcli.data.datasets import catalog, download

    dataset = catalog.get_dataset(name)
    with show_progress("Fetching"):
        directory, new_files = download.fetch_dataset(dataset, mirror)
    if as_json:
        print_json(_build_installed_document(dataset, directory, new_files))
    else:
        _print_installed_dataset(dataset, directory, new_files)


@app.command("add", epilog="Example: mlcli data add tang chinese-poetry-2.0.1.tgz")
def run_add_command(
    name: DatasetArgument,
    source_path: Annotated[Path, Argument(metavar="PATH", description="A directory, a file, or a tar or zip archive.")],
    as_json: JsonOption = False,
) -> None:
    """Copy the files of a dataset from disk, for offline use."""
    from mlcli.cli.ui.console import print_json
    from mlcli.cli.ui.progress import show_progress
    from mlcli.data.datasets import catalog, local_import

    dataset = catalog.get_dataset(name)
    with show_progress("Copying"):
        directory, new_files = local_import.import_dataset(dataset, source_path)
    if as_json:
        print_json(_build_installed_document(dataset, directory, new_files))
    else:
        _print_installed_dataset(dataset, directory, new_files)


def _build_dataset_entry(dataset: NamedDataset, directory: Path | None) -> DatasetEntry:
    return {
        "name": dataset.name,
        "description": dataset.description,
        "present": directory is not None,
        "folder": str(directory) if directory else None,
        "credit": dataset.credit,
        "licence": dataset.license,
    }


def _build_installed_document(
    dataset: NamedDataset, directory: Path, new_files: Sequence[DatasetFile]
) -> InstalledDatasetDocument:
    return {**_build_dataset_entry(dataset, directory), "new_files": [file.name for file in new_files]}


def _format_attribution(dataset: NamedDataset) -> str:
    return f"{dataset.credit}; {dataset.license}"


def _print_datasets(directories: Mapping[NamedDataset, Path | None], datasets_root: Path) -> None:
    from mlcli.cli.ui.console import stdout_console
    from mlcli.cli.ui.tables import create_table

    table = create_table("name", "description", "directory", "credit and license", text_column_count=4)
    table.columns[0].no_wrap = True
    for dataset, directory in directories.items():
        table.add_row(dataset.name, dataset.description, str(directory or "absent"), _format_attribution(dataset))
    stdout_console.print(table)
    stdout_console.print(f"New datasets are stored in {datasets_root}", style="dim")


def _print_installed_dataset(dataset: NamedDataset, directory: Path, new_files: Sequence[DatasetFile]) -> None:
    from mlcli.cli.ui.console import stdout_console

    changes = format_count(len(new_files), "new file") if new_files else "already complete"
    stdout_console.print(f"{dataset.name} is in {directory} ({changes})", style="bold green")
    stdout_console.print(_format_attribution(dataset), style="dim")
