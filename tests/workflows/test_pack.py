"""What `pack` and `export` disclose, and the precision of a packed run."""

import errno
import os
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import mlcli
from tests.cli.helpers import NUMPY_OPTIONS, assert_contains_all, train_run, update_run_metadata

pytestmark = pytest.mark.usefixtures("workspace")


def read_all_bytes(path):
    return b"".join(file.read_bytes() for file in [Path(path), *Path(path).rglob("*")] if file.is_file())


def get_weight_dtypes(run):
    return {array.dtype.name for array in load_file(Path(run, "checkpoints/best.safetensors")).values()}


def predict_values(run, path):
    return mlcli.predict(run, path, device="numpy").values


def train_on_contacts(rng):
    """Train on a table with 20 addresses of one row each, and two of many rows."""
    addresses = [f"person{index}@example.org" for index in range(20)] + ["sales@example.org", "help@example.org"] * 60
    rows = [f"{address},{rng.normal(5e4, 1e4):.4f},{'ab'[index % 2]}" for index, address in enumerate(addresses)]
    Path("contacts.csv").write_text("\n".join(["contact,income,group", *rows]))
    Path("contacts.yaml").write_text("{data: {source: csv, path: contacts.csv}, model: {layers: [dense: 2]}}")
    return train_run(config="contacts.yaml"), [row.split(",")[1] for row in rows]


def test_shared_files_hold_no_rare_cell_and_predict_the_same(rng, run_cli):
    run, incomes = train_on_contacts(rng)
    for command, output in (("pack", "packed"), ("export", "model.onnx")):
        stderr = run_cli(command, str(run), "--output", output).err
        assert_contains_all(stderr, "Included:", "column names", "2 categorical values", "2 classes")
        content = read_all_bytes(output)
        assert b"sales@example.org" in content
        assert [cell for cell in ["person", *incomes] if cell.encode() in content] == []
    for copy in ("packed", mlcli.import_onnx("model.onnx")):
        np.testing.assert_allclose(predict_values(copy, "contacts.csv"), predict_values(run, "contacts.csv"), atol=2e-3)


def test_packed_run_holds_no_path_or_host(workspace):
    base_run = train_run()
    run = train_run(f"train.init_from={base_run}", "data.test=digits")
    workers = {
        "settings": {"hosts": ["node7"]},
        "threads": None,
        "machines": {"node7": {"device": "cpu", "threads": 1}},
    }
    update_run_metadata(
        run,
        workers=workers,
        shares=[{"step": 0, "shares": {"node7": 1}}],
        error=f"To continue: mlcli resume {run.absolute()}",
        changes=[{"step": 8, "key": "data.path", "old": str(workspace), "new": str(workspace / "digits")}],
    )
    content = read_all_bytes(mlcli.pack_run(run, "packed", device="numpy"))
    assert [text for text in (workspace.name, "digits", "node7", "runs/") if text.encode() in content] == []


def test_packed_run_is_evaluated_on_given_data_and_summarized_without_any(run_cli):
    run = train_run()
    expected = mlcli.evaluate(run, device="numpy")
    packed = mlcli.pack_run(run, "packed", device="numpy")
    assert get_weight_dtypes(packed) == {"float16"}
    evaluation = mlcli.evaluate(packed, data="digits", device="numpy")
    assert evaluation.scores == pytest.approx(expected.scores, abs=1e-4)
    assert evaluation.baseline == expected.baseline
    assert "--data" in run_cli("eval", "packed", *NUMPY_OPTIONS, status=2).err
    assert mlcli.summarize_config(packed) == mlcli.summarize_config(run)


