import collections
from pathlib import Path

import numpy as np
import pytest

import mlcli
from mlcli.data.dataset import Dataset
from mlcli.runs.config import read_config
from mlcli.workflows.evaluate import evaluate_model
from mlcli.workflows.scaffold import generate_config
from tests.data.helpers import CLEAN_CSV, NUMPY_OPTIONS

pytestmark = pytest.mark.usefixtures("workspace")


@pytest.mark.parametrize("class_count", [2, 3])
def test_evaluation_agrees_with_predict_over_several_batches(rng, device, class_count):
    rows = "".join(f"{x},{'abc'[n % class_count]}\n" for n, x in enumerate(rng.normal(size=600)))
    Path("table.csv").write_text(f"size,kind\n{rows}")
    config_path = generate_config("table.csv", "configs", label="kind").path
    run = mlcli.train(config_path, ["train.epochs=1"], **NUMPY_OPTIONS).run
    evaluation = mlcli.evaluate(run, data="table.csv", device=device, threads=1)
    assert evaluation.probabilities == pytest.approx(mlcli.predict(run, "table.csv", **NUMPY_OPTIONS).values, abs=1e-5)
    assert evaluation.confusion.trace() / 600 == pytest.approx(evaluation.scores["accuracy"], abs=1e-6)


def test_probabilities_of_bucketed_sequences_are_in_sample_order(rng):
    layers = [{"embedding": {"dim": 4, "vocab": 9}}, {"gru": {"units": 3, "sequences": False}}]
    model = mlcli.Sequential(layers, device="numpy").compile("sgd", "cross_entropy", ["accuracy"])
    tokens = rng.integers(0, 9, (30, 6))
    lengths = rng.choice([2, 4, 6], 30)
    logits = np.concatenate([model.predict(row[None, :length]) for row, length in zip(tokens, lengths, strict=True)])
    model.classes = ["a", "b", "c"]

    evaluation = evaluate_model(model, Dataset([tokens], logits.argmax(axis=1), lengths=lengths), "test")
    expected_probabilities = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
    np.testing.assert_allclose(evaluation.probabilities, expected_probabilities, atol=1e-6)
    assert evaluation.confusion.trace() == 30


def test_task_regress_defaults_to_mse_and_evaluates_like_training():
    Path("table.csv").write_text(CLEAN_CSV, "utf-8")
    Path("table.yaml").write_text("data: {source: csv, path: table.csv, label: size}\nmodel: {layers: [dense: 1]}")
    result = mlcli.train("table.yaml", ["data.task=regress"], **NUMPY_OPTIONS)
    assert mlcli.evaluate(result.run, **NUMPY_OPTIONS).scores == pytest.approx(result.test)

    stored_config = read_config(result.run / "config.yaml", ["data.task=regress"])
    assert [loss.kind for loss in stored_config.train.loss] == ["mse"]
    overridden_config = read_config("table.yaml", ["data.task=regress", "train.loss=mae"])
    assert [loss.kind for loss in overridden_config.train.loss] == ["mae"]


def test_predefined_test_split_is_evaluated_without_training_files():
    result = mlcli.train("small.yaml", **NUMPY_OPTIONS)
    for path in Path("digits").glob("train-*"):
        path.unlink()
    assert mlcli.evaluate(result.run, **NUMPY_OPTIONS).scores == pytest.approx(result.test)


def test_unknown_or_absent_split_raises_input_error():
    run = mlcli.train("small.yaml", ["data.validation=0"], **NUMPY_OPTIONS).run
    with pytest.raises(mlcli.InputError, match="Did you mean 'test'"):
        mlcli.evaluate(run, "tset")
    with pytest.raises(mlcli.InputError, match="no validation split"):
        mlcli.evaluate(run, "val", **NUMPY_OPTIONS)


def test_imported_run_detects_the_source_of_evaluation_data():
    model = mlcli.Sequential(["flatten", {"dense": 3}], device="numpy").build((1, 8, 8))
    mlcli.export_onnx(model, "model.onnx")
    run = mlcli.import_onnx("model.onnx")
    assert mlcli.evaluate(run, data="digits", **NUMPY_OPTIONS).sample_count == 31
    Path("table.csv").write_text(CLEAN_CSV, "utf-8")
    with pytest.raises(mlcli.InputError, match="not trained on a table"):
        mlcli.evaluate(run, data="table.csv", **NUMPY_OPTIONS)
    with pytest.raises(mlcli.InputError, match="no data of its own"):
        mlcli.evaluate(run, **NUMPY_OPTIONS)


@pytest.mark.parametrize("labels", [["none", "none"], ["none", "1", "1"]])
def test_class_named_like_a_missing_value_is_evaluated(labels, workspace):
    rows = [f"{index},{label}" for index, label in enumerate(["none", "mild", "severe", "1"] * 10)]
    (workspace / "train.csv").write_text("\n".join(["x,pain", *rows]))
    (workspace / "new.csv").write_text("\n".join(["x,pain", *(f"1,{label}" for label in labels)]))
    (workspace / "pain.yaml").write_text("{data: {source: csv, path: train.csv}, model: {layers: [dense: 4]}}")
    run = mlcli.train("pain.yaml", **NUMPY_OPTIONS).run
    evaluation = mlcli.evaluate(run, data="new.csv", **NUMPY_OPTIONS)
    sample_counts = {scores.label: scores.sample_count for scores in evaluation.class_scores if scores.sample_count}
    assert sample_counts == collections.Counter(labels)
