"""Time mlcli's GEMM, packing included, beside NumPy's BLAS, on the three matmuls of ten dense layers.

    env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE python -m benchmarks.products

The two libraries are timed alternately, and the results are medians of the rounds.
"""

import argparse
import functools
import statistics
import time
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from mlcli.backends import open_backend
from mlcli.bench.timing import COOLDOWN_SECONDS, measure_after_warmup

THREAD_COUNT = 2


class DenseShape(NamedTuple):
    row_count: int
    input_size: int
    output_size: int


DENSE_SHAPES = [
    DenseShape(625, 9216, 20),
    DenseShape(64, 800, 500),
    DenseShape(128, 784, 256),
    DenseShape(128, 256, 128),
    DenseShape(3072, 256, 1024),
    DenseShape(3072, 256, 6000),
    DenseShape(64, 256, 1024),
    DenseShape(2048, 64, 128),
    DenseShape(1024, 1000, 1000),
    DenseShape(50, 4510, 77),
]


def create_operands(shape, rng):
    """Return the operands (A, B) of a dense layer's forward matmul and of its two gradients, by name."""
    x = rng.random((shape.row_count, shape.input_size), np.float32)
    weight = rng.random((shape.output_size, shape.input_size), np.float32)
    dy = rng.random((shape.row_count, shape.output_size), np.float32)
    return {"forward": (x, weight.T), "dweight": (dy.T, x), "dx": (dy, weight)}


def measure_gflops(ops, a, b, options):
    """Return the GFLOP/s of mlcli and of NumPy for `a @ b`."""
    out = ops.persistent((a.shape[0], b.shape[1]))
    mlcli_matmul = ops.capture(functools.partial(ops.matmul, a, b, out=out))
    numpy_matmul = functools.partial(np.matmul, a, b, out=out)
    mlcli_times = []
    numpy_times = []
    for _ in range(options.rounds):
        for function, times in ((mlcli_matmul, mlcli_times), (numpy_matmul, numpy_times)):
            time.sleep(COOLDOWN_SECONDS)
            times.append(measure_after_warmup(function, options.seconds))
    gflop_count = 2 * a.size * b.shape[1] / 1e9
    return gflop_count / statistics.median(mlcli_times), gflop_count / statistics.median(numpy_times)


def print_comparison(options):
    ops = open_backend("cpu", THREAD_COUNT)
    rng = np.random.default_rng(0)
    speedups = []
    print(f"{'M':>6}{'K':>6}{'N':>6}{'':10}{'mlcli':>7}{'NumPy':>7} GFLOP/s")
    for shape in DENSE_SHAPES:
        for name, (a, b) in create_operands(shape, rng).items():
            mlcli_gflops, numpy_gflops = measure_gflops(ops, a, b, options)
            speedups.append(mlcli_gflops / numpy_gflops)
            sizes = f"{a.shape[0]:6}{a.shape[1]:6}{b.shape[1]:6}"
            print(f"{sizes}  {name:8}{mlcli_gflops:7.0f}{numpy_gflops:7.0f}{speedups[-1]:7.2f}×", flush=True)
    print(f"geometric mean {statistics.geometric_mean(speedups):.2f}×, lowest {min(speedups):.2f}×")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=0.1, help="for each library in each round")
    options = parser.parse_args()
    with threadpool_limits(THREAD_COUNT):
        print_comparison(options)


if __name__ == "__main__":
    main()
