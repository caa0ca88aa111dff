"""Planning and ranking trials."""

import numpy as np
import pytest

import mlcli
from mlcli import InputError
from mlcli.sweeps.runner import plan_sweep


@pytest.fixture
def regression_config(workspace, rng):
    x = rng.normal(size=(200, 3))
    np.savez("line.npz", x=x, y=x.sum(axis=1, keepdims=True))
    (workspace / "line.yaml").write_text(
        "{data: {source: npz, path: line.npz, task: regress}, model: {layers: [dense: 1]}, train: {lr: 0.1, epochs: 9}}"
    )
    return "line.yaml"


def test_trials_with_different_losses_are_ranked_by_their_metric(regression_config):
    results = mlcli.sweep(regression_config, ["train.loss={mse: {weight: 1e-20}},mae"], device="numpy")
    best_scores, worst_scores = (result.summary.validation for result in results)
    assert best_scores["mae"] < worst_scores["mae"]
    assert best_scores["loss"] > worst_scores["loss"]


def test_different_losses_without_a_metric_raise_input_error(regression_config):
    with pytest.raises(InputError, match="metric in common"):
        plan_sweep(regression_config, ["train.loss=mse,mae", "train.metrics=[]"])


@pytest.mark.parametrize("edited_name", ["y_train", "x_test"])
def test_trials_are_keyed_on_the_content_of_the_data(edited_name, regression_config, rng):
    def plan_runs():
        np.savez("line.npz", **arrays)
        return {trial.run for trial in plan_sweep(regression_config, ["train.lr=0.1,0.2"]).trials}

    arrays = {name: rng.normal(size=(50, 1)) for name in ("x_train", "y_train", "x_test", "y_test")}
    original_runs = plan_runs()
    assert plan_runs() == original_runs
    arrays[edited_name][7] += 1
    assert plan_runs().isdisjoint(original_runs)
