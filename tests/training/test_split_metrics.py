"""The metrics auc, f1, rmse and r2, against scikit-learn."""

import json
import math
from pathlib import Path

import numpy as np
import pytest

import mlcli
from mlcli import InputError
from mlcli.data.dataset import IGNORE_INDEX
from mlcli.runs.config import read_config
from mlcli.training.metrics import get_main_score_name, get_selection_key
from mlcli.workflows.evaluate import evaluate_model
from tests.distributed.helpers import assert_runs_close, read_metadata, read_metrics

sklearn_metrics = pytest.importorskip("sklearn.metrics")


def evaluate(device, loss, metrics, unit_count, x, y):
    """Return the scores in uneven batches, and the outputs."""
    model = mlcli.Sequential([{"dense": unit_count}], device=device, threads=1).compile(loss=loss, metrics=metrics)
    return model.evaluate(x, y, batch_size=32), model.predict(x)


@pytest.mark.parametrize(("loss", "unit_count"), [("cross_entropy", 2), ("bce", 1)])
def test_two_classes_with_tied_predictions(loss, unit_count, device, rng):
    y = rng.integers(0, 2, 70)
    scores, logits = evaluate(device, loss, ["f1", "accuracy", "auc"], unit_count, rng.integers(-2, 3, (70, 2)), y)
    log_odds = logits[:, 0] if loss == "bce" else logits[:, 1] - logits[:, 0]
    assert list(scores) == ["loss", "f1", "accuracy", "auc"]
    assert scores["auc"] == pytest.approx(sklearn_metrics.roc_auc_score(y, log_odds))
    assert scores["f1"] == pytest.approx(sklearn_metrics.f1_score(y, log_odds > 0))


def test_macro_f1_ignores_padding_and_absent_classes(device, rng):
    y = rng.choice([0, 1, 3, IGNORE_INDEX], (70, 3))
    scores, logits = evaluate(device, "cross_entropy", "f1", 9, rng.standard_normal((70, 3, 2)), y)
    is_label = y != IGNORE_INDEX
    expected = sklearn_metrics.f1_score(y[is_label], logits.argmax(-1)[is_label], average="macro")
    assert scores["f1"] == pytest.approx(expected)


def test_several_labels_are_averaged(rng):
    y = rng.integers(0, 2, (70, 3))
    scores, logits = evaluate("numpy", "bce", ["auc", "f1"], 3, rng.standard_normal((70, 2)), y)
    assert scores["auc"] == pytest.approx(sklearn_metrics.roc_auc_score(y, logits))
    assert scores["f1"] == pytest.approx(sklearn_metrics.f1_score(y, logits > 0, average="macro"))


def test_regression_of_targets_with_a_large_offset(device, rng):
    y = (rng.standard_normal((70, 2)) + np.array([0, 1e5])).astype(np.float32).astype(np.float64)
    scores, outputs = evaluate(device, "mae", ["rmse", "r2"], 2, rng.standard_normal((70, 2)), y)
    assert scores["rmse"] == pytest.approx(sklearn_metrics.root_mean_squared_error(y, outputs.astype(np.float64)))
    assert scores["r2"] == pytest.approx(sklearn_metrics.r2_score(y, outputs.astype(np.float64)))


@pytest.mark.parametrize(
    ("loss", "metric", "message"),
    [
        ("cross_entropy", "auc", "auc needs 2 classes, but there are 3"),
        ("mse", "f1", "f1 does not apply to mse"),
        ("bce", "r2", "r2 does not apply to bce"),
    ],
)
def test_metric_that_does_not_apply_is_rejected(loss, metric, message):
    with pytest.raises(InputError, match=message):
        evaluate("numpy", loss, metric, 3, np.zeros((4, 2)), np.zeros(4))


def test_first_listed_metric_selects_and_an_undefined_one_leaves_it_to_the_loss():
    better = {"loss": 2, "r2": 0.9, "accuracy": 0.1}
    assert get_selection_key(better) < get_selection_key({"loss": 1, "r2": 0.8, "accuracy": 0.9})
    assert get_main_score_name(better) == "r2"
    assert get_selection_key({"loss": 2, "rmse": 1}) < get_selection_key({"loss": 1, "rmse": 2})
    assert get_selection_key({"loss": 1, "auc": math.nan}) < get_selection_key({"loss": 2, "auc": math.nan})


