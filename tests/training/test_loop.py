import pytest

from mlcli import Callback, Sequential, TrainingError
from mlcli import layers as L


def test_last_batch_of_one_sample_does_not_bias_batchnorm_statistics(rng):
    x = 5 + 2 * rng.standard_normal((1201, 1))
    model = Sequential([L.Dense(1, init={"constant": 1}), L.BatchNorm(momentum=0.01)]).compile("sgd", "mse", lr=0)
    model.fit(x, x, batch_size=4)
    state = model.state_dict()
    assert state["batchnorm_0.running_mean"][0] == pytest.approx(5, rel=0.15)
    assert state["batchnorm_0.running_var"][0] == pytest.approx(4, rel=0.15)


def test_divergence_error_names_the_step(device, rng):
    model = Sequential([L.Dense(4), L.Dense(1)], device=device).compile("sgd", "mse", lr=100)
    with pytest.raises(TrainingError, match=r"diverged at step \d"):
        model.fit(rng.standard_normal((200, 3)), rng.standard_normal(200), batch_size=4)


def test_callback_sees_the_scheduled_lr_and_can_stop_training(rng):
    class StopAfterStep5(Callback):
        def __init__(self):
            self.learning_rates = []
            self.has_ended = False

        def on_step_end(self, progress):
            self.learning_rates.append(progress.lr)
            progress.stop = progress.step == 5

        def on_train_end(self, progress):
            self.has_ended = True

    model = Sequential([L.Dense(3)]).compile("sgd", lr=0.3, schedule={"constant": {"warmup": 3}})
    callback = StopAfterStep5()
    history = model.fit(rng.random((101, 2)), rng.integers(0, 3, 101), batch_size=50, epochs=9, callbacks=[callback])
    assert callback.learning_rates == pytest.approx([0.1, 0.2, 0.3, 0.3, 0.3])
    assert callback.has_ended
    assert len(history["loss"]) == 1
