import numpy as np
import pytest

from tests.layers.helpers import build_single_layer_model


@pytest.mark.parametrize(
    ("kind", "expected_outputs", "expected_derivatives"),
    [
        ("bnll", [0, 1e4], [0, 1]),
        ("sigmoid", [0, 1], [0, 0]),
        ("tanh", [-1, 1], [0, 0]),
        ("gelu", [0, 1e4], [0, 1]),
        ("elu", [-1, 1e4], [0, 1]),
    ],
)
def test_activation_does_not_overflow_on_large_inputs(kind, expected_outputs, expected_derivatives, device):
    model = build_single_layer_model(kind, [2], device)
    np.testing.assert_allclose(model.forward([[-1e4, 1e4]], training=True), [expected_outputs], atol=1e-6)
    (dx,) = model.backward([[1, 1]])
    np.testing.assert_allclose(dx, [expected_derivatives], atol=1e-6)


@pytest.mark.parametrize("kind", ["relu", "tanh", "sigmoid", "softmax"])
def test_activation_propagates_nan(kind, device):
    model = build_single_layer_model(kind, [1, 2, 2], device)
    assert np.isnan(model.forward([[[[1, np.nan], [3, 2]]]])).any()
