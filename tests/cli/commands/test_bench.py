import pytest

from mlcli.backends import open_backend

CONV = ("bench", "conv", "--batch", "2", "--size", "9")

pytestmark = pytest.mark.usefixtures("short_benchmarks")


def test_every_matmul_method_is_accurate_on_transposed_batches(run_json, monkeypatch):
    monkeypatch.setattr("mlcli.bench.matmul.TIME_BUDGET_SECONDS", 0.02)  # lets the measured submatrix grow
    options = ("--size", "33", "20", "70", "--batch", "3", "--transpose-a", "--transpose-b", "--threads", "2")
    entries = run_json("bench", "matmul", *options)["methods"]
    assert [entry["threads"] for entry in entries] == [1, 2, 1, 2, 1, 2]
    assert all(entry["error"] < 1e-5 for entry in entries)
    assert all(entry["gflops"] > 0 for entry in entries)


@pytest.mark.parametrize(("row_count", "is_extrapolated"), [(1, False), (64, True)])
def test_extrapolated_matmul_times_are_marked(row_count, is_extrapolated, run_mlcli, run_json):
    # With a time budget of zero, only the first two rows are measured, whatever the speed of the machine.
    arguments = ("bench", "matmul", "--dtype", "int64", "--size", str(row_count), "8", "8", "--threads", "1")
    entries = run_json(*arguments)["methods"]
    assert {entry["extrapolated"] for entry in entries} == {is_extrapolated}
    stdout = run_mlcli(*arguments).out
    assert ("~ extrapolated" in stdout) == is_extrapolated
    assert stdout.count(" ~") == (len(entries) if is_extrapolated else 0)


def test_every_float32_convolution_method_is_accurate(run_json):
    errors = {entry["method"]: entry["error"] for entry in run_json(*CONV)["methods"] if "bf16" not in entry["method"]}
    assert list(errors) == ["NumPy im2col", "direct", "Winograd"]
    assert max(errors.values()) < 1e-5


def test_bf16_convolution_is_measured_only_if_the_cpu_supports_it(run_json):
    bf16_errors = [entry["error"] for entry in run_json(*CONV)["methods"] if entry["method"] == "direct, bf16"]
    if open_backend("cpu").has_bf16:
        assert bf16_errors == [pytest.approx(5e-3, abs=4.9e-3)]
    else:
        assert bf16_errors == []


def test_winograd_is_omitted_for_a_strided_convolution(run_mlcli):
    stdout = run_mlcli("bench", "conv", "--batch", "2", "--stride", "2").out
    assert "NumPy im2col" in stdout
    assert "Winograd" not in stdout


def test_model_profile_covers_fused_layers_and_the_optimizer(run_mlcli, run_json):
    entries = run_json("bench", "model", "small.yaml")["parts"]
    assert entries[0]["operation"] == "conv2d + relu + maxpool2d"
    assert entries[-1]["name"] == "optimizer"
    assert sum(entry["share"] for entry in entries) == pytest.approx(1)
    assert "samples/s" in run_mlcli("bench", "model", "small.yaml", "--device", "numpy").out
