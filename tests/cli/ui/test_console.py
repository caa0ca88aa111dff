"""Output stays well-formed for names with markup, control characters and non-ASCII characters."""

import io
import json
import sys

import numpy as np
import pytest

from mlcli.cli.ui.console import encode_json
from tests.cli.helpers import NUMPY_OPTIONS, train_run

NAME = "春[red]" if sys.platform == "win32" else "春\x1b[2J[red]"  # Windows forbids control characters in file names
COMMANDS = [
    ["init", NAME],
    ["train", "small.yaml", "train.epochs=1", "--run", f"{NAME}2", *NUMPY_OPTIONS],
    ["resume", NAME],
    ["eval", NAME, *NUMPY_OPTIONS],
    ["predict", NAME, "x.npy", *NUMPY_OPTIONS],
    ["runs", "."],
    ["compare", NAME],
    ["sweep", "small.yaml", "seed=1,2", "train.epochs=1", "--dir", f"{NAME}2", *NUMPY_OPTIONS],
    ["report", NAME, "--output", f"{NAME}.html", *NUMPY_OPTIONS],
    ["pack", NAME, "--output", f"{NAME}2"],
    ["export", NAME, "--output", f"{NAME}.onnx"],
    ["summary", NAME],
    ["gradcheck", NAME, *NUMPY_OPTIONS],
    ["bench", "model", NAME, *NUMPY_OPTIONS],
    ["poem", "--tones", *NUMPY_OPTIONS],
    ["layers", "adam"],
    ["schema"],
    ["data", "list"],
]

for_each_command = pytest.mark.parametrize("arguments", COMMANDS, ids=lambda arguments: arguments[0])


@pytest.fixture
def run_with_special_name(workspace, short_benchmarks):
    """A run whose directory and last layer are both called NAME."""
    np.save("x.npy", np.zeros((5, 8, 8), np.uint8))
    return train_run("train.epochs=1", f"model.layers.head.name={json.dumps(NAME)}", run=NAME)


@for_each_command
def test_json_output_is_one_strict_document(arguments, run_with_special_name, run_mlcli):
    assert json.loads(run_mlcli(*arguments, "--json").out, parse_constant=pytest.fail)


@for_each_command
def test_ascii_stream_receives_no_control_characters(arguments, run_with_special_name, run_mlcli, monkeypatch):
    stream = io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", stream)
        patch.setattr(sys, "stderr", stream)
        run_mlcli(*arguments)
    assert stream.buffer.getvalue()
    assert b"\x1b" not in stream.buffer.getvalue()


def test_non_finite_numbers_are_encoded_as_null():
    assert encode_json({"a": [1.0, float("nan"), (float("inf"),)]}) == '{"a": [1.0, null, [null]]}'
