"""Exported models reproduce mlcli's outputs, both in ONNX Runtime and after being imported again."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlcli import Model, Sequential, export_onnx, import_onnx, layers, load, predict, train
from mlcli.config.loading import get_shipped_configs
from mlcli.config.registry import is_built_in
from mlcli.generation.poetry.generator import SHIPPED_MODEL_DIRECTORY
from mlcli.graph.builder import build_graph
from mlcli.inspection.random_inputs import create_random_inputs
from mlcli.interop.onnx.writer import LAYER_WRITERS
from mlcli.runs.config import read_config
from tests.helpers import as_tuple, assert_close
from tests.interop.onnx.helpers import get_metadata_entries, import_proto, run_onnxruntime
from tests.strategies import CASES, nested_models, randomize_weights

CONTAINER_KINDS = {"sequential", "residual", "parallel"}  # flattened when the graph is built


@pytest.fixture(scope="module")
def onnx_path(tmp_path_factory):
    """Module-scoped, because Hypothesis does not reset function-scoped fixtures between examples."""
    return tmp_path_factory.mktemp("export") / "model.onnx"


def assert_outputs_close(actual_outputs, expected_outputs):
    for actual, expected in zip(actual_outputs, expected_outputs, strict=True):
        assert_close(actual, expected)


def assert_export_matches_model(model, onnx_path, *, reimport=True, nonnegative_inputs=False):
    """Export `model` with random weights, and compare the outputs for two batch sizes."""
    rng = np.random.default_rng(0)
    graph = model.graph
    model.load_state_dict(randomize_weights(model.state_dict(), rng))
    proto = export_onnx(model, onnx_path)
    onnx.checker.check_model(onnx_path, full_check=True)
    # A model with a dynamic batch axis can be imported only if its samples are independent.
    reimported_model = import_proto(proto) if reimport and graph.has_independent_samples(graph.outputs) else None

    for batch_size in (1, 3):
        inputs = create_random_inputs(graph, list(graph.inputs.values()), batch_size, rng)
        if nonnegative_inputs:
            inputs = [np.abs(x) for x in inputs]
        expected_outputs = as_tuple(model.forward(*inputs))
        assert_outputs_close(run_onnxruntime(proto, *inputs), expected_outputs)
        if reimported_model is not None:
            assert_outputs_close(as_tuple(reimported_model.forward(*inputs)), expected_outputs)


def test_every_built_in_layer_has_an_exporter():
    built_in_types = {layer_type for layer_type in layers.Layer.registry.values() if is_built_in(layer_type)}
    kinds_without_exporter = {layer_type.kind for layer_type in built_in_types - LAYER_WRITERS.keys()}
    assert kinds_without_exporter == CONTAINER_KINDS


@pytest.mark.parametrize("kind", sorted(CASES.keys() - {"stochasticpool2d"}))
@given(data=st.data())
def test_layer_round_trips(kind, onnx_path, data):
    assert_export_matches_model(Model.from_config(data.draw(CASES[kind]), device="numpy"), onnx_path)


@given(config=CASES["stochasticpool2d"])
def test_stochastic_pooling_exports_its_inference_form(config, onnx_path):
    """The layer is defined for nonnegative inputs, and the importer does not support its operators."""
    model = Model.from_config(config, device="numpy")
    assert_export_matches_model(model, onnx_path, reimport=False, nonnegative_inputs=True)


@given(config=nested_models())
def test_nested_model_round_trips(config, onnx_path):
    assert_export_matches_model(Model.from_config(config, device="numpy"), onnx_path)


@pytest.mark.parametrize("name", get_shipped_configs())
def test_shipped_config_round_trips(name, onnx_path):
    config = read_config(name)
    sample_shape = (12,) if config.is_language_modeling else (1, 28, 28)
    graph = build_graph(config.model, {"input": sample_shape}, vocabulary_size=40)
    assert_export_matches_model(Model(config.model, device="numpy").build_from_graph(graph), onnx_path)


@pytest.mark.parametrize("count_padding", [False, True])
def test_average_pool_window_may_extend_past_padding(count_padding, onnx_path):
    pools = [layers.AvgPool2D(3, stride, padding=1, ceil_mode=True, count_padding=count_padding) for stride in (2, 3)]
    assert_export_matches_model(Sequential(pools, input=[2, 6, 8], device="numpy"), onnx_path)


def test_model_without_batch_axis_exports(onnx_path):
    model = Model.from_config({"batched": False, "inputs": {"a": [4, 5], "b": [5, 6]}, "layers": ["matmul"]})
    assert_export_matches_model(model, onnx_path)


def test_run_keeps_normalization_classes_and_metrics(run_mlcli, rng):
    run_mlcli("train", "small.yaml", "--run", "original")
    assert "input: float32 (batch, 1, 8, 8)" in run_mlcli("export", "original", "--output", "small.onnx").out
    proto = onnx.load("small.onnx")
    images = rng.random((5, 1, 8, 8))
    assert_close(run_onnxruntime(proto, images)[0], load("original").predict(images))
    assert json.loads(get_metadata_entries(proto)["classes"]) == [0, 1, 2]

    run_mlcli("import", "small.onnx", "--run", "imported")
    assert load("imported").state_dict().keys() == load("original").state_dict().keys()
    original_metrics = json.loads(run_mlcli("eval", "original", "--data", "digits", "--json").out)
    imported_metrics = json.loads(run_mlcli("eval", "imported", "--data", "digits", "--json").out)
    assert imported_metrics == original_metrics


def test_regression_predicts_in_target_units(run_mlcli, rng):
    x = rng.normal(50, 10, (200, 3))
    np.savez("homes.npz", x=x, y=x @ [[1000, 0], [50, 1], [0, 2]] + 1e5)
    Path("homes.yaml").write_text(
        "data: {source: npz, path: homes.npz}\nmodel: {layers: [dense: 2]}\ntrain: {loss: mse}"
    )
    run_mlcli("train", "homes.yaml")
    run_mlcli("export", "runs/homes", "--output", "homes.onnx")
    run_mlcli("import", "homes.onnx", "--run", "imported")
    proto = onnx.load("homes.onnx")
    expected = load("runs/homes").predict(x)
    assert expected.min() > 9e4
    assert_close(run_onnxruntime(proto, x)[0], expected, 1e-6)
    assert_close(load("imported").predict(x), expected, 1e-6)

    # A graph optimizer may rename a normalization node. The import must then not normalize twice.
    proto.graph.node[0].name = "renamed"
    onnx.save(proto, "optimized.onnx")
    assert_close(load(import_onnx("optimized.onnx")).predict(x), expected, 1e-5)


def test_poetry_model_has_dynamic_length_and_generates_same_poem_after_import(run_mlcli, rng):
    run_mlcli("export", str(SHIPPED_MODEL_DIRECTORY), "--output", "poetry.onnx")
    proto = onnx.load("poetry.onnx")
    model = load(SHIPPED_MODEL_DIRECTORY, device="numpy")
    vocabulary = json.loads(get_metadata_entries(proto)["vocabulary"])
    assert vocabulary.index("春") == model.tokenizer.encode("春")[0]
    token_ids = rng.integers(0, len(vocabulary), (2, 5))
    assert_close(run_onnxruntime(proto, token_ids)[0], model.predict(token_ids))

    run_mlcli("import", "poetry.onnx", "--run", "poetry")
    assert run_mlcli("poem", "--seed", "1", "--run", "poetry").out == run_mlcli("poem", "--seed", "1").out


def test_output_without_onnx_suffix_is_rejected(run_mlcli):
    original_config = Path("small.yaml").read_text()
    assert "must be an .onnx file" in run_mlcli("export", "run", "--output", "small.yaml", status=2).err
    assert Path("small.yaml").read_text() == original_config


@pytest.mark.parametrize(
    ("time_offset", "expected_type"), [(0, onnx.TensorProto.FLOAT), (1_700_000_000, onnx.TensorProto.DOUBLE)]
)
def test_table_gives_what_predict_gives(time_offset, expected_type, workspace, rng):
    """float32 has a spacing of 128 at a Unix time, which is more than the range of the column."""
    features = np.column_stack([time_offset + rng.integers(0, 60, 200), rng.normal(size=200)])
    targets = features[:, 0] + 10 * features[:, 1]
    np.savetxt("events.csv", np.column_stack([features, targets]), "%.17g", ",", header="sent,size,seen", comments="")
    Path("events.yaml").write_text(
        "{data: {source: csv, path: events.csv, task: regress}, model: {layers: [dense: 1]}}"
    )
    run = train("events.yaml", ["train.lr=0.1", "train.epochs=5"], device="numpy").run
    features[0, 1] = 1e30
    np.savetxt("new.csv", features, "%.17g", ",", header="sent,size", comments="")
    expected = predict(run, "new.csv", device="numpy").values

    proto = export_onnx(run, "model.onnx")
    onnx.checker.check_model(proto, full_check=True)
    assert {value.type.tensor_type.elem_type for value in (*proto.graph.input, *proto.graph.output)} == {expected_type}
    np.testing.assert_allclose(run_onnxruntime(proto, features)[0], expected, rtol=0, atol=1e-3)
    reimported_run = import_onnx("model.onnx")
    np.testing.assert_allclose(predict(reimported_run, "new.csv", device="numpy").values, expected, rtol=0, atol=1e-3)
