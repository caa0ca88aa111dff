import json
from pathlib import Path

import pytest

from mlcli import InputError
from mlcli.runs.directory import RunDirectory
from tests.runs.helpers import ALL_RUNS, assert_json_matches

pytestmark = pytest.mark.usefixtures("stored_runs")

KEYS = [
    "format",
    "status",
    "versions",
    "machine",
    "data",
    "workers",
    "shares",
    "epoch",
    "steps",
    "seconds",
    "best_epoch",
    "validation",
    "test",
    "error",
    "changes",
    "baseline",
    "label_means",
    "feature_names",
]


def update_metadata(run, **values):
    directory = RunDirectory(Path(run))
    directory.metadata_path.write_text(json.dumps(directory.read_raw_metadata() | values))
    return directory


@pytest.mark.parametrize("run", ALL_RUNS)
def test_rewriting_metadata_keeps_every_stored_key_and_value(run):
    directory = RunDirectory(Path(run))
    expected = directory.read_raw_metadata()
    directory.write_metadata(directory.read_metadata())
    assert list(directory.read_raw_metadata()) == KEYS
    assert_json_matches(directory.read_raw_metadata(), expected)


def test_worker_metadata_keeps_its_keys():
    workers = {"settings": {"count": 2}, "threads": None, "machines": {"a": {"device": "cpu", "threads": 3}}}
    shares = [{"step": 0, "shares": {"a": 1.0}}]
    directory = update_metadata("format-1", workers=workers, shares=shares)
    metadata = directory.read_metadata()
    assert metadata.worker_threads == {"a": 3}
    directory.write_metadata(metadata)
    assert directory.read_raw_metadata()["workers"] == workers
    assert directory.read_raw_metadata()["shares"] == shares


def test_invalid_metadata_error_names_the_stored_key():
    directory = update_metadata("format-1", machine={})
    with pytest.raises(InputError, match=r"run\.json: .*\(machine: must have a device"):
        directory.read_metadata()


def test_newer_format_asks_for_an_upgrade():
    directory = update_metadata("format-1", format=99, data="a form that this release does not know")
    with pytest.raises(InputError, match=r"newer mlcli \(format 99\)"):
        directory.read_metadata()
