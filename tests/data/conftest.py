import pytest

from mlcli.data import cache


@pytest.fixture
def empty_workspace(tmp_path, monkeypatch):
    """An empty working directory, with the prepared-data cache in cache/."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLCLI_CACHE", "cache")


@pytest.fixture
def lower_size_limits(empty_workspace, monkeypatch):
    """A function that makes small files count as large, so that they are streamed, cached and memory-mapped."""

    def lower_limits(block_bytes=200):
        monkeypatch.setattr(cache, "BLOCK_BYTES", block_bytes)
        monkeypatch.setattr(cache, "MIN_CACHED_BYTES", 5 * block_bytes)
        monkeypatch.setattr("mlcli.utils.encoding._CHUNK_BYTES", 5 * block_bytes)

    return lower_limits
