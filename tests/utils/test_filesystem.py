import os
import sys
import threading

import pytest

from mlcli.utils.filesystem import write_atomically


def test_file_is_replaced_while_a_reader_has_it_open(tmp_path):
    """On Windows, the replacement must wait for the reader."""
    path = tmp_path / "run.json"
    path.write_bytes(b"old")
    with path.open("rb") as reader:
        close_timer = threading.Timer(0.1, reader.close)
        close_timer.start()
        write_atomically(path, b"new")
        close_timer.join()
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"new"]


def test_failed_write_keeps_the_old_file(tmp_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError("No space left on device")

    path = tmp_path / "run.json"
    path.write_bytes(b"old")
    monkeypatch.setattr("os.fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        write_atomically(path, b"new")
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


@pytest.mark.skipif(sys.platform == "win32", reason="cannot sync a directory")
def test_directory_is_synced_after_the_rename(tmp_path, monkeypatch):
    path = tmp_path / "run.json"
    syncs = []
    monkeypatch.setattr("os.fsync", lambda descriptor: syncs.append((os.fstat(descriptor).st_ino, path.exists())))
    write_atomically(path, b"new")
    assert syncs == [(path.stat().st_ino, False), (tmp_path.stat().st_ino, True)]
