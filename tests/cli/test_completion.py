from pathlib import Path

import pytest

from mlcli.backends import DEVICES
from mlcli.bench.matmul import DTYPES
from mlcli.data.splits import SPLIT_NAMES


@pytest.mark.parametrize(
    ("command_line", "expected"),
    [
        ("tr", ["train"]),
        ("bench m", ["matmul", "model"]),
        ("train mnist --d", ["--device"]),
        ("train mnist --device ", DEVICES),
        ("resume runs/a --device n", ["numpy"]),
        ("eval runs/a --split ", SPLIT_NAMES),
        ("bench matmul --dtype ", DTYPES),
        ("summary mnist-", ["mnist-fast", "mnist-mlp"]),
        ("train s", ["small.yaml"]),
        ("eval ", ["mine", "runs/a"]),
        ("poem --run m", ["mine"]),
        ("eval runs/", []),  # the shell then completes file names
        ("layers ad", ["adagrad", "adam", "adamw"]),
        ("poem --form q", ["qijue", "qilv"]),
        ("data fetch f", ["fashion-mnist"]),
    ],
)
def test_bash_completion_lists_matching_candidates(command_line, expected, run_mlcli, monkeypatch):
    for run in ("mine", "runs/a", "runs/needs quotes"):
        Path(run).mkdir(parents=True)
        Path(run, "run.json").touch()
    monkeypatch.setenv("_MLCLI_COMPLETE", "complete_bash")
    monkeypatch.setenv("COMP_WORDS", f"mlcli {command_line}")
    monkeypatch.setenv("COMP_CWORD", str(command_line.count(" ") + 1))
    assert run_mlcli().out.split() == list(expected)
