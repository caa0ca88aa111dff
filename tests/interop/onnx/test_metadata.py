"""The metadata of exported files is a stored format.

golden/NAME.onnx was exported by mlcli 0.1.0, and golden/NAME.json holds sample inputs with the predictions of the
original run. Do not regenerate these files: they represent the files that users already have.
"""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from mlcli import export_onnx, import_onnx, load
from tests.helpers import assert_close
from tests.interop.onnx.helpers import get_metadata_entries

GOLDEN_DIRECTORY = Path(__file__).parent / "golden"
GOLDEN_NAMES = ["table", "regression", "images", "text"]


def assert_golden_predictions(run_directory, name):
    golden = json.loads((GOLDEN_DIRECTORY / f"{name}.json").read_text())
    predictions = load(run_directory, device="numpy").predict(np.array(golden["inputs"]))
    assert_close(predictions, golden["predictions"], 1e-5)


@pytest.mark.parametrize("name", GOLDEN_NAMES)
def test_golden_file_imports_with_same_predictions(name, tmp_path):
    run_directory = import_onnx(GOLDEN_DIRECTORY / f"{name}.onnx", tmp_path / "run")
    assert_golden_predictions(run_directory, name)


@pytest.mark.parametrize("name", GOLDEN_NAMES)
def test_export_reproduces_golden_metadata(name, tmp_path):
    golden_path = GOLDEN_DIRECTORY / f"{name}.onnx"
    run_directory = import_onnx(golden_path, tmp_path / "run")
    exported = export_onnx(run_directory, tmp_path / "model.onnx")
    assert get_metadata_entries(exported) == get_metadata_entries(onnx.load(golden_path))


def test_identity_normalization_adds_no_nodes(tmp_path):
    """Token ids are int64, so a float Sub node on them would make the file invalid."""
    run_directory = import_onnx(GOLDEN_DIRECTORY / "text.onnx", tmp_path / "run")
    exported = export_onnx(run_directory, tmp_path / "model.onnx")
    assert [node.name for node in exported.graph.node if node.name.startswith("normalize/")] == []
    onnx.checker.check_model(exported, full_check=True)


@pytest.mark.parametrize("name", GOLDEN_NAMES)
def test_import_moves_scaling_from_graph_to_run(name, tmp_path):
    """The names of the scaling nodes are part of the format: without them, the nodes would become layers."""
    run_directory = import_onnx(GOLDEN_DIRECTORY / f"{name}.onnx", tmp_path / "run")
    layer_kinds = {node.layer.kind for node in load(run_directory, device="numpy").graph.nodes}
    assert layer_kinds.isdisjoint({"scale", "power"})


def test_invalid_metadata_is_ignored_with_warning(tmp_path, log_records):
    proto = onnx.load(GOLDEN_DIRECTORY / "table.onnx")
    onnx.helper.set_model_props(proto, {"mlcli": '{"seed": 0}'})
    onnx.save(proto, tmp_path / "model.onnx")
    run_directory = import_onnx(tmp_path / "model.onnx", tmp_path / "run")
    assert "only its graph" in log_records.text
    assert_golden_predictions(run_directory, "table")


@pytest.mark.parametrize(("test_split", "expected_test_split"), [("digits", None), ("0.25", 0.25)])
def test_metadata_omits_data_paths(test_split, expected_test_split, run_mlcli):
    run_mlcli("train", "small.yaml", f"data.test={test_split}", "train.epochs=1", "--run", "run")
    proto = export_onnx("run", "model.onnx")
    data_config = json.loads(get_metadata_entries(proto)["mlcli"])["data"]
    assert "path" not in data_config
    assert data_config.get("test") == expected_test_split
    assert str(Path.cwd()).encode() not in proto.SerializeToString()
