"""Named datasets such as MNIST: their catalog, their storage on disk, and downloading or importing their files."""

from pathlib import Path

from mlcli.data.datasets import catalog, storage

DATASET_NAMES = tuple(catalog.DATASETS)


def locate_dataset(name: str) -> Path:
    """Return the directory that holds all files of a dataset, downloading the missing ones.

    Files that are already present are not verified against their checksums.

    Raises:
        InputError: If `name` is not in the catalog, or the download fails.
    """
    dataset = catalog.get_dataset(name)
    if directory := storage.find_dataset_directory(dataset):
        return directory

    from mlcli.data.datasets.download import download_files  # requests is slow to import

    directory = storage.get_download_directory(dataset)
    download_files(dataset, storage.list_missing_files(dataset, directory))
    return directory
