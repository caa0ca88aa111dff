import numpy as np
import pytest

from tests.layers.helpers import build_single_layer_model

RATE = 0.25
ONES = np.ones((200, 1000))


@pytest.fixture
def model(device):
    return build_single_layer_model({"dropout": RATE}, [1000], device)


def compute_correlation(a, b):
    return np.corrcoef(a.ravel(), b.ravel())[0, 1]


def test_training_zeroes_elements_at_rate_and_rescales_the_rest(model):
    y = model.forward(ONES, training=True)
    np.testing.assert_allclose(np.unique(y), [0, 1 / (1 - RATE)])
    assert abs((y == 0).mean() - RATE) < 0.005


def test_backward_applies_forward_mask(model):
    y = model.forward(ONES, training=True)
    (dx,) = model.backward(ONES)
    np.testing.assert_array_equal(dx, y)


def test_masks_are_uncorrelated_across_steps_samples_and_positions(model):
    first_mask = model.forward(ONES, training=True)
    second_mask = model.forward(ONES, training=True)
    assert abs(compute_correlation(first_mask, second_mask)) < 0.01
    assert abs(compute_correlation(first_mask[1:], first_mask[:-1])) < 0.01
    assert abs(compute_correlation(first_mask[:, 1:], first_mask[:, :-1])) < 0.01


def test_evaluation_after_training_returns_input(model):
    model.forward(ONES, training=True)
    np.testing.assert_array_equal(model.forward(ONES), ONES)
