import math
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import mlcli
from mlcli import InputError
from mlcli.training.class_scores import compute_class_scores
from mlcli.training.metrics import (
    Metric,
    MetricAccumulator,
    Selection,
    format_score,
    get_main_score_name,
    get_selection_key,
)
from tests.distributed.helpers import read_metadata, read_metrics


@pytest.fixture(autouse=True)
def custom_metrics():
    """Metrics as a user's script defines them. None is a mean of per-batch values."""
    with mock.patch.dict(Metric.registry):

        class RootMeanSquaredError(Metric):
            name = "custom_rmse"

            def compute_statistics(self, batch):
                return [batch.compute_mean_error(np.square)]

            def compute_result(self, means):
                return math.sqrt(means[0])

        class RSquared(Metric):
            name = "custom_r2"
            higher_is_better = True

            def compute_statistics(self, batch):
                target = batch.unscale(batch.target)
                return [
                    batch.compute_mean_error(np.square),
                    batch.compute_mean(np.square, target),
                    batch.compute_mean(lambda value: value, target),
                ]

            def compute_result(self, means):
                squared_error, target_square, target = means
                return 1 - squared_error / max(target_square - target**2, 1e-12)

        class MacroF1(Metric):
            name = "custom_f1"
            higher_is_better = True
            selection = Selection.BY_VALUE

            def applies_to(self, loss):
                return loss.is_classification

            def compute_statistics(self, batch):
                ops = batch.ops
                classes = ops.constant([range(batch.output.shape[1])])  # (1, K)
                labels = ops.reshape(batch.target, (-1, 1))  # (N, 1)
                maximum = ops.reduce("maximum", lambda y: y, batch.output, axes=[1])  # (N, 1)
                operands = (batch.output, maximum, labels, classes)
                return [
                    batch.compute_mean(lambda y, top, label, k: (y == top) & (label == k), *operands, axes=[0]),
                    batch.compute_mean(
                        lambda y, top, label, k: np.where(y == top, 1.0, 0.0) + np.where(label == k, 1.0, 0.0),
                        *operands,
                        axes=[0],
                    ),
                ]

            def compute_result(self, means):
                true_positives, totals = np.reshape(means, (2, -1))
                return float(np.mean(2 * true_positives / np.maximum(totals, 1e-12)))

        class AreaUnderCurve(Metric):
            name = "custom_auc"
            higher_is_better = True

            def compute_statistics(self, batch):
                ops = batch.ops
                thresholds = ops.constant([np.linspace(1, 0, 200)])  # (1, T)
                margins = ops.map(lambda y, threshold: y - threshold, batch.output, thresholds)  # (N, T)
                labels = ops.reshape(batch.target, (-1, 1))
                return [
                    batch.compute_mean(lambda margin, t: (margin >= 0) & (t > 0.5), margins, labels, axes=[0]),
                    batch.compute_mean(lambda margin, t: (margin >= 0) & (t < 0.5), margins, labels, axes=[0]),
                ]

            def compute_result(self, means):
                positives, negatives = np.reshape(means, (2, -1))
                return float(np.trapezoid(positives, negatives) / max(positives[-1] * negatives[-1], 1e-12))

        yield


def test_custom_regression_metrics_cover_the_whole_dataset(device, rng):
    x = rng.standard_normal((50, 3))
    y = x @ [1, 2, 3] + 1
    model = mlcli.Sequential([{"dense": 1}], device=device)
    model.compile("sgd", "mse", ["custom_r2", "custom_rmse", "mse", "mae"], lr=0)
    errors = model.predict(x)[:, 0] - y
    expected = {
        "loss": np.mean(errors**2),
        "custom_r2": 1 - np.mean(errors**2) / y.var(),
        "custom_rmse": np.sqrt(np.mean(errors**2)),
        "mse": np.mean(errors**2),
        "mae": np.mean(np.abs(errors)),
    }
    assert model.evaluate(x, y, batch_size=16) == pytest.approx(expected, abs=1e-4)
    history = model.fit(x, y, batch_size=16)
    assert list(history) == list(expected)
    assert {name: values[0] for name, values in history.items()} == pytest.approx(expected, abs=1e-4)


def test_custom_metric_can_have_statistics_for_each_class(device, rng):
    x = rng.standard_normal((50, 3))
    y = rng.integers(0, 3, 50)
    model = mlcli.Sequential([{"dense": 3}, "softmax"], device=device).compile("sgd", metrics="custom_f1", lr=0)
    expected = np.mean([scores.f1 for scores in compute_class_scores(range(3), y, model.predict(x).argmax(axis=1))])
    assert model.evaluate(x, y, batch_size=16)["custom_f1"] == pytest.approx(expected, abs=1e-5)
    assert model.fit(x, y, batch_size=16)["custom_f1"] == pytest.approx([expected], abs=1e-5)


def test_custom_metric_can_approximate_auc_with_thresholds(device, rng):
    x = rng.standard_normal((80, 1))
    y = x[:, 0] + rng.standard_normal(80) > 0
    model = mlcli.Sequential([{"dense": {"units": 1, "init": {"constant": 1}}}, "sigmoid"], device=device)
    model.compile("sgd", "bce", "custom_auc")
    expected = np.mean(x[y] > x[~y].T)
    assert model.evaluate(x, y.astype(int), batch_size=32)["custom_auc"] == pytest.approx(expected, abs=0.005)


