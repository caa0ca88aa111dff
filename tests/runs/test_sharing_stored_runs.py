"""A table run of format 1 stores categories without their counts, and exact medians."""

import json
from pathlib import Path

import numpy as np
import pytest

import mlcli
from mlcli import InputError
from mlcli.data.splits import compute_fingerprint
from mlcli.workflows.load import open_run
from tests.cli.helpers import update_run_metadata
from tests.workflows.test_pack import predict_values, read_all_bytes

pytestmark = pytest.mark.usefixtures("stored_runs")


@pytest.fixture
def run_with_rare_cells():
    """format-1 as the release would have stored it if only two rows had the first category, named like an address."""
    metadata = json.loads(Path("format-1/run.json").read_text())["data"]
    length, colour = metadata["table"]["columns"]
    length["median"] = 1.6912345
    colour["categories"][0] = "ann@example.org"
    text = Path("table.csv").read_text()
    Path("table.csv").write_text(text.replace("blue", "ann@example.org", 2).replace("blue", "red"))
    update_run_metadata("format-1", data=metadata)

    run = open_run(Path("format-1"), None, "numpy", 1)
    table, labels = run.config.data.read_split(Path("table.csv"), "train", run.metadata)
    metadata["fingerprint"] = compute_fingerprint(run.metadata.table_encoder.encode(table), labels)
    update_run_metadata("format-1", data=metadata)
    return "format-1"


def test_rare_categories_are_left_out_with_a_warning(run_with_rare_cells, log_records):
    packed = mlcli.pack_run(run_with_rare_cells, "packed", device="numpy")
    mlcli.export_onnx(run_with_rare_cells, "model.onnx")
    assert log_records.text.count("predicts differently") == 2
    assert mlcli.list_runs(packed)[0].test == {}

    Path("rare.csv").write_text("length,colour\n1,red\n,red\n1,ann@example.org\n")
    Path("unknown.csv").write_text("length,colour\n1,red\n,red\n1,green\n")
    expected = predict_values(run_with_rare_cells, "unknown.csv")
    for shared_path, copy in (("packed", packed), ("model.onnx", mlcli.import_onnx("model.onnx"))):
        assert [cell for cell in (b"example.org", b"1.6912345") if cell in read_all_bytes(shared_path)] == []
        np.testing.assert_allclose(predict_values(copy, "rare.csv"), expected, atol=1e-3)


def test_run_without_rare_categories_keeps_its_scores_and_predictions():
    packed = mlcli.pack_run("format-1", "packed", device="numpy")
    assert mlcli.list_runs(packed)[0].test == mlcli.list_runs("format-1")[0].test
    np.testing.assert_allclose(predict_values(packed, "table.csv"), predict_values("format-1", "table.csv"), atol=1e-3)


def test_categories_are_not_shared_if_they_cannot_be_counted():
    Path("table.csv").unlink()
    with pytest.raises(InputError, match=r"correct data\.path"):
        mlcli.pack_run("format-1", "packed", device="numpy")
    with pytest.raises(InputError, match=r"correct data\.path"):
        mlcli.export_onnx("format-1", "model.onnx")
    assert not Path("packed").exists()
