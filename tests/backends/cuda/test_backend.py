"""Whole workflows and failures on device "cuda". Every test that takes the fixture `device` also runs on it."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given

from mlcli import Callback, InputError, Sequential, load, train
from mlcli.backends import open_backend
from mlcli.inspection.gradcheck import check_gradients
from tests.fake_cupy import CUDARuntimeError, Device
from tests.helpers import assert_close
from tests.strategies import build_test_graph, nested_models

STATEFUL_MODEL_OVERRIDES = [
    "model.layers=[conv2d: 4, batchnorm, relu, flatten, dropout: 0.1, dense: 3]",
    "data.augment=[crop: 1, flip, cutout: 2]",
]


@given(model=nested_models())
def test_nested_graphs_pass_the_gradient_check(model, gpu):
    *_, kernel_check = check_gradients(build_test_graph(model), open_backend(gpu), 3)
    assert kernel_check.passed


def test_run_resumes_evaluates_and_predicts_on_another_device(gpu, run_mlcli):
    def run_json(*arguments, device):
        return json.loads(run_mlcli(*arguments, "--json", "--device", device).out)

    def predict_probabilities(device):
        return [row["probability"] for row in run_json("predict", "host", "x.npy", device=device)["predictions"]]

    overrides = [*STATEFUL_MODEL_OVERRIDES, "train.optimizer=sgd"]
    run_mlcli("train", "small.yaml", *overrides, "--run", "host", "--device", "numpy")
    run_mlcli("train", "small.yaml", *overrides, "train.epochs=1", "--run", "moved", "--device", gpu)
    run_mlcli("resume", "moved", "train.epochs=2", "--device", "numpy")
    run_mlcli("resume", "moved", "train.epochs=3", "--device", gpu)
    moved_weights = load("moved", "last", device="numpy").state_dict()
    for name, expected in load("host", "last", device="numpy").state_dict().items():
        assert_close(moved_weights[name], expected)

    expected_loss = run_json("eval", "host", device="numpy")["loss"]
    assert run_json("eval", "host", device=gpu)["loss"] == pytest.approx(expected_loss, abs=1e-4)
    np.save("x.npy", np.zeros((2, 8, 8), np.uint8))
    assert_close(predict_probabilities(gpu), predict_probabilities("numpy"))


def test_regression_and_language_model_match_numpy(gpu, run_mlcli, rng):
    x = rng.normal(50, 10, (200, 3))
    np.savez("homes.npz", x=x, y=x.sum(axis=1))
    Path("homes.yaml").write_text(
        "{data: {source: npz, path: homes.npz}, model: {layers: [dense: 1]}, train: {loss: mse}}"
    )
    Path("abc.txt").write_text("abcd" * 500)
    layers = "[embedding: 8, lstm: 16, dense: vocab]"
    Path("abc.yaml").write_text(f"{{data: {{source: text, path: abc.txt, length: 8}}, model: {{layers: {layers}}}}}")
    overrides = ["train.epochs=15", "train.lr=0.03"]
    for config in ("homes.yaml", "abc.yaml"):
        actual = train(config, overrides, device=gpu).test
        assert actual == pytest.approx(train(config, overrides, device="numpy").test, abs=1e-3)
    assert "abcdabcd" in run_mlcli("sample", "runs/abc", "--start", "ab", "--temperature", "0", "--device", gpu).out


def test_bf16_training_is_close_to_fp32(gpu, workspace):
    overrides = ["train.optimizer=sgd", "train.epochs=1"]
    expected_loss = train("small.yaml", overrides, device=gpu).test["loss"]
    bf16_loss = train("small.yaml", [*overrides, "train.precision=bf16"], device=gpu).test["loss"]
    assert bf16_loss == pytest.approx(expected_loss, rel=0.02)


def test_poem_has_the_requested_form(gpu, run_mlcli):
    (poem,) = json.loads(run_mlcli("poem", "--form", "wujue", "--device", gpu, "--json").out)["poems"]
    assert [len(line) for line in poem["lines"]] == [5] * 4


def test_bench_commands_measure_the_gpu(gpu, run_mlcli, monkeypatch):
    monkeypatch.setattr("mlcli.bench.matmul.TIME_BUDGET_SECONDS", 0.01)
    monkeypatch.setattr("mlcli.bench.convolution.TIME_BUDGET_SECONDS", 0.01)
    monkeypatch.setattr("mlcli.bench.model.TIME_BUDGET_SECONDS", 0.01)
    for arguments in (["matmul", "--size", "8", "9", "10"], ["conv", "--batch", "1", "--size", "4"]):
        result = json.loads(run_mlcli("bench", *arguments, "--device", gpu, "--json").out)["methods"][-1]
        assert "GPU" in result["method"]
        assert result["error"] < 1e-5
    assert json.loads(run_mlcli("bench", "model", "small.yaml", "--device", gpu, "--json").out)["step"] > 0


def test_invalid_tokens_and_labels_raise_before_any_weight_changes(gpu):
    layers = [{"embedding": {"dim": 4, "vocab": 5}}, "flatten", {"dense": 3}]
    model = Sequential(layers, input=[2], device=gpu).compile()
    initial_weights = model.state_dict()
    for x, y, expected_message in (([[1, 7]], [0], "Token id 7"), ([[1, 2]], [3], "label 3")):
        with pytest.raises(InputError, match=expected_message):
            model.train_step(np.array(x), y)
    with pytest.raises(InputError, match=r"Token id 0\.5"):
        model.predict(np.array([[0.5, 1]]))
    assert all(np.array_equal(weight, initial_weights[name]) for name, weight in model.state_dict().items())


class CounterRecorder(Callback):
    """Samples one counter of the fake device after each step."""

    def __init__(self, counter_name):
        self.counter_name = counter_name
        self.totals = []

    def on_step_end(self, progress):
        self.totals.append(getattr(Device, self.counter_name))

    def get_counts_per_step(self):
        return np.diff(self.totals)


def test_step_synchronizes_once(fake_gpu, workspace):
    recorder = CounterRecorder("synchronization_count")
    overrides = [*STATEFUL_MODEL_OVERRIDES, "train.epochs=1", "train.clip_norm=1"]
    train("small.yaml", overrides, device="cuda", callbacks=[recorder])
    assert set(recorder.get_counts_per_step()) == {1}


@pytest.mark.parametrize(("free_bytes", "is_resident"), [(10**6, True), (10**5, False)])
def test_dataset_stays_on_the_device_if_it_fits(free_bytes, is_resident, fake_gpu, rng):
    Device.free_bytes = free_bytes
    x = rng.random((400, 100), np.float32)
    recorder = CounterRecorder("uploaded_bytes")
    Sequential([{"dense": 2}], device="cuda").compile().fit(x, np.zeros(400, int), 20, callbacks=[recorder])
    assert (recorder.get_counts_per_step() < x[:20].nbytes).all() == is_resident


def test_launch_count_is_independent_of_model_depth(fake_gpu, rng):
    launch_counts = set()
    for depth in (1, 6):
        model = Sequential([{"dense": {"units": 3, "activation": "tanh", "repeat": depth}}], device="cuda").compile()
        recorder = CounterRecorder("launch_count")
        model.fit(rng.random((40, 3)), np.zeros(40, int), 10, callbacks=[recorder])
        launch_counts |= set(recorder.get_counts_per_step())
    assert len(launch_counts) == 1


def test_graphs_for_different_batch_sizes_share_memory(fake_gpu, monkeypatch):
    def allocate_and_record(cupy, size):
        block_sizes.append(size)
        return cupy.get_default_memory_pool().malloc(size)

    block_sizes = []
    monkeypatch.setattr("mlcli.backends.cuda.capture._MIN_BLOCK_BYTES", 1024)
    monkeypatch.setattr("mlcli.backends.cuda.capture._allocate_block", allocate_and_record)
    model = Sequential([{"dense": 500}], input=[2], device="cuda")
    model.predict(np.ones((40, 2)))
    initial_bytes = sum(block_sizes)
    assert initial_bytes >= 40 * 500 * 4
    for batch_size in range(30, 40):
        assert model.predict(np.ones((batch_size, 2))).shape == (batch_size, 500)
    assert sum(block_sizes) == initial_bytes


def test_setup_failures_name_the_fix(fake_gpu, run_mlcli, monkeypatch):
    def get_error_output(status):
        return run_mlcli("train", "small.yaml", "--device", "cuda", status=status).err

    def make_failing_function(exception):
        def raise_exception(*_):
            raise exception

        return raise_exception

    Device.free_bytes = 10_000
    assert "Lower the batch size" in get_error_output(status=1)
    fake_gpu.zeros = make_failing_function(OSError("libnvrtc.so.12: cannot open shared object file"))
    assert "CUDA's libraries" in get_error_output(status=2)
    fake_gpu.cuda.runtime.getDeviceCount = make_failing_function(CUDARuntimeError("cudaErrorInsufficientDriver"))
    assert "nvidia-smi" in get_error_output(status=2)
    monkeypatch.setitem(sys.modules, "cupy", None)
    assert '".[cuda13]"' in get_error_output(status=2)