@pytest.fixture
def table(workspace, rng):
    x = rng.standard_normal((600, 2)).round(3)
    noisy_sums = x.sum(axis=1) + rng.standard_normal(600)
    rows = [
        f"{a},{b},{5000 + 100 * total:.1f},{'yes' if total > 1 else 'no'}"
        for (a, b), total in zip(x, noisy_sums, strict=True)
    ]
    Path("table.csv").write_text("\n".join(["a,b,price,sold", *rows]))
    Path("classify.yaml").write_text(
        "data: {source: csv, path: table.csv, label: sold, drop: price, validation: 0.5}\n"
        "model: {layers: [dense: 2]}\n"
        "train: {optimizer: sgd, lr: 2, batch_size: 32, epochs: 4, metrics: [auc, f1]}\n"
    )
    Path("regress.yaml").write_text(
        "data: {source: csv, path: table.csv, label: price, drop: sold}\n"
        "model: {layers: [dense: 1]}\n"
        "train: {lr: 0.05, epochs: 3, loss: mse, metrics: [rmse, r2]}\n"
    )


@pytest.mark.parametrize(("config", "names"), [("classify.yaml", ["auc"]), ("regress.yaml", ["rmse", "r2"])])
def test_scores_and_baselines_of_a_run_equal_those_that_eval_adds(config, names, table):
    result = mlcli.train(config, device="numpy")
    config_path = result.run / "config.yaml"
    best_row = [row for row in read_metrics(result.run) if row["kind"] == "epoch"][result.best_epoch - 1]
    training_scores = mlcli.evaluate(result.run, "train", device="numpy").scores
    model = mlcli.load(result.run, device="numpy")
    model.compile(loss=model.train_config.loss, metrics=[])
    test_set = read_config(config_path).load_splits().test
    evaluation = evaluate_model(model, test_set, "test", model.origin.label_means)
    for name in names:
        assert result.test[name] == pytest.approx(evaluation.additional_scores[name], rel=1e-5)
        assert result.baseline[name] == pytest.approx(evaluation.baseline[name], abs=1e-4)
        assert best_row[name] == training_scores[name]


def test_auc_selects_the_best_epoch_and_stops_early(table):
    result = mlcli.train("classify.yaml", ["train.epochs=30", "train.early_stopping=3"], device="numpy")
    scores = [row["val_auc"] for row in read_metrics(result.run) if row["kind"] == "epoch"]
    assert result.best_epoch == np.argmax(scores) + 1 == len(scores) - 3


def test_sweep_is_ranked_by_the_first_metric(table, run_cli):
    run_cli("sweep", "classify.yaml", "train.class_weights=null,balanced", "train.metrics=[f1]", "--device", "numpy")
    runs = sorted(path.parent for path in Path("runs").glob("*/*/run.json"))
    scores = [read_metadata(run)["validation"]["f1"] for run in runs]
    assert len(set(scores)) == 2
    assert mlcli.compare_runs(runs).best.validation["f1"] == max(scores)


def test_baseline_f1_of_several_classes_is_that_of_the_most_frequent_class(workspace):
    contexts = []
    result = mlcli.train("small.yaml", ["train.metrics=f1", "train.epochs=1"], device="numpy", on_setup=contexts.append)
    test_set = contexts[0].splits.test
    labels = test_set.take_rows(test_set.labels)
    most_frequent_class = np.argmax(json.loads((result.run / "run.json").read_text())["label_means"])
    expected = sklearn_metrics.f1_score(labels, np.full(len(labels), most_frequent_class), average="macro")
    assert result.baseline["f1"] == pytest.approx(expected)


def test_workers_pool_their_validation_predictions(table):
    pytest.importorskip("mpi4py")
    run = mlcli.train("classify.yaml", device="numpy", workers=2).run  # 300 validation samples are two batches
    assert_runs_close(run, mlcli.train("classify.yaml", device="numpy").run)


def test_undefined_score_is_logged_as_null_and_every_command_shows_the_run(workspace, run_cli, rng):
    np.savez("constant.npz", x=rng.random((60, 2)), y=np.full(60, 2.5))
    overrides = ["data={source: npz, path: constant.npz}", "model.layers=[dense: 1]", "train.loss=mse"]
    run_cli("train", "small.yaml", *overrides, "train.metrics=r2", "--device", "numpy")
    assert read_metrics("runs/small")[-1]["val_r2"] is None
    assert json.loads(run_cli("runs", "--json").out)
    assert "r2" in run_cli("eval", "runs/small", "--device", "numpy").out
