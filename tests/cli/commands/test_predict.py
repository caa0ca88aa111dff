import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import mlcli
from tests.cli.helpers import NUMPY_OPTIONS, train_run

classifier_and_regressor = pytest.mark.parametrize(
    "overrides", [[], ["train.loss=mse", "model.layers.head.units=1"]], ids=["classifier", "regressor"]
)


@classifier_and_regressor
@pytest.mark.parametrize(("format_option", "parse"), [("--json", json.loads), ("--csv", str)], ids=["json", "csv"])
@pytest.mark.parametrize("sample_count", [7, 12], ids=["partial last chunk", "full last chunk"])
def test_chunk_size_does_not_change_the_output(sample_count, format_option, parse, overrides, run_mlcli, monkeypatch):
    np.save("x.npy", np.zeros((sample_count, 8, 8), np.uint8))
    arguments = ("predict", str(train_run("train.epochs=1", *overrides)), "x.npy", *NUMPY_OPTIONS, format_option)
    expected = parse(run_mlcli(*arguments).out)
    monkeypatch.setattr("mlcli.cli.commands.predict._VALUES_PER_CHUNK", 6)
    assert parse(run_mlcli(*arguments).out) == expected


@classifier_and_regressor
def test_table_is_truncated_to_200_rows(overrides, run_mlcli):
    np.save("x.npy", np.zeros((201, 8, 8), np.uint8))
    captured = run_mlcli("predict", str(train_run("train.epochs=1", *overrides)), "x.npy", *NUMPY_OPTIONS)
    assert captured.out.count("x.npy[") == 200
    assert "all 201 rows" in captured.err


def train_on_passengers(label="Survived"):
    rows = [f"{index:03},{'FM'[index % 2]},{20 + index % 30},{1 - 2 * (index % 2)}" for index in range(120)]
    Path("train.csv").write_text("\n".join(["Id,Sex,Age,Survived", *rows]))
    task = "classify" if label == "Survived" else "regress"
    Path("train.yaml").write_text(
        f"data: {{source: csv, path: train.csv, label: {label}, drop: Id, task: {task}}}\n"
        f"model: {{layers: [dense: {2 if task == 'classify' else 1}]}}\n"
        "train: {lr: 0.2, epochs: 10}\n"
    )
    return str(train_run(config="train.yaml"))


def test_columns_make_a_submission(run_mlcli):
    run = train_on_passengers()
    Path("a.csv").write_text('Age,Id,Sex,Survived,"Note, private"\n30,007,F,-1,=1+1\n31,008,M,,x\n')
    Path("b.csv").write_text("Id,Sex,Age\n9,M,25\n")
    stdout = run_mlcli("predict", run, "a.csv", "b.csv", "--columns", "Id,Survived", "--csv", *NUMPY_OPTIONS).out
    assert stdout == "Id,Survived\n007,1\n008,-1\n9,-1\n"

    arguments = ("predict", run, "a.csv", "--columns", 'p(1), "Note, private",input', *NUMPY_OPTIONS)
    entries = json.loads(run_mlcli(*arguments, "--json").out)["predictions"]
    assert list(entries[0]) == ["input", "label", "probability", "probabilities", "columns"]
    probability = entries[0]["probabilities"]["1"]
    assert entries[0]["columns"] == {"p(1)": probability, "Note, private": "=1+1", "input": "a.csv:2"}
    assert run_mlcli(*arguments, "--csv").out.splitlines()[1] == f"{probability:.7g},'=1+1,a.csv:2"
    assert run_mlcli(*arguments).out.splitlines()[2].split() == [f"{probability:.7g}", "=1+1", "a.csv:2"]


def test_target_column_is_the_prediction_of_a_regression(run_mlcli):
    run = train_on_passengers(label="Age")
    stdout = run_mlcli("predict", run, "train.csv", "--columns", "Age", "--csv", *NUMPY_OPTIONS).out
    expected = mlcli.predict(run, "train.csv", device="numpy").values.ravel()
    assert list(map(float, stdout.split()[1:])) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("columns", "expected_message"), [("Id,Survive", "Did you mean 'Survived'"), ("Id,Id", "once"), ("", "is empty")]
)
def test_invalid_columns_print_no_rows(columns, expected_message, run_mlcli):
    captured = run_mlcli("predict", train_on_passengers(), "train.csv", "--columns", columns, "--csv", status=2)
    assert expected_message in captured.err
    assert captured.out == ""


def test_every_row_is_answered_or_named_and_unusual_columns_are_named(run_mlcli):
    run = train_on_passengers()
    Path("new.csv").write_text("Id,Sex,Age\n1,F,30\n2,X,30\n3,M,1e12\n4,,\nTotal,,60\n")
    captured = run_mlcli("predict", run, "new.csv", "--columns", "Id", "--csv", *NUMPY_OPTIONS)
    assert captured.out.split() == ["Id", "1", "2", "3", "4"]
    lines = captured.err.splitlines()
    assert [line for line in lines if "total" in line.lower() and "line 6" in line]
    assert [line for line in lines if "'Sex'" in line and "line 3" in line]
    assert [line for line in lines if "'Age'" in line and "line 4" in line]


@classifier_and_regressor
def test_values_that_are_not_retained_are_computed_again(overrides, run_mlcli, rng, monkeypatch):
    np.save("x.npy", rng.integers(0, 256, (300, 8, 8), np.uint8))
    run = str(train_run("train.epochs=1", *overrides))
    arguments = ("predict", run, "x.npy", "x.npy", *NUMPY_OPTIONS, "--csv")
    expected = run_mlcli(*arguments).out
    monkeypatch.setattr("mlcli.workflows.predict._MAX_RETAINED_VALUES", 0)
    assert run_mlcli(*arguments).out == expected


def test_corrupt_image_is_named_and_the_others_are_answered(run_mlcli):
    run = str(train_run("train.epochs=1"))
    Image.new("L", (8, 8)).save("good.png")
    Path("bad.png").write_bytes(b"not an image")
    captured = run_mlcli("predict", run, "bad.png", "good.png", "--columns", "input", "--csv", *NUMPY_OPTIONS)
    assert captured.out.split() == ["input", "good.png"]
    assert "Left out bad.png" in captured.err
    assert "bad.png" in run_mlcli("predict", run, "bad.png", *NUMPY_OPTIONS, status=2).err
