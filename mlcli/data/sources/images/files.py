"""Scanning a directory tree for image files, and counting the files that are not used."""

import collections
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from mlcli.data.sources.file_types import FileType, has_suffix_of
from mlcli.errors import InputError, Location
from mlcli.utils.formatting import format_count

_HIDDEN_PREFIXES = (".", "__MACOSX")
_MAX_LISTED_SUFFIXES = 5


@dataclass(frozen=True, eq=False)
class Directory:
    """A scanned directory.

    Attributes:
        path: Its path.
        images: The image files directly in it, sorted by name.
        subdirectories: Its subdirectories that are not hidden, sorted by name.
        other_paths: Its hidden entries, and its files that are not images.
    """

    path: Path
    images: list[Path]
    subdirectories: list[Directory]
    other_paths: list[Path]

    @property
    def name(self) -> str:
        """Bytes that are not UTF-8, as archives from other systems contain, are escaped for run.json."""
        return os.fsencode(self.path.name).decode(errors="backslashreplace")

    @property
    def has_images(self) -> bool:
        """Whether it has an image at any depth."""
        return any(directory.images for directory in self.walk())

    @property
    def image_directories(self) -> list[Directory]:
        return [directory for directory in self.subdirectories if directory.has_images]

    def walk(self) -> Iterator[Directory]:
        """Yield this directory and all directories below it."""
        yield self
        for subdirectory in self.subdirectories:
            yield from subdirectory.walk()

    def list_images(self) -> list[Path]:
        """Return the image files at any depth, sorted by path."""
        if not self.subdirectories:
            return list(self.images)  # comparing paths is slow
        return sorted(image for directory in self.walk() for image in directory.images)

    def list_other_paths(self) -> list[Path]:
        return [path for directory in self.walk() for path in directory.other_paths]


def scan_directory(path: Path, ancestors: tuple[Path, ...] = ()) -> Directory:
    """Scan `path` recursively, following symbolic links.

    `ancestors` holds the resolved directories of the enclosing calls, to detect link cycles.
    """
    resolved_path = path.resolve()
    if any(ancestor.is_relative_to(resolved_path) for ancestor in ancestors):
        raise InputError(
            f"The symbolic link leads back to its ancestor {resolved_path}. Remove the link.", Location(str(path))
        )
    directory = Directory(path, [], [], [])
    for entry in sorted(os.scandir(path), key=lambda entry: entry.name):  # an entry knows its type without `stat`
        entry_path = path / entry.name
        target = entry_path if entry.is_symlink() else entry  # an entry would raise for a link to itself
        if entry.name.startswith(_HIDDEN_PREFIXES):
            directory.other_paths.append(entry_path)
        elif target.is_dir():
            directory.subdirectories.append(scan_directory(entry_path, (*ancestors, resolved_path)))
        elif target.is_file() and has_suffix_of(entry_path, FileType.IMAGE):
            directory.images.append(entry_path)
        else:
            directory.other_paths.append(entry_path)
    return directory


def describe_other_paths(paths: Iterable[Path]) -> list[str]:
    """Count the `other_paths` of directories by the reason why they are not read, and name each broken link."""
    descriptions = []
    hidden_count = 0
    suffix_counts = collections.Counter[str]()
    for path in paths:
        if path.name.startswith(_HIDDEN_PREFIXES):
            hidden_count += 1
        elif path.is_file():
            suffix_counts[path.suffix.lower() or "no suffix"] += 1
        else:
            descriptions.append(f"{path}: a broken link, or not a regular file")
    if suffix_counts:
        counts = [f"{suffix}: {count:,}" for suffix, count in suffix_counts.most_common(_MAX_LISTED_SUFFIXES)]
        descriptions.append(
            f"{format_count(suffix_counts.total(), 'file')} without a supported image suffix ({', '.join(counts)})"
        )
    if hidden_count:
        descriptions.append(format_count(hidden_count, "hidden file"))
    return descriptions
