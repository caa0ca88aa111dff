"""Golden tests of machine-readable output: the keys, key order, nesting and value types of version 0.1.0.

Users parse this output, so an entry of output_formats.json changes only together with docs/commands.md.
"""

import contextlib
import csv
import json
import shutil
import socket
from pathlib import Path

import numpy as np
import pytest
from typer.main import get_command

import mlcli
from mlcli.cli.app import app
from tests.helpers import write_digits

GOLDEN_PATH = Path(__file__).with_name("output_formats.json")
MNIST_DIRECTORY = Path(__file__).parents[2] / "datasets" / "mnist"

NUMPY = "--device numpy --threads 1"
# A case is a list of command lines. The output of the last one is compared.
CASES = {
    "init": ["init configs --json"],
    "init with existing files": ["init configs", "init configs --json"],
    "train": [f"train small.yaml {NUMPY} --json"],
    "resume": ["resume runs/classifier train.epochs=2 --json"],
    "eval classifier": [f"eval runs/classifier {NUMPY} --json"],
    "eval regressor": [f"eval runs/regressor {NUMPY} --json"],
    "predict classifier": [f"predict runs/classifier x.npy {NUMPY} --json"],
    "predict regressor": [f"predict runs/regressor x.npy {NUMPY} --json"],
    "predict classifier as CSV": [f"predict runs/classifier x.npy {NUMPY} --csv"],
    "predict regressor as CSV": [f"predict runs/regressor x.npy {NUMPY} --csv"],
    "runs": ["runs --json"],
    "compare": ["compare runs/classifier runs/tuned --json"],
    "compare without a best run": ["compare runs/classifier runs/damaged --json"],
    "sweep": [f"sweep small.yaml train.lr=1e-2,1e30 {NUMPY} --json"],
    "report": [f"report runs/classifier {NUMPY} --json"],
    "pack": ["pack runs/classifier --output packed --json"],
    "poem": [f"poem --form wujue --seed 0 {NUMPY} --json"],
    "sample": [f"sample runs/text --length 5 --seed 0 {NUMPY} --json"],
    "summary": ["summary small.yaml --json"],
    "gradcheck": [f"gradcheck small.yaml {NUMPY} --json"],
    "layers": ["layers --json"],
    "layers of one kind": ["layers adam --json"],
    "schema": ["schema --json"],
    "export": ["export runs/classifier --output model.onnx --json"],
    "import": ["export runs/classifier --output model.onnx", "import model.onnx --json"],
    "data list": ["data list --json"],
    "data add": ["data add mnist mnist --json"],
    "data fetch": ["data add mnist mnist", "data fetch mnist --json"],
    "bench matmul": [f"bench matmul --size 4 4 4 {NUMPY} --json"],
    "bench conv": [f"bench conv --batch 1 --channels 2 --filters 2 --size 4 {NUMPY} --json"],
    "bench model": [f"bench model small.yaml {NUMPY} --json"],
}
# These hold JSON Schema, which grows with every layer and config field.
JSON_SCHEMA_KEYS = {"fields", "properties", "definitions"}

CLASSIFIER_CONFIG = """\
data: {source: idx, path: digits, validation: 0.2}
model: {layers: [conv2d: {filters: 2, kernel: 3}, flatten, dense: {units: 3, name: head}]}
train: {lr: 2e-2, batch_size: 16, epochs: 1}
"""
TEXT_CONFIG = """\
data: {source: text, path: story.txt, length: 16, test: 0.1}
model: {layers: [embedding: {dim: 8}, dense: {units: vocab}]}
train: {epochs: 1}
"""


def create_inputs():
    """Write the data, configs and runs that CASES refer to into the working directory."""
    write_digits(Path("digits"))
    np.save("x.npy", np.zeros((2, 8, 8), np.uint8))
    Path("story.txt").write_text("the quick brown fox. " * 100)
    Path("small.yaml").write_text(CLASSIFIER_CONFIG)
    Path("text.yaml").write_text(TEXT_CONFIG)
    for name, config, overrides in [
        ("classifier", "small.yaml", []),
        ("tuned", "small.yaml", ["train.lr=1e-3"]),
        ("regressor", "small.yaml", ["train.loss=mse", "model.layers.head.units=1"]),
        ("text", "text.yaml", []),
    ]:
        mlcli.train(config, overrides, run=f"runs/{name}", device="numpy", threads=1)
    Path("runs/damaged").mkdir()
    Path("runs/damaged/run.json").write_text("{")


def describe_types(value):
    """Replace each scalar with the name of its type, and each list with its distinct element descriptions."""
    if isinstance(value, dict):
        return {
            key: type(item).__name__ if key in JSON_SCHEMA_KEYS else describe_types(item) for key, item in value.items()
        }
    if isinstance(value, list):
        descriptions = map(describe_types, value)
        return list({json.dumps(description): description for description in descriptions}.values())
    return type(value).__name__


def describe_csv_cell(cell):
    with contextlib.suppress(ValueError):
        float(cell)
        return "number"
    return cell


def describe_output(command_line, stdout):
    if command_line.endswith("--json"):
        return describe_types(json.loads(stdout))
    header, *rows = csv.reader(stdout.splitlines())
    return [header, *([describe_csv_cell(cell) for cell in row] for row in rows)]


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("inputs")
    with contextlib.chdir(directory):
        create_inputs()
    return directory


@pytest.mark.parametrize("case", CASES)
def test_output_matches_golden_format(case, input_directory, tmp_path, run_cli, monkeypatch, short_benchmarks):
    shutil.copytree(input_directory, tmp_path, dirs_exist_ok=True)
    if case.startswith("data"):
        shutil.copytree(MNIST_DIRECTORY, tmp_path / "mnist")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLCLI_DATA", str(tmp_path / "data"))
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_: pytest.fail("The command tried to use the network."))

    for command_line in CASES[case]:
        stdout = run_cli(*command_line.split()).out

    expected = json.loads(GOLDEN_PATH.read_text(encoding="utf-8"))[case]
    # Serialized, so that the key order is compared too.
    assert json.dumps(describe_output(command_line, stdout), indent=1) == json.dumps(expected, indent=1)


def test_every_command_has_a_golden_format():
    expected = set()
    for name, command in get_command(app).commands.items():
        if hasattr(command, "commands"):
            expected.update(f"{name} {subcommand}" for subcommand in command.commands)
        else:
            expected.add(name)
    covered = {name for name in expected for lines in CASES.values() if lines[-1].startswith(f"{name} ")}
    assert covered == expected