@pytest.mark.parametrize("noisy_target_count", [0, 1])
def test_weights_stay_in_float32_if_rounding_changes_a_score(noisy_target_count, rng, log_records):
    x = rng.normal(size=(600, 4))
    y = np.column_stack([1000 * x @ rng.normal(size=4), 1e6 * rng.normal(size=(600, noisy_target_count))])
    np.savez("linear.npz", x=x, y=y)
    Path("linear.yaml").write_text(
        "data: {source: npz, path: linear.npz, validation: 0}\n"
        f"model: {{layers: [dense: {y.shape[1]}]}}\n"
        "train: {loss: mse, optimizer: sgd, lr: 0.2, epochs: 10}\n"
    )
    run = train_run(config="linear.yaml")
    packed = mlcli.pack_run(run, "packed", device="numpy")
    assert "float16 would change" in log_records.text
    np.testing.assert_array_equal(predict_values(packed, "linear.npz"), predict_values(run, "linear.npz"))


def test_weights_stay_in_float32_if_the_data_is_missing():
    run = train_run()
    Path("digits").rename("moved")
    assert get_weight_dtypes(mlcli.pack_run(run, "packed", device="numpy")) == {"float32"}


@pytest.mark.parametrize("successful_sync_count", range(5))
def test_full_disk_leaves_nothing_behind(successful_sync_count, monkeypatch):
    syncs = iter(range(successful_sync_count))

    def sync_until_full(_):
        if next(syncs, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    run = train_run("train.epochs=1")
    monkeypatch.setattr(os, "fsync", sync_until_full)
    with pytest.raises(OSError, match="No space left"):
        mlcli.pack_run(run, "shared/packed", device="numpy")
    assert not Path("shared").exists()


def train_on_rare_categories():
    """Train on a column whose values mostly have three rows each, so that they become categories."""
    rows = [f"person{index % 40}@example.org,{index / 7},{'ab'[index % 2]}" for index in range(120)]
    Path("contacts.csv").write_text("\n".join(["contact,income,group", *rows]))
    Path("contacts.yaml").write_text("{data: {source: csv, path: contacts.csv}, model: {layers: [dense: 2]}}")
    return train_run(config="contacts.yaml")


@pytest.mark.parametrize(("command", "output"), [("pack", "packed"), ("export", "model.onnx")])
def test_rare_categories_without_data_are_shared_only_on_request(command, output, run_cli):
    run = train_on_rare_categories()
    Path("contacts.csv").rename("moved.csv")
    assert "--keep-rare-categories" in run_cli(command, str(run), "--output", output, status=2).err
    run_cli(command, str(run), "--output", output, "--keep-rare-categories")
    copy = mlcli.import_onnx(output) if command == "export" else output
    np.testing.assert_allclose(predict_values(copy, "moved.csv"), predict_values(run, "moved.csv"), atol=1e-6)
    assert "even if some are rare" in run_cli("pack", str(copy), "--output", "repacked").err


def test_table_run_without_rare_categories_is_shared_without_its_data(rng):
    run, _ = train_on_contacts(rng)
    Path("contacts.csv").unlink()
    mlcli.export_onnx(run, "model.onnx")
    assert get_weight_dtypes(mlcli.pack_run(run, "packed", device="numpy")) == {"float32"}


def test_run_with_an_undefined_custom_layer_is_packed_in_float32(workspace, log_records):
    run = train_run()
    expected_weights = mlcli.load(run).state_dict()
    config_path = run / "config.yaml"
    config_path.write_text(config_path.read_text().replace("  layers:\n", "  layers:\n  - custom_identity\n"))
    packed = mlcli.pack_run(run, "packed", device="numpy")
    assert "custom_identity" in log_records.text
    assert workspace.name.encode() not in read_all_bytes(packed)

    config_path = packed / "config.yaml"
    config_path.write_text(config_path.read_text().replace("  - custom_identity\n", ""))
    np.testing.assert_equal(mlcli.load(packed).state_dict(), expected_weights)


def test_resuming_a_packed_run_advises_init_from(run_cli):
    packed = mlcli.pack_run(train_run(), "packed", device="numpy")
    assert "train.init_from" in run_cli("resume", str(packed)).err
