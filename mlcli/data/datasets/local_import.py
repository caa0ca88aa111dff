"""Importing a dataset's files from a local directory, file or archive, for a machine without network access.

Archives are read in memory: the name of a member never becomes a path on disk.
"""

import logging
import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path, PureWindowsPath
from typing import IO

from mlcli.data.datasets import storage
from mlcli.data.datasets.catalog import DatasetFile, NamedDataset, format_file_names
from mlcli.errors import InputError, Location

logger = logging.getLogger(__name__)

# zipfile raises RuntimeError for an encrypted member or an unsupported compression method.
_ARCHIVE_ERRORS = (tarfile.TarError, zipfile.BadZipFile, lzma.LZMAError, zlib.error, EOFError, OSError, RuntimeError)
_CHUNK_BYTES = 1 << 20


def import_dataset(dataset: NamedDataset, source: Path) -> tuple[Path, list[DatasetFile]]:
    """Copy the dataset's missing or corrupt files from `source`.

    Args:
        dataset: The catalog entry.
        source: A file, a tar or zip archive, or a directory that contains these at any depth.

    Returns:
        The dataset's directory and the files that were copied.

    Raises:
        InputError: If the dataset is still incomplete. The files that `source` did provide are kept.
    """
    if not source.exists():
        raise InputError(f"{source} does not exist. Give a directory, a file, or a tar or zip archive.")
    directory = storage.get_download_directory(dataset)
    required_files = storage.list_missing_or_corrupt_files(dataset, directory)
    if not required_files:
        return directory, []

    search = _search_directory if source.is_dir() else _search_file
    contents = search(source, required_files)
    for file, content in contents.items():
        storage.save_file(file, content, directory)

    missing_files = [file for file in required_files if file not in contents]
    if missing_files:
        if contents:
            outcome = f"Added {format_file_names(list(contents))}"
        else:
            outcome = f"{source} contains no intact copy of a required file"
        hint = f"Run `mlcli data add {dataset.name} PATH` with the rest, or `mlcli data fetch {dataset.name}`."
        raise InputError(f"{outcome}. {directory} still lacks {format_file_names(missing_files)}. {hint}")
    return directory, required_files


def extract_files(
    archive: IO[bytes], archive_name: str, required_files: Sequence[DatasetFile]
) -> dict[DatasetFile, bytes]:
    """Return the content of each of `required_files` that a tar or zip archive contains.

    Raises:
        InputError: If the archive is corrupt, or a member's path is absolute or contains `..`.
    """
    read_members = _read_zip_members if zipfile.is_zipfile(archive) else _read_tar_members
    archive.seek(0)
    contents = {}
    try:
        for name, content in read_members(archive, storage.get_max_file_size(required_files)):
            if file := storage.identify_file(name, content, required_files):
                contents[file] = content
    except InputError as error:
        raise InputError(error.message, Location(archive_name)) from None
    except _ARCHIVE_ERRORS as error:
        message = f"The archive cannot be read ({error}). Download or copy it again."
        raise InputError(message, Location(archive_name)) from None
    return contents


def _search_directory(directory: Path, required_files: list[DatasetFile]) -> dict[DatasetFile, bytes]:
    """Search breadth first until all of `required_files` are found. Unreadable files are skipped with a warning."""
    contents: dict[DatasetFile, bytes] = {}
    for path in sorted(directory.rglob("*"), key=lambda path: (len(path.parts), path)):
        remaining_files = [file for file in required_files if file not in contents]
        if not remaining_files:
            break
        try:
            contents |= _search_file(path, remaining_files)
        except (InputError, OSError) as error:
            logger.warning("Skipped a file. %s", error)
    return contents


def _search_file(path: Path, required_files: list[DatasetFile]) -> dict[DatasetFile, bytes]:
    """Match `path` against `required_files`, first as a single file and then as an archive."""
    if not path.is_file():
        return {}
    if path.stat().st_size <= storage.get_max_file_size(required_files):
        content = path.read_bytes()
        if file := storage.identify_file(path.name, content, required_files):
            return {file: content}
    if not _is_archive(path):
        return {}
    with path.open("rb") as archive:
        return extract_files(archive, str(path), required_files)


def _is_archive(path: Path) -> bool:
    try:
        return zipfile.is_zipfile(path) or tarfile.is_tarfile(path)
    except EOFError, zlib.error:  # compressed, and corrupt before the end of the first tar header
        return False


def _read_tar_members(archive: IO[bytes], size_limit: int) -> Iterator[tuple[str, bytes]]:
    """Yield (base name, content) for each regular file of at most `size_limit` bytes."""
    with tarfile.open(fileobj=archive) as tar_file:
        for member in tar_file:
            name = _get_base_name(member.name)
            if not member.isfile() or member.size > size_limit:
                continue
            if stream := tar_file.extractfile(member):
                yield name, stream.read(size_limit)
        while tar_file.fileobj.read(_CHUNK_BYTES):  # the decompressor verifies its checksum at the end of the stream
            pass


def _read_zip_members(archive: IO[bytes], size_limit: int) -> Iterator[tuple[str, bytes]]:
    """Yield (base name, content) for each file of at most `size_limit` bytes."""
    with zipfile.ZipFile(archive) as zip_file:
        for member in zip_file.infolist():
            name = _get_base_name(member.filename)
            if member.is_dir() or member.file_size > size_limit:
                continue
            with zip_file.open(member) as stream:
                yield name, stream.read(size_limit)


def _get_base_name(member_path: str) -> str:
    """Return the last component of a member's path, rejecting a path that leaves the archive."""
    path = PureWindowsPath(member_path)  # recognizes both separators, and drive letters
    if path.anchor or ".." in path.parts:
        raise InputError(f"The archive is unsafe: the path {member_path!r} points outside it. Get another copy.")
    return path.name
