"""`Model.save`, `copy.deepcopy`, `summary` and `repr`."""

import copy
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mlcli
from mlcli import InputError, Model, Sequential
from mlcli import layers as L
from mlcli.inspection.random_inputs import create_random_inputs
from tests.cli.helpers import NUMPY_OPTIONS, assert_contains_all, train_language_model, train_run
from tests.model.test_model import IMAGES, LABELS, X, create_classifier
from tests.strategies import CASES, nested_models, randomize_weights


@given(config=st.one_of(*CASES.values(), nested_models()))
def test_saved_model_loads_with_the_same_outputs(config, tmp_path_factory):
    rng = np.random.default_rng(0)
    model = Model.from_config(config, device="numpy")
    model.load_state_dict(randomize_weights(model.state_dict(), rng))
    loaded = mlcli.load(model.save(tmp_path_factory.mktemp("run")), device="numpy")
    inputs = create_random_inputs(model.graph, list(model.graph.inputs.values()), 3, rng)
    np.testing.assert_equal(loaded.forward(*inputs), model.forward(*inputs))


@pytest.mark.parametrize("x", [X, IMAGES[:, None], 100 * X - 50], ids=["unit range", "uint8", "other range"])
def test_commands_accept_a_saved_sequential(x, workspace, run_cli):
    model = create_classifier(device="numpy")
    model.fit(x, LABELS)
    model.classes = ["top", "middle", "bottom"]
    model.save("saved")
    np.savez("digits.npz", x=x, y=np.array(model.classes)[LABELS])

    np.testing.assert_allclose(mlcli.predict("saved", "digits.npz", device="numpy").values, model.predict(x), atol=1e-6)
    document = json.loads(run_cli("eval", "saved", "--data", "digits.npz", "--json", *NUMPY_OPTIONS).out)
    assert document["loss"] == pytest.approx(model.evaluate(x, LABELS)["loss"], abs=1e-5)
    for arguments in (
        "summary saved",
        "runs saved",
        "compare saved",
        "export saved --output saved.onnx",
        "pack saved --output packed --device numpy",
        "train saved data.path=digits.npz train.init_from=saved --device numpy",
    ):
        run_cli(*arguments.split())


def test_saved_model_keeps_block_names_and_several_inputs(tmp_path):
    config = {"blocks": {"head": [{"dense": 2}]}, "layers": ["concat", "head"]}
    model = Model(config, device="numpy")
    inputs = np.ones((2, 3)), np.ones((2, 4))
    expected = model.forward(*inputs)
    np.testing.assert_equal(mlcli.load(model.save(tmp_path), device="numpy").forward(*inputs), expected)


def test_loaded_model_is_saved_with_its_preprocessing_and_new_weights(workspace):
    model = mlcli.load(train_run("train.epochs=1"), device="numpy")
    model.fit(X, LABELS)
    saved = model.save("tuned")
    np.testing.assert_equal(mlcli.load(saved, device="numpy").predict(X), model.predict(X))
    assert mlcli.evaluate(saved, device="numpy").sample_count == 31
    assert mlcli.list_runs(saved)[0].test == {}
    with pytest.raises(InputError, match="already exists"):
        model.save("tuned")


def test_saved_language_model_generates_the_same_text(workspace):
    model = mlcli.load(train_language_model("the quick brown fox. " * 50), device="numpy")
    loaded = mlcli.load(model.save("saved"), device="numpy")
    assert mlcli.sample(loaded, "the", 20, seed=0) == mlcli.sample(model, "the", 20, seed=0)


def test_layer_class_without_a_kind_of_its_own_is_not_saved(tmp_path):
    class ModifiedDense(L.Dense):
        pass

    with pytest.raises(InputError, match="unique `kind`"):
        Sequential([ModifiedDense(2)], input=(3,), device="numpy").save(tmp_path / "run")
    assert list(Path(tmp_path).iterdir()) == []


def test_deep_copy_is_independent_and_continues_training_identically(device):
    model = create_classifier(device=device)
    model.fit(X, LABELS, batch_size=101)
    weights = model.state_dict()
    clone = copy.deepcopy(model)
    np.testing.assert_equal(clone.gradients(), model.gradients())
    clone.fit(X, LABELS, batch_size=101, epochs=2)
    np.testing.assert_equal(model.state_dict(), weights)
    model.fit(X, LABELS, batch_size=101, epochs=2)
    np.testing.assert_equal(clone.state_dict(), model.state_dict())
    assert type(clone) is Sequential


def test_deep_copy_of_a_loaded_model_keeps_its_preprocessing(workspace):
    model = mlcli.load(train_run("train.epochs=1"), device="numpy")
    np.testing.assert_equal(copy.deepcopy(model).predict(X), model.predict(X))


def test_summary_and_repr_show_the_layers():
    model = Sequential([L.Dense(5, name="<b>"), "relu"], device="numpy")
    assert repr(copy.deepcopy(model)) == "Sequential on numpy, not built yet: dense, relu"
    summary = model.build((3,)).summary()
    assert summary.splitlines()[2].split() == ["<b>", "dense", "(N,", "5)", "20", "30"]
    assert summary.total.parameters == 20
    assert repr(model) == f"Sequential on numpy, input (N, 3)\n{summary!r}"
    assert_contains_all(model._repr_html_(), "<pre>", "&lt;b&gt;")
