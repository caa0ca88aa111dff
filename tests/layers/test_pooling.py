import numpy as np
import pytest

from mlcli import Model
from tests.layers.helpers import build_single_layer_model

IDENTITY_CONVOLUTION = {"conv2d": {"filters": 1, "kernel": 1, "init": {"constant": 1}}}


@pytest.mark.parametrize("preceding_layers", [[], [IDENTITY_CONVOLUTION]], ids=["alone", "fused"])
def test_first_of_equal_maxima_receives_gradient(preceding_layers, device):
    model = Model.from_config({"input": [1, 2, 2], "layers": [*preceding_layers, {"maxpool2d": 2}]}, device=device)
    model.forward(np.ones((1, 1, 2, 2)), training=True)
    (dx,) = model.backward(np.ones((1, 1, 1, 1)))
    assert dx.ravel().tolist() == [1, 0, 0, 0]


def test_max_pooling_propagates_nan(device):
    model = build_single_layer_model({"maxpool2d": 2}, [1, 2, 2], device)
    assert np.isnan(model.forward([[[[1, np.nan], [3, 2]]]])).any()


def test_ceil_mode_drops_window_that_starts_in_padding(device):
    layer = {"maxpool2d": {"kernel": 2, "stride": 2, "padding": 1, "ceil_mode": True}}
    model = build_single_layer_model(layer, [1, 5, 5], device)
    assert model.forward(np.ones((1, 1, 5, 5))).shape == (1, 1, 3, 3)


def test_stochastic_pooling_samples_in_proportion_to_values(device):
    model = build_single_layer_model({"stochasticpool2d": 2}, [1, 2, 2], device)
    x = np.tile([[0.0, 1], [3, 6]], (20_000, 1, 1, 1))
    y = model.forward(x, training=True)
    frequencies = [(y == value).mean() for value in (0, 1, 3, 6)]
    np.testing.assert_allclose(frequencies, [0, 0.1, 0.3, 0.6], atol=0.01)
    (dx,) = model.backward(np.ones_like(y))
    np.testing.assert_array_equal(dx, x == y)


def test_stochastic_pooling_returns_expected_value_in_evaluation(device):
    model = build_single_layer_model({"stochasticpool2d": 2}, [1, 2, 2], device)
    np.testing.assert_allclose(model.forward([[[[0, 1], [3, 6]]]]).item(), 4.6, rtol=1e-6)
    assert model.forward(np.zeros((1, 1, 2, 2))).item() == 0
