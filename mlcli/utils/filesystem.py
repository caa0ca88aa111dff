"""The user's cache and data directories, and atomic file writes."""

import contextlib
import os
import sys
import time
import uuid
from pathlib import Path

import platformdirs

_REPLACE_RETRY_COUNT = 40
_REPLACE_RETRY_SECONDS = 0.05


def get_cache_directory() -> Path:
    """Return `MLCLI_CACHE` if it is set, and otherwise the user's cache directory."""
    return Path(os.environ.get("MLCLI_CACHE") or get_default_cache_directory())


def get_default_cache_directory() -> Path:
    try:
        return platformdirs.user_cache_path("mlcli")
    except RuntimeError:  # no home directory, as in some containers: writes then fail like any read-only cache
        return Path(os.devnull)


def get_data_directory() -> Path:
    """Return the user's directory for files that mlcli cannot recreate."""
    try:
        return platformdirs.user_data_path("mlcli")
    except RuntimeError:  # no home directory
        return Path(os.devnull)


def write_atomically(path: Path, content: bytes) -> None:
    """Write `content` so that a crash or a power failure leaves either the old file or the complete new one."""
    temporary_path = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        with temporary_path.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        _replace_file(temporary_path, path)
    finally:
        temporary_path.unlink(missing_ok=True)
    sync_directory(path.parent)


def sync_directory(directory: Path) -> None:
    """Flush the entries of `directory` to disk, so that a rename in it survives a power failure."""
    if sys.platform == "win32":  # it cannot open a directory
        return
    with contextlib.suppress(OSError):  # some network file systems cannot sync a directory
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _replace_file(source: Path, destination: Path) -> None:
    """Retries, because Windows refuses while another process, such as `mlcli runs`, has `destination` open."""
    for _ in range(_REPLACE_RETRY_COUNT):
        with contextlib.suppress(PermissionError):
            source.replace(destination)
            return
        time.sleep(_REPLACE_RETRY_SECONDS)
    source.replace(destination)
