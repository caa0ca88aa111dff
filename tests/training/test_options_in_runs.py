"""The options of docs/training.md, together, in the commands that store, continue and distribute a run."""

import numpy as np
import pytest

import mlcli
from mlcli.workflows.pack import pack_run
from tests.distributed.helpers import assert_runs_close, assert_runs_identical, read_last_checkpoint
from tests.helpers import assert_close, make_digits

OVERRIDES = [
    "model.layers=[conv2d: {filters: 4, kernel: 3, bias: false}, batchnorm, tanh, flatten, dense: 3]",
    "data.limit=60",
    "train={optimizer: muon, lr: 0.01, schedule: cosine, batch_size: 13, epochs: 2, ema: 0.3}",
    "train.class_weights=balanced",
    "train.metrics=[f1, accuracy]",
    "train.groups=[{parameters: batchnorm_0, optimizer: {sgd: {momentum: 0.9}}, lr: 0.1}]",
]


class InterruptAfterStep(mlcli.Callback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, progress):
        if progress.step == self.step:
            raise KeyboardInterrupt


def train(*overrides, **options):
    return mlcli.train("small.yaml", [*OVERRIDES, *overrides], threads=1, **options)


def test_resuming_within_an_epoch_is_bit_identical(device, workspace):
    expected = train(device=device)
    with pytest.raises(KeyboardInterrupt):
        train("train.checkpoint_every=1", run="resumed", device=device, callbacks=[InterruptAfterStep(7)])
    result = mlcli.resume("resumed", threads=1)
    assert_runs_identical(result.run, expected.run)
    assert result.test == expected.test


def test_workers_match_a_single_process(workspace):
    pytest.importorskip("mpi4py")
    assert_runs_close(train(device="numpy", workers=2).run, train(device="numpy").run)


def test_local_sgd_extends_a_run_bit_identically(workspace):
    pytest.importorskip("mpi4py")
    options = {"device": "numpy", "workers": mlcli.Workers(2, shares="equal", average_every=3)}
    expected = train("train.schedule=constant", **options)
    run = train("train.schedule=constant", "train.epochs=1", **options).run
    mlcli.resume(run, ["train.epochs=2"])
    np.testing.assert_equal(read_last_checkpoint(run), read_last_checkpoint(expected.run))


def test_packed_and_exported_models_predict_like_the_run(workspace):
    onnxruntime = pytest.importorskip("onnxruntime")
    run = train(device="numpy").run
    images = make_digits(5)[0][:, None]
    expected = mlcli.load(run, device="numpy").predict(images)
    assert_close(mlcli.load(pack_run(run, "packed", device="numpy"), device="numpy").predict(images), expected, 1e-2)
    mlcli.export_onnx(run, "model.onnx")
    session = onnxruntime.InferenceSession("model.onnx")
    (logits,) = session.run(None, {session.get_inputs()[0].name: images / np.float32(255)})
    assert_close(logits, expected)
