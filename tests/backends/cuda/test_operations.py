"""CUDA operations against NumPy in float64, on arbitrary strides and on sizes that are vectorized or multi-stage."""

import gc
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlcli.backends import NumpyBackend, open_backend
from mlcli.backends.codegen.tracer import trace_function
from mlcli.backends.cuda import ptx
from mlcli.utils.shapes import view_in_order
from tests.fake_cupy import Device
from tests.helpers import assert_close

REFERENCE = NumpyBackend(np.float64)
generators = st.integers(0, 2**32).map(np.random.default_rng)
matrix_sizes = st.sampled_from([1, 2, 5, 16, 33, 130])
shapes = st.lists(st.integers(1, 9), max_size=5) | st.sampled_from([[40, 64, 60], [12, 3, 4000], [140_001], [500, 301]])


def make_strided_pair(ops, rng, shape):
    """Return the same values on the device and on the host, in a random memory order and with random padding."""
    padding = int(rng.choice([0, 0, 1, 4]))
    order = rng.permutation(len(shape)).tolist()
    padded_shape = [size + padding for size in shape]
    flat = rng.standard_normal(math.prod(padded_shape), np.float32)
    interior = (*[slice(padding, None)] * len(shape), ...)
    return [view_in_order(array, padded_shape, order)[interior] for array in (ops.constant(flat), flat.astype(float))]


@given(rng=generators, shape=shapes)
def test_map_reduce_and_copy_match_numpy(gpu, rng, shape):
    def function(x, y):
        return np.where(x > y, x * y, x - 2.5), np.tanh(x)

    def run_operations(backend, x, y, out):
        sums = backend.reduce("add", function, x, y, axes=axes)
        maxima = backend.reduce("maximum", function, x, y, axes=axes)
        return [*backend.map(function, x, y), *sums, *maxima, backend.copy(y, out)]

    ops = open_backend(gpu)
    axes = [axis for axis in range(len(shape)) if rng.random() < 0.5]
    broadcast_shape = [rng.choice([1, size]) for size in shape]
    pairs = [make_strided_pair(ops, rng, array_shape) for array_shape in (shape, broadcast_shape, shape)]
    device_arrays, host_arrays = zip(*pairs, strict=True)
    results = ops.capture(lambda: run_operations(ops, *device_arrays))()
    for actual, expected in zip(results, run_operations(REFERENCE, *host_arrays), strict=True):
        assert_close(ops.to_numpy(actual), expected, 1e-4)


@given(
    rng=generators, m=matrix_sizes, k=matrix_sizes, n=matrix_sizes, batch=st.sampled_from([(), (3,), (2, 1), (2, 3)])
)
def test_matmul_matches_numpy(gpu, rng, m, k, n, batch):
    ops = open_backend(gpu)
    operand_shapes = [(*batch, m, k), (*batch[1:], k, n), (n,), (*batch, m, n)]  # a, b, bias, out
    device_arrays, host_arrays = zip(*(make_strided_pair(ops, rng, shape) for shape in operand_shapes), strict=True)
    result = ops.capture(lambda: ops.matmul(*device_arrays))()
    assert_close(ops.to_numpy(result), REFERENCE.matmul(*host_arrays), 1e-5)


def measure_matmul_error(ops, precision, rng):
    a, b = rng.standard_normal((2, 256, 256), np.float32)
    with ops.use_precision(precision):
        result = ops.to_numpy(ops.matmul(ops.constant(a), ops.constant(b)))
    expected = a.astype(float) @ b
    return np.linalg.norm(result - expected) / np.linalg.norm(expected)


def test_bf16_rounds_operands_only_inside_its_block(gpu, rng):
    ops = open_backend(gpu)
    if not ops.has_bf16:
        pytest.skip("the GPU is older than Ampere")
    assert 1e-4 < measure_matmul_error(ops, "bf16", rng) < 1e-2
    assert measure_matmul_error(ops, "fp32", rng) < 1e-5


def test_bf16_is_ignored_before_ampere(fake_gpu, rng):
    Device.compute_capability = 7
    assert measure_matmul_error(open_backend("cuda"), "bf16", rng) < 1e-5


@pytest.mark.parametrize("nan_index", [0, 77, 9999])
def test_maximum_propagates_nan(gpu, nan_index):
    ops = open_backend(gpu)
    x = ops.constant(np.where(np.arange(10_000) == nan_index, np.nan, 1))
    (maximum,) = ops.read_scalars([ops.reduce("maximum", lambda x: x, x, axes=[0])])
    assert math.isnan(maximum)


def test_another_backend_can_be_freed_during_capture(gpu):
    def create_garbage():
        other_ops = open_backend(gpu)
        captured = other_ops.capture(lambda: other_ops.fill(other_ops.empty((9,)), 1))
        captured()
        return [other_ops, captured]

    def sum_while_collecting_garbage():
        twos = ops.fill(ops.empty((4,)), 2)
        garbage.clear()
        gc.collect()
        return ops.sum(twos, [0])

    ops = open_backend(gpu)
    garbage = create_garbage()
    assert ops.read_scalars([ops.capture(sum_while_collecting_garbage)()]) == [8]


def test_kernel_compiles_to_ptx_with_vector_loads_and_no_calls():
    program = trace_function(lambda x: (np.log(np.abs(x)), np.sqrt(np.rint(x))), ["float32"]).program
    reduction = ptx.ReductionSpec("maximum", loop_depth=2, unroll=8)
    spec = ptx.KernelSpec(program, 4, ("contiguous", "strided", "contiguous"), loop_depth=3, reduction=reduction)
    assembly = ptx.compile_to_ptx(ptx.KernelEmitter(spec).module).decode()
    assert f".entry {ptx.KERNEL_NAME}" in assembly
    assert "ld.global.v4" in assembly
    assert "call" not in assembly
