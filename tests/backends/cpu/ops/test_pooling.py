import numpy as np
import pytest
from hypothesis import given

from mlcli.backends.window import Window
from tests.backends.cpu.helpers import REFERENCE, conv_cases, cpu_backends, create_strided_array, rngs
from tests.helpers import assert_close

pytestmark = pytest.mark.usefixtures("guard_pages")


@given(cpu_backends, rngs, conv_cases())
def test_max_pool_and_its_gradient_match_reference(ops, rng, case):
    kernel_height, kernel_width = case.window.kernel
    padding = (kernel_height // 2, 0, 0, kernel_width - 1)
    window = Window(case.window.kernel, case.window.stride, padding)
    x = create_strided_array(rng, *case.input_shape)

    y, argmax_indices = ops.max_pool(x, window, True)
    expected_y, reference_indices = REFERENCE.max_pool(x, window, True)
    np.testing.assert_array_equal(y, expected_y)

    dy = y
    expected_dx = REFERENCE.max_pool_gradient(dy, reference_indices, window, x.shape[2:])
    assert_close(ops.max_pool_gradient(dy, argmax_indices, window, x.shape[2:]), expected_dx)
