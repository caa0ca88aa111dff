"""Values that pass parsing, but overflow or have the wrong type for the model."""

from pathlib import Path

import pytest

import mlcli
from mlcli import InputError
from tests.data.helpers import NUMPY_OPTIONS

pytestmark = pytest.mark.usefixtures("workspace")


def train_on_table(labels, *overrides):
    """Train on the features `a` and `b`, with two alternating `labels` in the column `y`. Return the run's path."""
    rows = [f"{index / 2},{index % 5},{labels[index % 2]}\n" for index in range(40)]
    Path("table.csv").write_text("a,b,y\n" + "".join(rows))
    return mlcli.train("small.yaml", ["data={source: csv, path: table.csv}", *overrides], **NUMPY_OPTIONS).run


def test_string_labels_for_a_regression_run_raise_input_error():
    run = train_on_table([1.5, 2.5], "model.layers=[dense: 1]", "train.loss=mse")
    Path("new.csv").write_text("a,b,y\n1,2,high\n")
    with pytest.raises(InputError, match="line 2: 'y' is a column of numbers, but holds 'high'"):
        mlcli.evaluate(run, data="new.csv", **NUMPY_OPTIONS)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_overflowing_prediction_error_names_the_input_row():
    run = train_on_table(["p", "q"], "model.layers=[dense: 2]", "data.normalize=false")
    Path("new.csv").write_text("a,b\n1,2\n1e100,-1e100\n")
    with pytest.raises(InputError, match=r"new\.csv:3 is not a number"):
        mlcli.predict(run, "new.csv", **NUMPY_OPTIONS)


@pytest.mark.parametrize("schedule", ["{exponential: {gamma: 1e99}}", "{step: {every: 1, gamma: 1e99}}"])
def test_training_completes_with_a_schedule_that_would_overflow(schedule):
    overrides = ["train.lr=0", "train.epochs=6", f"train.schedule={schedule}"]
    assert mlcli.train("small.yaml", overrides, **NUMPY_OPTIONS).steps == 48
