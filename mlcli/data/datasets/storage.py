"""The directories that hold named datasets, and verification of the files in them."""

import contextlib
import filecmp
import gzip
import hashlib
import io
import logging
import os
import re
import shutil
import zlib
from collections.abc import Sequence
from pathlib import Path

from mlcli.data.datasets import catalog
from mlcli.data.datasets.catalog import DatasetFile, NamedDataset
from mlcli.data.sources import idx
from mlcli.errors import InputError
from mlcli.utils import resources
from mlcli.utils.filesystem import get_data_directory, get_default_cache_directory, write_atomically

_IDX_NAME_PATTERN = re.compile(r"(?P<split>train|t10k)-(?P<content>images|labels)-idx")

logger = logging.getLogger(__name__)


def get_datasets_root() -> Path:
    """Return `$MLCLI_DATA`, or else `./datasets` if it exists, or else `datasets` in the user's data directory."""
    if configured_root := os.environ.get("MLCLI_DATA"):
        return Path(configured_root)
    user_root = _move_cached_datasets(get_default_cache_directory() / "datasets", get_data_directory() / "datasets")
    local_root = Path("datasets")
    return local_root if local_root.is_dir() else user_root


def get_download_directory(dataset: NamedDataset) -> Path:
    """Return the directory that downloaded and imported files are written to."""
    return get_datasets_root().absolute() / dataset.name


def find_dataset_directory(dataset: NamedDataset) -> Path | None:
    """Return the download directory or else the shipped copy if it has every file, and otherwise None."""
    for directory in (get_download_directory(dataset), resources.DATASET_DIRECTORY / dataset.name):
        if not list_missing_files(dataset, directory):
            return directory
    return None


def list_missing_files(dataset: NamedDataset, directory: Path) -> list[DatasetFile]:
    """List the files that `directory` lacks. Only names are checked, so no file is read."""
    return [file for file in dataset.files if not _is_present(file, directory)]


def list_missing_or_corrupt_files(dataset: NamedDataset, directory: Path) -> list[DatasetFile]:
    return [file for file in dataset.files if not _is_present(file, directory) or _is_corrupt(file, directory)]


def save_file(file: DatasetFile, content: bytes, directory: Path) -> None:
    """Write `content` atomically under the file's standard name, compressing it if that name requires gzip."""
    if file.name.endswith(".gz") and not content.startswith(idx.GZIP_MAGIC):
        content = gzip.compress(content, compresslevel=1)
    directory.mkdir(parents=True, exist_ok=True)
    write_atomically(directory / file.name, content)


def identify_file(name: str, content: bytes, candidates: Sequence[DatasetFile]) -> DatasetFile | None:
    """Return the candidate that `content` is a copy of, or None.

    Candidates are matched by checksum. One that has no checksum is matched by `name` and exact size.
    """
    checksum = hashlib.sha256(content).hexdigest()
    uncompressed_checksum = checksum
    if content.startswith(idx.GZIP_MAGIC) and any(file.uncompressed_sha256 for file in candidates):
        uncompressed_content = decompress_gzip(content, get_max_file_size(candidates))
        uncompressed_checksum = hashlib.sha256(uncompressed_content).hexdigest()
    for file in candidates:
        if checksum == file.sha256 or uncompressed_checksum == file.uncompressed_sha256:
            return file
        if file.sha256 is None and name == file.name and len(content) == file.max_bytes:
            return file
    return None


def get_max_file_size(files: Sequence[DatasetFile]) -> int:
    """Return the size in bytes above which content cannot be any of `files`."""
    return max(file.max_bytes for file in files)


def decompress_gzip(content: bytes, size_limit: int) -> bytes:
    """Decompress at most one byte more than `size_limit`. Corrupt content gives an empty result."""
    try:
        return gzip.GzipFile(fileobj=io.BytesIO(content)).read(size_limit + 1)
    except EOFError, gzip.BadGzipFile, zlib.error:
        return b""


def _move_cached_datasets(cache_root: Path, data_root: Path) -> Path:
    """Move the datasets that mlcli 0.1.0 stored in `cache_root`, and return the root that holds them.

    Every file is copied before any is deleted, so a failure leaves `cache_root` complete. A link replaces each
    directory, because configs may contain its path.
    """
    names = [name for name in catalog.DATASETS if (cache_root / name).is_dir()]
    names = [name for name in names if (cache_root / name).resolve() != (data_root / name).resolve()]  # not linked
    if not names:
        return data_root

    from filelock import FileLock  # slow to import

    try:
        data_root.mkdir(parents=True, exist_ok=True)
        with FileLock(data_root.with_suffix(".lock")):
            # Another process may have moved them while this one waited for the lock.
            sources = [cache_root / name for name in names if (cache_root / name).is_dir()]
            for source in sources:
                _copy_dataset(source, data_root / source.name)
            for source in sources:
                _remove_dataset(source)
                with contextlib.suppress(OSError):  # on Windows, links require a privilege
                    source.symlink_to(data_root / source.name, target_is_directory=True)
                logger.info("Moved %s to %s.", source, data_root / source.name)
    except OSError as error:
        logger.warning("Cannot move the datasets in %s to %s: %s. Do not delete them.", cache_root, data_root, error)
        return cache_root if all((cache_root / name).is_dir() for name in names) else data_root
    return data_root


def _copy_dataset(source: Path, destination: Path) -> None:
    """Copy the files that `destination` lacks. A file that it has with other content is kept under a hidden name."""
    if source.is_symlink() and not destination.exists():
        destination.symlink_to(source.resolve(), target_is_directory=True)
        return
    for path in source.rglob("*", recurse_symlinks=True):
        if not path.is_file():
            continue
        copy_path = destination / path.relative_to(source)
        if copy_path.exists() and not filecmp.cmp(path, copy_path, shallow=False):
            copy_path = copy_path.with_name(f".{path.name}.old")
        copy_path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(copy_path, path.read_bytes())


def _remove_dataset(directory: Path) -> None:
    if directory.is_symlink():
        directory.unlink()
    else:
        shutil.rmtree(directory)


def _is_present(file: DatasetFile, directory: Path) -> bool:
    """An idx file counts as present under any name that the idx reader accepts."""
    if (directory / file.name).is_file():
        return True
    match = _IDX_NAME_PATTERN.match(file.name)
    if not match or not directory.is_dir():
        return False
    split = "train" if match["split"] == "train" else "test"
    try:
        return idx.find_file(directory, split, match["content"]) is not None
    except InputError:  # several files match, which the reader reports when it loads them
        return True


def _is_corrupt(file: DatasetFile, directory: Path) -> bool:
    """A file under a nonstandard name was put there by the user, and is not verified."""
    path = directory / file.name
    if not path.is_file():
        return False
    if path.stat().st_size > file.max_bytes:
        return True
    return identify_file(file.name, path.read_bytes(), [file]) is None
