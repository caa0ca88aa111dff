import errno
import itertools
import os
from pathlib import Path

import pytest

from mlcli import InputError, TrainingError
from mlcli.runs.directory import RunDirectory, generate_numbered_names, is_run_locked, lock_run
from tests.cli.helpers import train_run


def test_numbered_names_start_with_the_bare_stem():
    assert list(itertools.islice(generate_numbered_names("a"), 3)) == ["a", "a-2", "a-3"]
    assert list(itertools.islice(generate_numbered_names("a", "_"), 2)) == ["a", "a_2"]


def test_create_takes_the_first_unused_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert RunDirectory.create("a", None).path == Path("runs/a")
    Path("runs/a-2").touch()
    Path("runs/a-3").mkdir()  # an empty directory counts as unused
    assert RunDirectory.create("a", None).path == Path("runs/a-3")


def test_create_rejects_a_directory_that_is_in_use(tmp_path):
    RunDirectory.create("a", tmp_path)
    with pytest.raises(InputError, match="already exists"):
        RunDirectory.create("a", tmp_path)


@pytest.mark.usefixtures("stored_runs")
def test_find_accepts_paths_inside_a_run_and_suggests_similar_runs():
    for path in ("format-1", "format-1/run.json", "format-1/checkpoints/best.safetensors"):
        assert RunDirectory.find(Path(path)).path == Path("format-1")
    with pytest.raises(InputError, match=r"does not exist.*'format-1-text'"):
        RunDirectory.find(Path("format-1-txt"))


def test_lock_is_visible_only_while_it_is_held(tmp_path):
    assert not is_run_locked(tmp_path)
    with lock_run(tmp_path):
        assert is_run_locked(tmp_path)
    assert not is_run_locked(tmp_path)


def raise_disk_full(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


def test_full_disk_during_creation_leaves_no_directory(tmp_path, monkeypatch):
    make_directory = os.mkdir

    def fail_for_checkpoints(path, mode):
        return raise_disk_full() if Path(path).name == "checkpoints" else make_directory(path, mode)

    monkeypatch.setattr(os, "mkdir", fail_for_checkpoints)
    with pytest.raises(OSError, match="No space left"):
        RunDirectory.create("a", tmp_path / "runs/a")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("is_existing_directory", [False, True])
def test_full_disk_at_the_start_of_training_leaves_nothing(is_existing_directory, workspace, monkeypatch):
    if is_existing_directory:
        Path("runs/small").mkdir(parents=True)
    expected = sorted(workspace.rglob("*"))
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(TrainingError, match="Nothing was saved"):
        train_run(run="runs/small")
    assert sorted(workspace.rglob("*")) == expected
