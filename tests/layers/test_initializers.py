import numpy as np
import pytest

from tests.helpers import assert_close
from tests.layers.helpers import build_single_layer_model


def initialize_dense_weight(init, units, feature_count):
    model = build_single_layer_model({"dense": {"units": units, "init": init}}, [feature_count], "numpy")
    return model.state_dict()["dense_0.weight"]


@pytest.mark.parametrize(
    ("init", "expected_mean", "expected_std"),
    [
        ("fan_in", 0, (1 / 600) ** 0.5),
        ("he", 0, (2 / 200) ** 0.5),
        ("xavier", 0, (2 / 500) ** 0.5),
        ({"normal": 0.1}, 0, 0.1),
        ({"uniform": [1, 3]}, 2, 2 / 12**0.5),
        ({"constant": 0.5}, 0.5, 0),
    ],
)
def test_initializer_has_expected_mean_and_std(init, expected_mean, expected_std):
    weight = initialize_dense_weight(init, units=300, feature_count=200)
    assert (weight.mean(), weight.std()) == pytest.approx((expected_mean, expected_std), rel=0.02, abs=2e-3)


@pytest.mark.parametrize(("units", "feature_count"), [(4, 9), (9, 4)])
def test_orthogonal_initializer_has_unit_singular_values(units, feature_count):
    weight = initialize_dense_weight("orthogonal", units, feature_count)
    assert_close(np.linalg.svd(weight).S, np.ones(4))
