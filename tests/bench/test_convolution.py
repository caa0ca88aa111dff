import contextlib

import numpy as np
import pytest

from mlcli.backends import NumpyBackend
from mlcli.bench.convolution import ConvolutionProblem, benchmark_convolution


def test_backward_pass_counts_twice_the_forward_operations(fake_clock):
    batch_size, channels, filters, image_size, kernel_size = 2, 3, 4, 5, 3
    (result,) = benchmark_convolution(
        ConvolutionProblem(batch_size, channels, filters, image_size, kernel_size, 1, 1), "numpy", threads=1
    )
    forward_flops = 2 * batch_size * channels * filters * image_size**2 * kernel_size**2
    assert result.method == "NumPy im2col"
    assert result.error < 1e-5
    assert result.forward_gflops == pytest.approx(forward_flops / fake_clock.tick_seconds / 1e9)
    assert result.backward_gflops == pytest.approx(2 * result.forward_gflops)


def test_error_is_measured_in_the_precision_of_the_method(fake_clock, monkeypatch):
    class ScalingBackend(NumpyBackend):
        """Has no capture, and doubles its output inside a precision block, which is a relative error of 1."""

        output_scale = 1

        @contextlib.contextmanager
        def use_precision(self, name):
            self.output_scale = 2
            yield
            self.output_scale = 1

        def conv2d(self, *args):
            return self.output_scale * super().conv2d(*args)

    monkeypatch.setattr("mlcli.bench.convolution.open_backend", lambda *_: ScalingBackend(np.float32))
    (result,) = benchmark_convolution(ConvolutionProblem(2, 3, 4, 5, 3, 1, 1), "numpy", threads=1)
    assert result.error == pytest.approx(1, rel=1e-5)
