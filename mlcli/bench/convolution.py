"""Benchmark of one convolution, forward and backward, with each algorithm that supports it."""

import math
import time
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mlcli.backends import Backend, NumpyBackend, open_backend
from mlcli.backends.base import Precision
from mlcli.backends.window import Window
from mlcli.bench.timing import COOLDOWN_SECONDS, make_synchronous, measure_after_warmup
from mlcli.graph.ir import locate_shape_errors
from mlcli.layers import Conv2D
from mlcli.utils import memory, progress
from mlcli.utils.shapes import CHANNELS_LAST, FILTERS_LAST, Array, Shape, view_in_order

# Per method and direction.
TIME_BUDGET_SECONDS = 0.5
_BYTES_PER_ELEMENT = 16  # covers a float32 array, its gradient and temporaries


@dataclass(frozen=True)
class ConvolutionProblem:
    """A convolution of square images with a square kernel and `same` padding."""

    batch_size: int
    channels: int
    filters: int
    image_size: int
    kernel_size: int
    stride: int
    groups: int


class ConvolutionResult(NamedTuple):
    """The timings of one method. GFLOP/s count the operations of direct convolution, also for Winograd."""

    method: str
    forward_seconds: float
    backward_seconds: float  # for the gradients of both the input and the weight
    forward_gflops: float
    backward_gflops: float
    error: float  # max |output - float64 output| / max |float64 output|, in the first image


class _ConvolutionMethod(NamedTuple):
    name: str
    ops: Backend
    precision: Precision = "fp32"


class _Workload(NamedTuple):
    input_shape: Shape  # (N, C, H, W)
    weight_shape: Shape  # (F, C / groups, K, K)
    output_shape: Shape  # (N, F, H', W')
    window: Window
    forward_flops: int


def benchmark_convolution(
    problem: ConvolutionProblem, device: str = "cpu", threads: int | None = None
) -> list[ConvolutionResult]:
    """Time NumPy's im2col and the algorithms of `device`.

    Raises:
        InputError: If the convolution is invalid or does not fit in memory.
    """
    workload = _create_workload(problem)
    methods = _list_methods(problem, workload, open_backend(device, threads))
    rng = np.random.default_rng(0)
    return [_benchmark_method(workload, method, rng) for method in progress.track_items("Timing", methods)]


def _create_workload(problem: ConvolutionProblem) -> _Workload:
    fields = {
        "filters": problem.filters,
        "kernel": problem.kernel_size,
        "stride": problem.stride,
        "groups": problem.groups,
    }
    layer = Conv2D.from_mapping(fields | {"padding": "same"})
    input_shape = (problem.batch_size, problem.channels, problem.image_size, problem.image_size)
    with locate_shape_errors("conv2d", None):
        output_shape = layer.output_shape(input_shape)
        window = layer.get_window(input_shape[2:])

    output_size = math.prod(output_shape)
    im2col_size = output_size // problem.filters * problem.channels * problem.kernel_size**2
    hint = "Choose a smaller --batch or --size."
    memory.require_memory(_BYTES_PER_ELEMENT * (im2col_size + output_size), "The convolution", hint)

    weight_shape = layer.parameters(input_shape)["weight"].shape
    return _Workload(input_shape, weight_shape, output_shape, window, 2 * layer.count_multiply_adds(input_shape))


def _list_methods(problem: ConvolutionProblem, workload: _Workload, ops: Backend) -> list[_ConvolutionMethod]:
    methods = [_ConvolutionMethod("NumPy im2col", open_backend("numpy", ops.threads))]
    if ops.name == "cuda":
        methods.append(_ConvolutionMethod("im2col on the GPU", ops))
    if ops.name == "cpu":
        from mlcli.backends.cpu.backend import CpuBackend
        from mlcli.backends.cpu.ops.convolution import winograd
        from mlcli.backends.cpu.ops.convolution.geometry import ConvGeometry

        methods.append(_ConvolutionMethod("direct", CpuBackend(ops.threads, use_winograd=False)))
        if ops.has_bf16 and problem.groups == 1:
            bf16_ops = CpuBackend(ops.threads, use_winograd=False)
            methods.append(_ConvolutionMethod("direct, bf16", bf16_ops, "bf16"))
        geometry = ConvGeometry(workload.window, problem.batch_size, problem.channels, *workload.output_shape[1:])
        if winograd.is_applicable(geometry):
            methods.append(_ConvolutionMethod("Winograd", CpuBackend(ops.threads, use_winograd=True)))
    return methods


def _benchmark_method(workload: _Workload, method: _ConvolutionMethod, rng: np.random.Generator) -> ConvolutionResult:
    ops = method.ops
    window = workload.window
    x = _create_random_array(ops, workload.input_shape, CHANNELS_LAST, rng)
    dy = _create_random_array(ops, workload.output_shape, CHANNELS_LAST, rng)
    weight = _create_random_array(ops, workload.weight_shape, FILTERS_LAST, rng)
    dweight = _create_random_array(ops, workload.weight_shape, FILTERS_LAST, rng)

    def run_backward() -> None:
        if ops.convolutions:
            ops.convolutions.backward(x, weight, window, None, None, dy, dweight, None, needs_dx=True)
        else:
            height, width = workload.input_shape[2:]
            ops.conv2d_weight_gradient(x, dy, window, dweight)
            ops.conv2d_input_gradient(dy, weight, window, (height, width))

    time.sleep(COOLDOWN_SECONDS)
    run_forward = make_synchronous(ops.capture(lambda: ops.conv2d(x, weight, None, window)), ops)
    with ops.use_precision(method.precision):
        forward_seconds = measure_after_warmup(run_forward, TIME_BUDGET_SECONDS)
        backward_seconds = measure_after_warmup(make_synchronous(ops.capture(run_backward), ops), TIME_BUDGET_SECONDS)
        actual = ops.to_numpy(run_forward()[:1])

    expected = NumpyBackend(float).conv2d(ops.to_numpy(x[:1]).astype(float), ops.to_numpy(weight), None, window)
    error = float(np.abs(actual - expected).max() / np.abs(expected).max())
    forward_gflops = workload.forward_flops / 1e9 / forward_seconds
    backward_gflops = 2 * workload.forward_flops / 1e9 / backward_seconds
    return ConvolutionResult(method.name, forward_seconds, backward_seconds, forward_gflops, backward_gflops, error)


def _create_random_array(ops: Backend, shape: Shape, axis_order: Shape, rng: np.random.Generator) -> Array:
    """Create a device array of values in [-0.5, 0.5) whose axes are laid out in memory in `axis_order`."""
    array = view_in_order(ops.persistent((math.prod(shape),)), shape, axis_order)
    ops.write(array, rng.random(shape, np.float32) - 0.5)
    return array
