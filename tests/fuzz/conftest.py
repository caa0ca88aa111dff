import contextlib
import tempfile

import pytest

import mlcli
from tests.data.helpers import NUMPY_OPTIONS
from tests.fuzz.harness import copy_path
from tests.fuzz.seed_corpus import CONFIGS, write_datasets, write_yaml

MEMORY_LIMIT_BYTES = 200_000_000


@pytest.fixture(scope="session")
def corpus_directory(tmp_path_factory):
    """A directory with a dataset, <source>.yaml and runs/<source> for each data source. Tests must not modify it."""
    directory = tmp_path_factory.mktemp("corpus")
    with contextlib.chdir(directory):
        write_datasets()
        for source, config in CONFIGS.items():
            write_yaml(f"{source}.yaml", config)
            mlcli.train(f"{source}.yaml", **NUMPY_OPTIONS)
    return directory


@pytest.fixture
def temporary_workspace(corpus_directory, tmp_path, monkeypatch):
    """A context manager that enters a new directory with copies of the given paths of `corpus_directory`.

    Hypothesis does not reset fixtures between examples, so each example enters its own workspace.
    """
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))  # a mutated path can be "~"
    monkeypatch.setenv("MLCLI_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("MLCLI_DATA", str(tmp_path / "datasets"))
    monkeypatch.setattr("mlcli.utils.memory.get_total_memory", lambda: MEMORY_LIMIT_BYTES)

    @contextlib.contextmanager
    def enter_workspace(*relative_paths):
        with tempfile.TemporaryDirectory(dir=tmp_path) as directory, contextlib.chdir(directory):
            for path in relative_paths:
                copy_path(corpus_directory / path, path)
            yield

    return enter_workspace
