"""The types of file that sources accept, by suffix."""

import enum
from collections.abc import Collection
from pathlib import Path

from mlcli.errors import InputError, Location


class FileType(enum.StrEnum):
    """What a path holds, judged by its suffix. The values appear in error messages."""

    DIRECTORY = "a directory"
    IMAGE = "an image"
    TABLE = "a table"
    ARRAYS = "a NumPy file"
    SPREADSHEET = "a spreadsheet"
    PARQUET = "a Parquet file"
    JSON_LINES = "a JSON Lines file"
    ARCHIVE = "an archive"


FILE_SUFFIXES = {
    FileType.IMAGE: {
        *(".avif", ".bmp", ".gif", ".heic", ".heif", ".hif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".pbm"),
        *(".pgm", ".png", ".pnm", ".ppm", ".tga", ".tif", ".tiff", ".webp"),
    },
    FileType.TABLE: {".csv", ".tsv"},
    FileType.ARRAYS: {".npy", ".npz"},
    FileType.SPREADSHEET: {".xls", ".xlsx", ".xlsm", ".xlsb", ".ods"},
    FileType.PARQUET: {".parquet", ".pq"},
    FileType.JSON_LINES: {".jsonl", ".ndjson"},
    FileType.ARCHIVE: {".zip", ".tar", ".tgz", ".7z", ".rar"},
}
_CONVERSION_HINTS = {
    FileType.ARCHIVE: "Extract it.",
}


def has_suffix_of(path: Path, file_type: FileType) -> bool:
    return path.suffix.lower() in FILE_SUFFIXES[file_type]


def require_file_type(path: Path, accepted_types: Collection[FileType], requirement: str) -> None:
    """Raise InputError if `path` has a known type that is not accepted. Unknown suffixes are left to the reader.

    `requirement` completes the sentence "The path is an image, but ...".
    """
    file_type: FileType | None = FileType.DIRECTORY
    if not path.is_dir():
        file_type = next((candidate for candidate in FILE_SUFFIXES if has_suffix_of(path, candidate)), None)
    if file_type is not None and file_type not in accepted_types:
        hint = _CONVERSION_HINTS.get(file_type, "Check the path.")
        raise InputError(f"The path is {file_type}, but {requirement}. {hint}", Location(str(path)))
