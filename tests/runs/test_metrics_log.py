import math

import pytest

import mlcli
from tests.distributed.helpers import read_metrics


@pytest.mark.usefixtures("stored_runs")
def test_step_row_has_the_perplexity_of_the_mean_loss_since_the_previous_row(monkeypatch):
    monkeypatch.setattr("mlcli.runs.callbacks._STEP_ROW_COUNT", 2)
    losses = []

    class RecordLosses(mlcli.Callback):
        def on_step_end(self, progress):
            losses.append(progress.batch["loss"])

    overrides = ["train.epochs=1", "train.batch_size=2"]
    mlcli.train("format-1-text/config.yaml", overrides, run="new", device="numpy", callbacks=[RecordLosses()])
    row = read_metrics("new")[0]
    assert row["kind"] == "step"
    assert row["step"] > 1
    assert row["loss"] == pytest.approx(sum(losses[: row["step"]]) / row["step"])
    assert row["perplexity"] == pytest.approx(math.exp(row["loss"]))