def test_custom_metric_is_in_the_original_units_of_standardized_targets(tmp_path, monkeypatch, rng):
    monkeypatch.chdir(tmp_path)
    x = rng.standard_normal((40, 2)).astype(np.float32)
    y = 30 + 10 * x[:, 0]
    np.savez("data.npz", x=x, y=y)
    Path("config.yaml").write_text(
        "data: {source: npz, path: data.npz}\nmodel: {layers: [{dense: 1}]}\n"
        "train: {loss: mse, metrics: [custom_rmse, custom_r2]}"
    )
    model = mlcli.load(mlcli.train("config.yaml", device="numpy").run, device="numpy")
    squared_error = np.mean((model.predict(x)[:, 0] - y) ** 2)
    scores = model.evaluate(x, y)
    assert scores["custom_rmse"] == pytest.approx(np.sqrt(squared_error), rel=1e-4)
    assert scores["custom_r2"] == pytest.approx(1 - squared_error / y.var(), abs=1e-3)


def test_custom_metric_selects_the_best_epoch_and_resumes_within_an_epoch(workspace):
    class Interrupt(mlcli.Callback):
        def on_step_end(self, progress):
            if progress.step == 10:
                signal.raise_signal(signal.SIGINT)

    overrides = ["train.metrics=custom_f1", "train.lr=3e-3"]
    mlcli.train("small.yaml", overrides, run="reference", device="numpy")
    with pytest.raises(KeyboardInterrupt):
        mlcli.train("small.yaml", overrides, run="resumed", device="numpy", callbacks=[Interrupt()])
    mlcli.resume("resumed")

    assert read_metrics("resumed") == read_metrics("reference")
    best_f1 = max(row["val_custom_f1"] for row in read_metrics("resumed") if row["kind"] == "epoch")
    assert read_metadata("resumed")["validation"]["custom_f1"] == best_f1


@pytest.mark.parametrize(
    ("loss", "metric", "expected_message"),
    [
        ("mse", "accuracy", "accuracy does not apply to mse"),
        ("cross_entropy", "mae", "mae does not apply to cross_entropy"),
        ({"cross_entropy": {"label_smoothing": 0.1}}, "perplexity", "perplexity does not apply"),
        ("cross_entropy", "acuracy", "unknown metric 'acuracy'. Did you mean 'accuracy'"),
        ("cross_entropy", [["accuracy"]], "unknown metric"),
    ],
)
def test_invalid_metric_raises_input_error(loss, metric, expected_message):
    with pytest.raises(InputError, match=expected_message):
        mlcli.Sequential([{"dense": 2}], device="numpy").compile(loss=loss, metrics=metric).evaluate([[1]], [0])


@pytest.mark.parametrize("name", ["loss", "val_error"])
def test_reserved_metric_name_is_rejected(name):
    with pytest.raises(ValueError, match=f"name='{name}'"):
        type("Reserved", (Metric,), {"name": name})


def test_accumulator_weights_batches_by_count_before_computing_results():
    accumulator = MetricAccumulator()
    accumulator.add({"loss": 1.0, "perplexity": 1.0, "accuracy": 1.0}, 2)
    accumulator.add({"loss": 4.0, "perplexity": 4.0, "accuracy": 0.0}, 1)
    assert accumulator.compute_scores() == {"loss": 2.0, "perplexity": math.exp(2), "accuracy": 0.666667}


def test_perplexity_does_not_overflow():
    assert math.isfinite(MetricAccumulator(1, {"perplexity": 1e6}).compute_scores()["perplexity"])


@pytest.mark.parametrize(
    ("better", "worse"),
    [
        ({"loss": 2, "accuracy": 0.9}, {"loss": 1, "accuracy": 0.8}),
        ({"loss": 1, "accuracy": 0.9}, {"loss": 2, "accuracy": 0.9}),
        ({"loss": 1, "accuracy": 0.1, "perplexity": 3}, {"loss": 2, "accuracy": 0.9, "perplexity": 7}),
        ({"loss": 1, "mae": 9}, {"loss": 2, "mae": 1}),
        ({"loss": 2, "custom_f1": 0.9}, {"loss": 1, "custom_f1": 0.8}),
        ({"loss": 1, "unregistered": 9}, {"loss": 2, "unregistered": 1}),
    ],
)
def test_better_scores_have_the_lower_selection_key(better, worse):
    assert get_selection_key(better) < get_selection_key(worse)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["loss", "accuracy", "perplexity"], "perplexity"),
        (["loss", "mae", "accuracy"], "accuracy"),
        (["loss", "mse", "mae"], "mae"),
        (["loss", "unregistered"], "loss"),
        ([], None),
    ],
)
def test_main_score_is_the_one_that_selects_epochs(names, expected):
    assert get_main_score_name(names) == expected


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("val_accuracy", 0.98765, "98.77%"),
        ("perplexity", 123.456, "123.5"),
        ("perplexity", 1e12, "1e+12"),
        ("mae", 12345.6, "12,346"),
        ("loss", 0.5, "0.5000"),
        ("unregistered", 1.5e-5, "1.5e-05"),
    ],
)
def test_scores_are_formatted_by_their_metric(name, value, expected):
    assert format_score(name, value) == expected


def test_module_imports_neither_numpy_nor_pydantic():
    script = "import sys, mlcli.training.metrics; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "mlcli.training.metrics" in modules
    assert not {"numpy", "pydantic"}.intersection(modules)
