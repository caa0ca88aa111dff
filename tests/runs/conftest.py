import shutil
from pathlib import Path

import pytest


@pytest.fixture
def stored_runs(tmp_path, monkeypatch):
    """A writable copy of stored/, as the working directory."""
    path = shutil.copytree(Path(__file__).with_name("stored"), tmp_path / "stored")
    monkeypatch.chdir(path)
    return path
