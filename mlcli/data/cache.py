"""The on-disk cache of prepared data.

Large arrays are written once, block by block, and then memory-mapped, so a dataset need not fit in memory.

A cache entry is a directory named `<origin>-<state>-<key>`, after three hashes:

    origin  the source path and the name of the content, such as "features"
    state   `CACHE_FORMAT`, and the sizes and timestamps of the source files
    key     the parameters that the content was computed with

Entries are copies of the user's data, so only the user can read them.
"""

import contextlib
import errno
import hashlib
import json
import logging
import math
import mmap
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Self

import numpy as np
from numpy.typing import DTypeLike

from mlcli.errors import InputError
from mlcli.utils import memory, progress
from mlcli.utils.filesystem import get_cache_directory
from mlcli.utils.shapes import Shape

# Increment when a reader, parser or encoder gives another result for the same files, to invalidate existing entries.
CACHE_FORMAT = 3

MIN_CACHED_BYTES = 64_000_000  # smaller data stays in memory
BLOCK_BYTES = 8_000_000

_MAX_ENTRIES_PER_ORIGIN = 3
_MAX_UNUSED_SECONDS = 30 * 24 * 3600
_PRIVATE_DIRECTORY_MODE = 0o700
_PRIVATE_FILE_MODE = 0o600
_HASH_LENGTH = 16
_ENTRY_GLOB = "-".join(["[0-9a-f]" * _HASH_LENGTH] * 3)

EntryWriter = Callable[[Path], object]  # fills the empty directory of a new entry

logger = logging.getLogger(__name__)


