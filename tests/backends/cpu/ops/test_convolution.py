import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlcli.backends.base import LazyMap
from mlcli.backends.window import Window
from tests.backends.cpu.helpers import (
    REFERENCE,
    assert_padding_untouched,
    conv_cases,
    cpu_backends,
    create_strided_array,
    requires_bf16,
    rngs,
    round_to_bf16_in_place,
)
from tests.helpers import assert_close

pytestmark = pytest.mark.usefixtures("guard_pages")

TOLERANCE = 2e-5


def assert_gradients_match_reference(x, weight, window, conv_dy, dx, dweight):
    conv_dy = conv_dy.astype(float)
    expected_dweight = np.empty(weight.shape)
    REFERENCE.conv2d_weight_gradient(x, conv_dy, window, expected_dweight)
    assert_close(dweight, expected_dweight, TOLERANCE)
    assert_close(dx, REFERENCE.conv2d_input_gradient(conv_dy, weight, window, x.shape[2:]), TOLERANCE)


@given(cpu_backends, rngs, conv_cases(), st.booleans(), st.sampled_from([None, (2, 2), (1, 2)]))
def test_fused_convolution_matches_reference(ops, rng, case, has_epilogue, pool_size):
    window = case.window
    out_channels = case.weight_shape[0]
    x = create_strided_array(rng, *case.input_shape)
    weight = create_strided_array(rng, *case.weight_shape)
    bias = create_strided_array(rng, out_channels)
    pool = Window(pool_size, pool_size) if pool_size else None
    conv_output = REFERENCE.conv2d(x.astype(float), weight, bias, window)
    pooled = REFERENCE.max_pool(conv_output, pool, False)[0] if pool else conv_output
    shortcut = create_strided_array(rng, *pooled.shape)
    dy = create_strided_array(rng, *pooled.shape)

    epilogue = LazyMap(lambda y, shortcut: np.maximum(y + shortcut, 0), [shortcut]) if has_epilogue else None
    y, argmax_indices = ops.convolutions.forward(x, weight, bias, window, pool, epilogue, True)
    assert_close(y, np.maximum(pooled + shortcut, 0) if has_epilogue else pooled, TOLERANCE)

    dweight = create_strided_array(rng, *weight.shape)
    dbias = create_strided_array(rng, out_channels)
    fused_dy = LazyMap(lambda y, dy: np.where(y > 0, dy, 0), [y, dy]) if has_epilogue else dy
    dx = ops.convolutions.backward(x, weight, window, pool, argmax_indices, fused_dy, dweight, dbias, needs_dx=True)

    # Rounding can decide between nearly equal values, so the reference uses the kernels' ReLU mask and argmax indices.
    conv_dy = np.where(y > 0, dy, 0) if has_epilogue else dy
    if pool:
        reference_indices = math.prod(pool_size) - argmax_indices  # the NumPy backend numbers the taps in reverse
        conv_dy = REFERENCE.max_pool_gradient(conv_dy, reference_indices, pool, conv_output.shape[2:])
    assert_gradients_match_reference(x, weight, window, conv_dy, dx, dweight)
    assert_padding_untouched(dweight)
    assert_close(dbias, conv_dy.astype(float).sum((0, 2, 3)), TOLERANCE)


@given(cpu_backends, rngs, st.data())
def test_sparse_weight_gradient_matches_reference(ops, rng, data):
    in_channels, out_channels = data.draw(st.sampled_from([(1, 20), (1, 7), (3, 16), (4, 9)]))
    kernel = data.draw(st.sampled_from([(3, 3), (5, 5), (2, 4)]))
    stride, dilation, padding = data.draw(st.sampled_from([(1, 1, 0), (2, 1, 1), (1, 2, 2)]))
    window = Window(kernel, (stride, stride), (padding,) * 4, (dilation, dilation))
    pool_size = data.draw(st.sampled_from([(2, 2), (3, 2)]))
    pool = Window(pool_size, pool_size)
    x = create_strided_array(rng, 3, in_channels, 21, 26)
    weight = create_strided_array(rng, out_channels, in_channels, *kernel)
    y, argmax_indices = ops.convolutions.forward(x, weight, None, window, pool, None, True)
    dy = create_strided_array(rng, *y.shape)
    dweight = create_strided_array(rng, *weight.shape)
    ops.convolutions.backward(x, weight, window, pool, argmax_indices, dy, dweight, None, needs_dx=False)

    reference_indices = math.prod(pool_size) - argmax_indices
    conv_dy = REFERENCE.max_pool_gradient(dy, reference_indices, pool, window.compute_output_size(21, 26))
    expected = np.empty(weight.shape)
    REFERENCE.conv2d_weight_gradient(x, conv_dy.astype(float), window, expected)
    assert_close(dweight, expected, TOLERANCE)
    assert_padding_untouched(dweight)


@given(cpu_backends, rngs, conv_cases())
def test_convolution_with_cached_weights_follows_weight_updates(ops, rng, case):
    x = create_strided_array(rng, *case.input_shape)
    weight = create_strided_array(rng, *case.weight_shape)
    convolve = ops.capture(lambda: ops.conv2d(x, weight, None, case.window), inference_only=True)
    for _ in range(2):
        weight[...] = rng.standard_normal(weight.shape)
        ops.invalidate_weight_cache(weight)
        assert_close(convolve(), REFERENCE.conv2d(x.astype(float), weight, None, case.window), TOLERANCE)


@requires_bf16
@given(cpu_backends, rngs, conv_cases())
def test_bf16_convolution_matches_reference_on_representable_operands(ops, rng, case):
    window = case.window
    x = round_to_bf16_in_place(create_strided_array(rng, *case.input_shape))
    weight = round_to_bf16_in_place(create_strided_array(rng, *case.weight_shape))
    expected_y = REFERENCE.conv2d(x.astype(float), weight, None, window)
    dy = round_to_bf16_in_place(create_strided_array(rng, *expected_y.shape))
    dweight = np.empty_like(weight)
    with ops.use_precision("bf16"):
        assert_close(ops.conv2d(x, weight, None, window), expected_y, TOLERANCE)
        dx = ops.convolutions.backward(x, weight, window, None, None, dy, dweight, None, needs_dx=True)
    assert_gradients_match_reference(x, weight, window, dy, dx, dweight)
