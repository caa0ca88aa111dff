import numpy as np
import pytest
from hypothesis import assume, example, given
from hypothesis import strategies as st

from mlcli.backends.base import LazyMap
from mlcli.backends.cpu.backend import CpuBackend
from mlcli.backends.window import Window
from tests.backends.cpu.helpers import assert_padding_untouched, create_strided_array
from tests.helpers import assert_close
from tests.strategies import integer_pairs

torch = pytest.importorskip("torch")

pytestmark = pytest.mark.usefixtures("guard_pages")

TOLERANCE = 2e-5

windows = st.builds(
    lambda kernel, stride, vertical, horizontal, dilation: Window(
        tuple(kernel), tuple(stride), (*vertical, *horizontal), tuple(dilation)
    ),
    integer_pairs(1, 9),
    integer_pairs(1, 4),
    integer_pairs(0, 5),
    integer_pairs(0, 5),
    integer_pairs(1, 3),
)
input_shapes = st.tuples(st.integers(1, 3), st.sampled_from([2, 16, 19, 200]), st.integers(1, 40), st.integers(1, 40))


@given(st.integers(1, 3), windows, input_shapes, st.booleans())
@example(2, Window((3, 3), (1, 1), (1, 1, 1, 1)), (1, 96, 56, 56), False)
@example(2, Window((3, 3), (2, 2), (0, 1, 0, 1)), (3, 32, 16, 16), False)
@example(2, Window((5, 5), (1, 1), (2, 2, 2, 2)), (2, 48, 7, 7), True)
@example(2, Window((5, 5), (2, 2), (2, 2, 2, 2)), (2, 72, 57, 57), True)
def test_depthwise_convolution_matches_pytorch(thread_count, window, input_shape, has_dx_addend):
    assume(min(window.compute_output_size(*input_shape[2:])) > 0)
    rng = np.random.default_rng(0)
    channels = input_shape[1]
    window = Window(window.kernel, window.stride, window.padding, window.dilation, groups=channels)
    x = create_strided_array(rng, *input_shape)
    weight = create_strided_array(rng, channels, 1, *window.kernel)
    bias = create_strided_array(rng, channels)
    scale = create_strided_array(rng, channels).reshape(1, channels, 1, 1)
    dx_addend = create_strided_array(rng, *input_shape) if has_dx_addend else None

    torch_x, torch_weight, torch_bias = (torch.tensor(a.astype(float), requires_grad=True) for a in (x, weight, bias))
    top, bottom, left, right = window.padding
    padded = torch.nn.functional.pad(torch_x, (left, right, top, bottom))
    expected = torch.conv2d(padded, torch_weight, torch_bias, window.stride, 0, window.dilation, channels)
    dy = create_strided_array(rng, *expected.shape)
    expected.backward(torch.tensor(dy.astype(float)))

    convolutions = CpuBackend(thread_count).convolutions
    epilogue = LazyMap(lambda y, scale: np.maximum(y * scale, -0.5), [scale])
    y, _ = convolutions.forward(x, weight, bias, window, None, epilogue)
    assert_close(y, np.maximum(expected.detach().numpy() * scale, -0.5), TOLERANCE)

    dweight = create_strided_array(rng, *weight.shape)
    dbias = create_strided_array(rng, channels)
    dx = convolutions.backward(x, weight, window, None, None, dy, dweight, dbias, True, dx_addend)
    assert_close(dx, torch_x.grad.numpy() + (dx_addend if has_dx_addend else 0), TOLERANCE)
    assert_close(dweight, torch_weight.grad.numpy(), TOLERANCE)
    assert_close(dbias, torch_bias.grad.numpy(), TOLERANCE)
    assert_padding_untouched(dweight)