def iterate_block_slices(row_count: int, row_bytes: int) -> Iterator[slice]:
    """Partition `row_count` rows into consecutive slices of about `BLOCK_BYTES`."""
    rows_per_block = max(1, BLOCK_BYTES // max(1, row_bytes))
    for start in range(0, row_count, rows_per_block):
        yield slice(start, start + rows_per_block)


def iterate_blocks(array: np.ndarray) -> Iterator[np.ndarray]:
    """Partition `array` along its first axis into views of about `BLOCK_BYTES`."""
    for rows in iterate_block_slices(len(array), array[:1].nbytes):
        yield array[rows]


def track_progress[Item](
    items: Iterable[Item], total: int, get_size: Callable[[Item], int] = lambda _: 1
) -> Iterator[Item]:
    """Yield `items`, advancing the progress display by `get_size(item)` out of `total` after each."""
    with progress.track_task("Preparing the data", total) as task:
        for item in items:
            yield item
            task.completed += get_size(item)


@dataclass(frozen=True)
class FileCache:
    """The cache entries that derive from one file or directory in its current state."""

    path: Path
    state_hash: str
    total_bytes: int

    @classmethod
    def for_path(cls, path: Path, files: Sequence[Path] = ()) -> Self:
        """Record the state of the file `path`, or of the given `files` in the directory `path`."""
        stats = {os.path.relpath(file, path): file.stat() for file in files or [path]}
        states = [(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats.items()]
        total_bytes = sum(stat.st_size for stat in stats.values())
        return cls(path, _hash_values(CACHE_FORMAT, states), total_bytes)

    @property
    def is_large(self) -> bool:
        return self.total_bytes >= MIN_CACHED_BYTES

    def get_json(self, name: str, key: object, compute: Callable[[], Any]) -> Any:
        """Return the JSON-serializable result of `compute`, which is cached only if the source is large."""
        if not self.is_large:
            return compute()

        def write_json(directory: Path) -> None:
            (directory / "value.json").write_text(json.dumps(compute()))

        return json.loads((self.get_entry(name, key, write_json) / "value.json").read_text())

    def get_array(
        self,
        name: str,
        key: object,
        shape: Shape,
        dtype: DTypeLike,
        blocks: Iterable[np.ndarray],
        always_cache: bool = False,
    ) -> np.ndarray:
        """Return the concatenation of `blocks`: memory-mapped from the cache if it is large, and otherwise in memory.

        Args:
            name: See `get_entry`.
            key: See `get_entry`.
            shape: Shape of the result.
            dtype: Data type of the result.
            blocks: Consecutive parts of the result in C order. Not consumed on a cache hit.
            always_cache: Cache a small array too, because it is slow to compute.
        """
        if _count_bytes(shape, dtype) < MIN_CACHED_BYTES and not always_cache:
            return _concatenate_blocks(shape, dtype, blocks)

        def write_array(directory: Path) -> None:
            with (directory / "array").open("wb") as file:
                _write_blocks(file, shape, dtype, blocks)

        entry = self.get_entry(name, key, write_array)
        return np.asarray(np.memmap(entry / "array", dtype, "r", shape=shape))

    def get_entry(self, name: str, key: object, write: EntryWriter) -> Path:
        """Return the directory of a cache entry, creating it on a cache miss.

        Args:
            name: What the entry holds, such as "features". Shown in the log.
            key: The parameters that the content depends on. Its `repr` is hashed.
            write: Fills the entry's directory.

        Raises:
            InputError: If the cache directory cannot be written.
        """
        from filelock import FileLock  # slow to import

        origin_hash = _hash_values(str(self.path.resolve()), name)
        entry = _get_entries_directory() / f"{origin_hash}-{self.state_hash}-{_hash_values(key)}"
        with contextlib.suppress(OSError):
            os.utime(entry)  # eviction reads the modification time as the time of last use
        if _is_complete(entry):
            return entry
        logger.info("Caching the %s of %s in %s.", name, self.path, entry.parent)
        with _open_entries_directory() as directory, FileLock(directory / "lock", mode=_PRIVATE_FILE_MODE):
            if not _is_complete(entry):  # another process may have created it while this one waited for the lock
                _create_entry(entry, write)
        return entry


def create_temporary_array(shape: Shape, dtype: DTypeLike, blocks: Iterable[np.ndarray]) -> np.ndarray:
    """Concatenate `blocks`. A large result is memory-mapped from a file that is deleted with the array."""
    if _count_bytes(shape, dtype) < MIN_CACHED_BYTES:
        return _concatenate_blocks(shape, dtype, blocks)
    with _open_entries_directory() as directory, tempfile.TemporaryFile(dir=directory) as file:
        _write_blocks(file, shape, dtype, blocks)
        return np.asarray(np.memmap(file, dtype, "r", shape=shape))


def advise_random_access(array: np.ndarray) -> None:
    """Disable read-ahead for a memory-mapped array that exceeds half of the installed memory.

    Otherwise each page fault reads hundreds of neighboring samples and evicts others from the page cache.
    """
    buffer: Any = array
    while isinstance(buffer, np.ndarray):
        buffer = buffer.base
    if isinstance(buffer, mmap.mmap) and len(buffer) > memory.get_total_memory() / 2 and sys.platform != "win32":
        buffer.madvise(mmap.MADV_RANDOM)


def _count_bytes(shape: Shape, dtype: DTypeLike) -> int:
    return math.prod(shape) * np.dtype(dtype).itemsize


def _concatenate_blocks(shape: Shape, dtype: DTypeLike, blocks: Iterable[np.ndarray]) -> np.ndarray:
    values = np.empty(math.prod(shape), dtype)
    offset = 0
    for block in blocks:
        values[offset : offset + block.size] = block.ravel()
        offset += block.size
    return values.reshape(shape)


def _write_blocks(file: IO[bytes], shape: Shape, dtype: DTypeLike, blocks: Iterable[np.ndarray]) -> None:
    required_bytes = _count_bytes(shape, dtype)
    free_bytes = shutil.disk_usage(_get_entries_directory()).free
    if required_bytes > free_bytes:
        raise OSError(errno.ENOSPC, f"{required_bytes / 1e6:,.0f} MB are required, and {free_bytes / 1e6:,.0f} MB free")
    for block in track_progress(blocks, math.prod(shape), np.size):
        file.write(np.ascontiguousarray(block, dtype).data)
    file.flush()


def _hash_values(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:_HASH_LENGTH]


def _get_entries_directory() -> Path:
    return get_cache_directory() / "prepared"


@contextlib.contextmanager
def _open_entries_directory() -> Iterator[Path]:
    """Create and yield the directory of the cache entries, and convert any OSError in the block to an InputError."""
    directory = _get_entries_directory()
    try:
        directory.mkdir(_PRIVATE_DIRECTORY_MODE, parents=True, exist_ok=True)
        directory.chmod(_PRIVATE_DIRECTORY_MODE)  # it may have existed with another mode
        yield directory
    except OSError as error:
        raise InputError(
            f"Cannot write prepared data to {directory}: {error.strerror or error}. "
            "Free disk space, or set MLCLI_CACHE to another directory."
        ) from None


def _create_entry(entry: Path, write: EntryWriter) -> None:
    """Create `entry` atomically: write and fsync a staging directory, then rename it."""
    staging_directory = entry.with_name("unfinished")
    for directory in (staging_directory, entry, *_find_evictable_entries(entry)):
        shutil.rmtree(directory, ignore_errors=True)  # existing memory maps of deleted files stay valid
    staging_directory.mkdir(_PRIVATE_DIRECTORY_MODE)
    try:
        write(staging_directory)
        for path in staging_directory.iterdir():
            path.chmod(_PRIVATE_FILE_MODE)
            with path.open("r+b") as file:
                os.fsync(file.fileno())
        _get_size_marker(staging_directory).touch(_PRIVATE_FILE_MODE)
        staging_directory.rename(entry)
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)


def _find_evictable_entries(new_entry: Path) -> list[Path]:
    """Return the entries that are long unused, or that share `new_entry`'s origin and are stale or least recent."""
    origin_hash, state_hash, _ = new_entry.name.split("-")
    last_used = {entry: entry.stat().st_mtime for entry in new_entry.parent.glob(_ENTRY_GLOB)}
    current_prefix = f"{origin_hash}-{state_hash}"
    current_entries = [entry for entry in last_used if entry.name.startswith(current_prefix) and entry != new_entry]
    current_entries.sort(key=lambda entry: last_used[entry], reverse=True)
    retained_entries = current_entries[: _MAX_ENTRIES_PER_ORIGIN - 1]

    expiry_time = time.time() - _MAX_UNUSED_SECONDS
    evictable_entries = []
    for entry, timestamp in last_used.items():
        is_superseded = entry.name.startswith(origin_hash) and entry not in retained_entries
        if is_superseded or timestamp < expiry_time:
            evictable_entries.append(entry)
    return evictable_entries


def _get_size_marker(entry: Path) -> Path:
    """Return the path of the empty file whose name is the entry's total size, which detects truncated files."""
    total_bytes = sum(file.stat().st_size for file in entry.iterdir())
    return entry / f"{total_bytes}.size"


def _is_complete(entry: Path) -> bool:
    return entry.is_dir() and _get_size_marker(entry).exists()
