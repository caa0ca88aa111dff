import numpy as np

from tests.helpers import assert_close
from tests.layers.helpers import build_single_layer_model

DEFAULT_EPS = 1e-5


def test_batchnorm_is_accurate_with_large_mean(device, rng):
    x = (1000 + rng.standard_normal((500, 2))).astype(np.float32)
    expected = (x - x.mean(0, dtype=float)) / np.sqrt(x.var(0, dtype=float) + DEFAULT_EPS)
    model = build_single_layer_model("batchnorm", [2], device)
    assert_close(model.forward(x, training=True), expected)


def test_batchnorm_is_accurate_with_outlier_in_first_sample(device):
    x = np.zeros((128, 1, 32, 32), np.float32)
    x[0, 0, 0, 0] = 1.3
    expected = (x - x.mean(dtype=float)) / np.sqrt(x.var(dtype=float) + DEFAULT_EPS)
    model = build_single_layer_model("batchnorm", [1, 32, 32], device)
    assert_close(model.forward(x, training=True), expected)
