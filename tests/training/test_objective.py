import numpy as np
import pytest

from mlcli import InputError, Model, Sequential


@pytest.mark.parametrize(
    "last_layers", [[], ["softmax"], [{"reshape": [2, 1, 1]}, {"softmax": {"axis": 1}}, "flatten"]]
)
def test_extreme_logits_give_an_exact_loss(last_layers, device):
    model = Model.from_config({"input": [2], "layers": ["scale", *last_layers]}, device=device).compile("sgd", lr=0)
    assert model.train_step([[1000, -1000]], [1]) == 2000
    assert model.gradients()["scale_0.weight"].tolist() == [1000, 1000]


@pytest.mark.parametrize("last_layer", [{"dropout": 0.1}, {"tile": 1}, {"transpose": [1]}])
def test_softmax_that_is_not_last_raises_input_error(last_layer):
    with pytest.raises(InputError, match="softmax_0 must be last"):
        Sequential([{"dense": 3}, "softmax", last_layer]).compile().train_step([[1]], [0])


def test_bce_fuses_a_sigmoid_that_precedes_a_reshape(rng):
    x = rng.random((6, 1, 2, 2))
    layers = ["flatten", {"dense": {"units": 4, "activation": "sigmoid"}}, {"reshape": [1, 2, 2]}]
    model = Sequential(layers).compile("sgd", "bce", [])
    y = model.predict(x)
    expected_loss = -np.mean(x * np.log(y) + (1 - x) * np.log(1 - y))
    assert model.evaluate(x, x)["loss"] == pytest.approx(expected_loss, abs=1e-6)
