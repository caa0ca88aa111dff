"""`train.ema`, against an average of the weights of a model that trains without it."""

import copy

import numpy as np
import pytest
from safetensors.numpy import load_file

import mlcli
from mlcli import InputError
from tests.helpers import assert_close

LAYERS = [{"dense": 4}, {"dense": 5}, "batchnorm", "tanh", {"dense": 3}]


class AverageRecorder(mlcli.Callback):
    """Computes the documented average of a model's weights in float64."""

    def __init__(self, model, max_decay):
        self.model = model
        self.max_decay = max_decay
        self.average = {}

    def on_step_end(self, progress):
        decay = min(self.max_decay, (progress.step - 1) / (progress.step + 8))
        for name, weight in self.model.state_dict().items():
            self.average[name] = decay * self.average.get(name, 0) + (1 - decay) * weight.astype(np.float64)


def create_model(device="numpy", **options):
    model = mlcli.Sequential(LAYERS, input=(6,), device=device, threads=1)
    return model.compile(lr=0.05, freeze="dense_0", **options)


@pytest.fixture
def data(rng):
    return rng.standard_normal((40, 6)), rng.integers(0, 3, 40)


def test_fit_trains_the_raw_weights_and_validates_and_predicts_with_the_average(device, data):
    reference = create_model(device)
    recorder = AverageRecorder(reference, 0.5)
    reference_history = reference.fit(*data, batch_size=8, epochs=3, callbacks=[recorder])
    reference.load_state_dict(recorder.average)

    model = create_model(device, ema=0.5)
    history = model.fit(*data, batch_size=8, epochs=3, validation_data=data)
    assert history["loss"] == reference_history["loss"]
    for name, weight in model.state_dict().items():
        assert_close(weight, recorder.average[name], 1e-6)
    assert_close(history["val_loss"][-1], reference.evaluate(*data)["loss"], 1e-5)
    assert_close(model.predict(data[0]), reference.predict(data[0]), 1e-5)


def test_train_step_equals_a_step_of_fit(device, data):
    expected = create_model(device, ema=True)
    expected.fit(*data, epochs=4, shuffle=False)
    model = create_model(device, ema=True)
    for _ in range(4):
        model.train_step(*data)
        predictions = model.predict(data[0])
    np.testing.assert_array_equal(predictions, expected.predict(data[0]))


def test_invalid_batch_leaves_the_averaged_model_unchanged(data):
    model = create_model(ema=True)
    model.fit(*data, epochs=3)
    expected = model.state_dict()
    with pytest.raises(InputError, match="not a class index"):
        model.train_step(data[0], data[1] + 3)
    np.testing.assert_equal(model.state_dict(), expected)


def test_copy_continues_like_the_original(data):
    model = create_model(ema=True)
    model.fit(*data, epochs=3)
    clone = copy.deepcopy(model)
    np.testing.assert_equal(clone.state_dict(), model.state_dict())
    assert clone.fit(*data, epochs=2) == model.fit(*data, epochs=2)
    np.testing.assert_equal(clone.state_dict(), model.state_dict())


def test_loaded_weights_replace_the_raw_weights_and_the_average(data):
    model = create_model(ema=True)
    model.fit(*data, epochs=3)
    fresh_model = create_model()
    model.load_state_dict(fresh_model.state_dict())
    np.testing.assert_equal(model.state_dict(), fresh_model.state_dict())
    assert model.train_step(*data) == fresh_model.train_step(*data)


def test_checkpoints_hold_the_average_and_the_raw_weights(workspace):
    recorders = []

    def record_average(context):
        recorders.append(AverageRecorder(context.model, 0.999))
        return recorders

    mlcli.train("small.yaml", ["train.epochs=1"], run="raw", device="numpy", on_setup=record_average)
    mlcli.train("small.yaml", ["train.epochs=1", "train.ema=true"], run="averaged", device="numpy")
    best = load_file("averaged/checkpoints/best.safetensors")
    last = load_file("averaged/checkpoints/last.safetensors")
    for name, raw_weight in load_file("raw/checkpoints/best.safetensors").items():
        assert_close(best[name], recorders[0].average[name], 1e-6)
        np.testing.assert_array_equal(last[name], best[name])
        np.testing.assert_array_equal(last[f"optimizer/raw_weights/{name}"], raw_weight)


@pytest.mark.parametrize("value", [1, -0.1, "yes please", {"decay": 0.9}])
def test_invalid_decay_is_rejected(value):
    with pytest.raises(InputError, match="'ema'"):
        create_model(ema=value)
