"""The scores of `eval`, and their baselines, against scikit-learn."""

import json
import re
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from sklearn import metrics
from sklearn.dummy import DummyClassifier, DummyRegressor

import mlcli
from tests.cli.helpers import NUMPY_OPTIONS, assert_contains_all, train_language_model, train_run, update_run_metadata

pytestmark = pytest.mark.usefixtures("workspace")


def train_on_arrays(x, y, units, loss, *overrides):
    """Train on all but the last 300 samples, which are the test split."""
    np.savez("arrays.npz", x_train=x[:-300], y_train=y[:-300], x_test=x[-300:], y_test=y[-300:])
    np.save("test.npy", x[-300:])
    Path("arrays.yaml").write_text(
        "data: {source: npz, path: arrays.npz, validation: 0}\n"
        f"model: {{layers: [dense: {units}]}}\n"
        f"train: {{loss: {loss}, lr: 0.05, epochs: 2}}\n"
    )
    return str(train_run(*overrides, config="arrays.yaml"))


@pytest.fixture
def evaluate_json(run_cli):
    return lambda run: json.loads(run_cli("eval", run, "--json", *NUMPY_OPTIONS).out)


def predict_test_split(run):
    return mlcli.predict(run, "test.npy", device="numpy").values


@pytest.mark.parametrize(
    ("class_count", "units", "loss"), [(2, 1, "bce"), (2, 2, "cross_entropy"), (4, 4, "cross_entropy")]
)
def test_classification_scores_and_baseline(class_count, units, loss, rng, evaluate_json):
    x = rng.normal(size=(700, 3))
    y = np.digitize(x[:, 0] + rng.normal(size=700), [-0.8, 0.5, 1][: class_count - 1])
    run = train_on_arrays(x, y, units, loss)
    document = evaluate_json(run)

    def compute_expected(probabilities):
        scores = {
            "loss": metrics.log_loss(y[-300:], probabilities),
            "accuracy": metrics.accuracy_score(y[-300:], probabilities.argmax(axis=1)),
        }
        if class_count == 2:
            scores["auc"] = metrics.roc_auc_score(y[-300:], probabilities[:, 1])
        return scores

    probabilities = predict_test_split(run)
    expected = compute_expected(probabilities)
    assert {name: document[name] for name in expected} == pytest.approx(expected, abs=1e-4)
    prior = DummyClassifier(strategy="prior").fit(x[:-300], y[:-300]).predict_proba(x[-300:])
    assert document["baseline"] == pytest.approx(compute_expected(prior), abs=1e-6)
    assert document["confusion"] == metrics.confusion_matrix(y[-300:], probabilities.argmax(axis=1)).tolist()
    expected_f1 = metrics.f1_score(y[-300:], probabilities.argmax(axis=1), average=None)
    assert [entry["f1"] for entry in document["classes"]] == pytest.approx(expected_f1)


@pytest.mark.parametrize("target_count", [1, 2])
def test_regression_scores_and_baseline(target_count, rng, evaluate_json):
    x = rng.normal(size=(700, 3))
    y = (x[:, :2] + rng.normal(size=(700, 2)))[:, :target_count] * [1000, 0.1][:target_count] + 50
    run = train_on_arrays(x, y, target_count, "mse")
    document = evaluate_json(run)

    functions = {"mae": metrics.mean_absolute_error, "rmse": metrics.root_mean_squared_error, "r2": metrics.r2_score}
    means = DummyRegressor().fit(x[:-300], y[:-300]).predict(x[-300:]).reshape(300, -1)
    for key, totals, predictions in (
        ("scores", document, predict_test_split(run)),
        ("baseline", document["baseline"], means),
    ):
        for name, function in functions.items():
            assert totals[name] == pytest.approx(function(y[-300:], predictions), rel=1e-4)
            expected = function(y[-300:], predictions, multioutput="raw_values")
            assert [label[key][name] for label in document["labels"]] == pytest.approx(expected, rel=1e-4)


def test_multi_label_scores_and_baseline(rng, evaluate_json, run_cli):
    x = rng.normal(size=(700, 3))
    y = (x + rng.normal(size=(700, 3)) > [0, 1, -1]).astype(np.float32)
    run = train_on_arrays(x, y, 3, "bce")
    document = evaluate_json(run)

    probabilities = predict_test_split(run)
    for name, function in (("precision", metrics.precision_score), ("recall", metrics.recall_score)):
        expected = function(y[-300:], probabilities > 0.5, average=None)
        assert [label["scores"][name] for label in document["labels"]] == pytest.approx(expected)
    assert document["auc"] == pytest.approx(metrics.roc_auc_score(y[-300:], probabilities))
    majority_accuracies = (y[-300:] == (y[:-300].mean(axis=0) > 0.5)).mean(axis=0)
    assert [label["baseline"]["accuracy"] for label in document["labels"]] == pytest.approx(majority_accuracies)
    assert document["baseline"]["accuracy"] == pytest.approx(majority_accuracies.mean(), abs=1e-6)
    assert f"({majority_accuracies[2]:.2%})" in run_cli("eval", run, *NUMPY_OPTIONS).out
    assert f"({majority_accuracies[2]:.2%})" in mlcli.write_report(run, device="numpy").read_text(encoding="utf-8")


def test_language_model_baseline_is_the_unigram_perplexity():
    run = train_language_model("aaab" * 2000)
    expected = np.exp(-0.75 * np.log(0.75) - 0.25 * np.log(0.25))
    assert mlcli.evaluate(run, device="numpy").baseline["perplexity"] == pytest.approx(expected, rel=0.02)


def test_train_eval_and_report_print_the_baseline(run_cli):
    train_stdout = run_cli("train", "small.yaml", *NUMPY_OPTIONS).out
    accuracy = f"{11 / 31:.2%}"  # the classes are equally frequent in training, and the first has 11 test samples
    assert re.search(f"^baseline .* accuracy {accuracy}$", train_stdout, re.MULTILINE)
    assert re.search(f"^baseline .* accuracy {accuracy}$", run_cli("eval", "runs/small").out, re.MULTILINE)
    page = mlcli.write_report("runs/small", device="numpy").read_text(encoding="utf-8")
    assert_contains_all(page, f"baseline {accuracy}", f"baseline {np.log(3):.4f}")


def test_baseline_is_stored_or_else_fitted_on_the_training_split():
    run = train_run()
    expected = mlcli.evaluate(run, device="numpy").baseline
    Path("digits").rename("moved")
    assert mlcli.evaluate(run, data="moved", device="numpy").baseline == expected
    update_run_metadata(run, label_means=None)
    assert mlcli.evaluate(run, data="moved", device="numpy").baseline == {}
    Path("moved").rename("digits")
    assert mlcli.evaluate(run, device="numpy").baseline == expected


@pytest.mark.parametrize(
    "arguments",
    [["eval", "--data", "many.npz"], ["predict", "many.npz"], ["predict", "many.npz", "--csv", "--columns", "label"]],
    ids=" ".join,
)
def test_memory_does_not_grow_as_rows_times_classes(arguments, rng, run_cli):
    row_count, class_count = 6000, 3000
    run = mlcli.Sequential([{"dense": class_count}], input=(2,), device="numpy").save("run")
    update_run_metadata(run, label_means=[1 / class_count] * class_count)
    np.savez("many.npz", x=rng.normal(size=(row_count, 2)), y=np.arange(row_count) % class_count)
    tracemalloc.start()
    try:
        run_cli(arguments[0], "run", *arguments[1:], *NUMPY_OPTIONS)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 4 * row_count * class_count  # less than one float32 copy
