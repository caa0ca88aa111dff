import ctypes
import itertools

import llvmlite.binding as llvm
import numpy as np

from mlcli.backends.cpu.jit import target
from mlcli.backends.cpu.jit.compiler import compile_to_llvm


def record_range(out, start, stop, step):
    for index in range(start, stop, step):
        out[0] += 1
        out[out[0]] = index


def test_range_loop_matches_python():
    module = compile_to_llvm(record_range, (np.dtype(np.int64), None, None, None), "record_range")
    engine = llvm.create_mcjit_compiler(module, target.create_target_machine())
    run_kernel = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)(engine.get_function_address("record_range"))
    for start, stop, step in itertools.product(range(-5, 6), range(-5, 6), [-3, -1, 1, 2, 20]):
        out = np.zeros(20, np.int64)  # the count, and then the indices
        run_kernel(out.ctypes.data, start, stop, step)
        assert out[1 : 1 + out[0]].tolist() == list(range(start, stop, step))
