"""Runs that earlier releases wrote must open, predict and resume as they did in that release.

The files in stored/ are never regenerated. For each run, stored/expected/ holds what the release that defined its
format computed on the `numpy` device:

    <run>.json          the output of `predict` and `eval`, and the metadata and metrics log after resuming
    <run>.safetensors   a model input and its output, and under `resumed/` the last checkpoint after resuming

The data is synthetic. format-1-images was interrupted in the middle of its second epoch. The data of format-2
has identical samples and a rare class, which its split depends on. That of format-2-table has every column type.
"""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import mlcli
from mlcli.runs.migrations import FORMAT_VERSION
from tests.runs.helpers import ALL_RUNS, TOLERANCE, TRAINED_RUNS, assert_json_matches

pytestmark = [pytest.mark.usefixtures("stored_runs"), pytest.mark.filterwarnings("error::UserWarning")]


def read_json(*path):
    return json.loads(Path(*path).read_text(encoding="utf-8"))


def test_every_format_version_has_a_stored_run():
    assert {path.parent.name for path in Path().glob("*/run.json")} == set(ALL_RUNS)
    assert {read_json(run, "run.json")["format"] for run in ALL_RUNS} == set(range(1, FORMAT_VERSION + 1))


@pytest.mark.parametrize("run", ALL_RUNS)
def test_loaded_model_gives_the_stored_output(run, device):
    expected = load_file(f"expected/{run}.safetensors")
    output = mlcli.load(run, device=device).predict(expected["input"])
    np.testing.assert_allclose(output, expected["output"], rtol=TOLERANCE, atol=TOLERANCE)


@pytest.mark.parametrize("run", ALL_RUNS)
def test_commands_give_the_stored_results(run, run_cli):
    for command in read_json("expected", f"{run}.json")["commands"]:
        output = run_cli(*command["arguments"], "--json", "--device", "numpy").out
        assert_json_matches(json.loads(output), command["output"])


def is_reproducible(run, name):
    """Return whether a tensor, score or metadata key has the same value on every CPU after resuming.

    In format-1 a bias precedes batchnorm, so its gradient is pure rounding error, which Adam amplifies. That changes
    the running mean too, and with it all scores in evaluation mode.
    """
    affected_prefixes = ("dense_0.bias", "batchnorm_0.running_mean", "val_", "validation", "test", "best_epoch")
    return run != "format-1" or not name.startswith(affected_prefixes)


def select_reproducible(run, values):
    return {name: value for name, value in values.items() if is_reproducible(run, name)}


@pytest.mark.parametrize("run", TRAINED_RUNS)
def test_resuming_gives_the_stored_weights_and_metrics(run):
    expected = read_json("expected", f"{run}.json")["resume"]
    mlcli.resume(run, expected["overrides"], device="numpy")

    assert_json_matches(read_json(run, "run.json"), select_reproducible(run, expected["metadata"]))
    rows = [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]
    assert_json_matches(rows, [select_reproducible(run, row) for row in expected["metrics"]])
    tensors = load_file(f"{run}/checkpoints/last.safetensors")
    expected_tensors = {
        name.removeprefix("resumed/"): array
        for name, array in load_file(f"expected/{run}.safetensors").items()
        if name.startswith("resumed/")
    }
    assert tensors.keys() == expected_tensors.keys()
    for name, array in select_reproducible(run, tensors).items():
        np.testing.assert_allclose(array, expected_tensors[name], rtol=TOLERANCE, atol=TOLERANCE, err_msg=name)


def test_stored_run_evaluates_and_resumes_on_every_device(device):
    metadata = read_json("format-1", "run.json")
    assert mlcli.evaluate("format-1", device=device).scores == pytest.approx(metadata["test"], abs=1e-5)
    mlcli.resume("format-1", ["train.epochs=4"], device=device)
    assert read_json("format-1", "run.json")["steps"] == metadata["steps"] * 4 // 3
