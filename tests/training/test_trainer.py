import numpy as np
import pytest

from mlcli import InputError, Model, Sequential
from mlcli import layers as L


def test_invalid_labels_leave_the_training_state_unchanged(device, rng):
    config = {"input": [2], "layers": [{"dense": 4}, "batchnorm", "dropout", {"dense": 3}]}
    model = Model.from_config(config, device=device).compile()
    reference_model = Model.from_config(config, device=device).compile()
    x = rng.random((5, 2))
    y = np.array([0, 1, 2, 0, 1])
    for _ in range(2):  # during the capture, and during a replay
        with pytest.raises(InputError, match="label 3"):
            model.train_step(x, y + 1)
        assert model.train_step(x, y) == reference_model.train_step(x, y)
    np.testing.assert_equal(model.state_dict(), reference_model.state_dict())


def test_non_finite_loss_leaves_the_weights_unchanged(device):
    model = Sequential([L.Dense(3), L.BatchNorm(), L.ReLU(), L.Dense(2)], device=device).compile()
    model.train_step([[1], [2]], [0, 1])
    before = model.state_dict()
    assert np.isnan(model.train_step([[1], [np.nan]], [0, 1]))
    np.testing.assert_equal(model.state_dict(), before)


def test_parameters_that_reach_no_loss_do_not_decay():
    layers = [{"dense": {"units": 2, "name": name, "from": "input"}} for name in "abc"]
    model = Model.from_config({"input": [2], "layers": layers, "outputs": ["a", "b", "c", "c"]})
    model.compile("adamw", ["mse", {"mse": {"output": "c"}}], lr=0.1)
    before = model.state_dict()
    model.train_step([[1, 2]], [[3, 4]])
    unchanged_names = [name for name, weight in model.state_dict().items() if (weight == before[name]).all()]
    assert unchanged_names == ["b.weight", "b.bias"]
    assert len(model.predict([[1, 2]])) == 4


def test_bf16_is_close_to_fp32_or_warns_that_it_is_unavailable(device, rng, log_records):
    x = rng.standard_normal((64, 40))
    y = rng.standard_normal((64, 40))
    fp32_model = Sequential([L.Dense(40)], device=device).compile("sgd", "mse", precision="fp32")
    bf16_model = Sequential([L.Dense(40)], device=device).compile("sgd", "mse", precision="bf16")
    fp32_loss = fp32_model.train_step(x, y)
    bf16_loss = bf16_model.train_step(x, y)
    assert bf16_loss == pytest.approx(fp32_loss, rel=1e-2)
    if bf16_model.ops.has_bf16:
        assert bf16_loss != fp32_loss
        assert "uses fp32" not in log_records.text
    else:
        assert bf16_loss == fp32_loss
        assert "uses fp32" in log_records.text
