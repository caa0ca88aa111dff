import os
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from mlcli.data import cache
from mlcli.errors import InputError
from mlcli.utils import memory, progress
from tests.data.helpers import list_cache_entries, load_classification_splits


@pytest.fixture(autouse=True)
def source_file(empty_workspace):
    Path("source").touch()


def get_cached_array(key=None, blocks=None):
    file_cache = cache.FileCache.for_path(Path("source"))
    return file_cache.get_array("ones", key, (4,), float, blocks or [np.ones(4)], always_cache=True)


def test_new_cache_format_invalidates_entries(monkeypatch):
    get_cached_array()
    assert get_cached_array(blocks=[np.zeros(4)]).all()
    monkeypatch.setattr(cache, "CACHE_FORMAT", cache.CACHE_FORMAT + 1)
    assert not get_cached_array(blocks=[np.zeros(4)]).any()


@pytest.mark.skipif(sys.platform == "win32", reason="has no POSIX permissions")
@pytest.mark.parametrize("directory_exists", [False, True])
def test_other_users_cannot_read_the_cache(directory_exists):
    directory = Path("cache/prepared")
    if directory_exists:
        directory.mkdir(parents=True)
        directory.chmod(0o755)
    get_cached_array()
    assert {path.stat().st_mode & 0o077 for path in [directory, *directory.rglob("*")]} == {0}


def test_only_least_recently_used_and_expired_entries_are_evicted():
    get_cached_array("first")
    (first_entry,) = list_cache_entries()
    for key in range(5):
        get_cached_array("first")
        get_cached_array(key)
    assert len(list_cache_entries()) == 3
    assert first_entry in list_cache_entries()

    unrelated_directory = Path("cache/prepared/unrelated")
    unrelated_directory.mkdir()
    for path in (first_entry, unrelated_directory):
        os.utime(path, (0, 0))
    entries_before = list_cache_entries()
    cache.FileCache.for_path(Path("source")).get_entry("other", None, lambda entry: (entry / "file").write_text("text"))
    assert entries_before - list_cache_entries() == {first_entry}


def test_interrupted_or_damaged_entry_is_recreated():
    def generate_interrupted_blocks():
        yield np.zeros(2)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        get_cached_array(blocks=generate_interrupted_blocks())
    assert not list_cache_entries()

    Path("cache/prepared/unfinished").mkdir()  # as a killed process leaves it
    assert get_cached_array().all()

    (entry,) = list_cache_entries()
    (entry / "array").write_bytes(b"short")
    assert get_cached_array().all()


def test_insufficient_disk_space_raises_before_writing():
    oversized_shape = (2 * shutil.disk_usage(".").total,)
    with pytest.raises(InputError, match=r"MB are required.*MLCLI_CACHE"):
        cache.FileCache.for_path(Path("source")).get_array("bytes", None, oversized_shape, np.uint8, [])


def test_progress_advances_by_item_size():
    assert [progress.get_active_tasks()[-1].completed for _ in cache.track_progress([2, 3, 1], 6, int)] == [0, 2, 5]
    assert not progress.get_active_tasks()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("total_memory", "expects_random_access"), [(10**4, True), (10**9, False)])
def test_read_ahead_is_disabled_only_for_data_that_exceeds_memory(
    total_memory, expects_random_access, lower_size_limits, monkeypatch
):
    lower_size_limits()
    monkeypatch.setattr(memory, "get_total_memory", lambda: total_memory)
    np.savez("data.npz", x=np.ones((100, 8, 8, 3)), y=np.arange(100) % 2)
    inputs = load_classification_splits("npz", "data.npz").train.inputs[0]
    mapping = Path("/proc/self/smaps").read_text().partition(f"{inputs.ctypes.data:x}-")[2]
    mapping_flags = re.search("VmFlags:(.*)", mapping)[1].split()
    assert ("rr" in mapping_flags) == expects_random_access
