"""Print the GEMM kernel's assembly for any CPU, on any host: TRIPLE CPU LANES MR NR_VECTORS.

It needs a process of its own, because the kernels' modules read the vector width when they are imported.
"""

import sys

import llvmlite.binding as llvm
import numpy as np

from mlcli.backends.cpu.jit import target


def emit_gemm_assembly(triple, cpu_name, lanes, mr, nr_vectors):
    target.LANES = lanes
    target.HAS_AVX512 = lanes == 16
    from mlcli.backends.cpu.jit.compiler import compile_to_llvm
    from mlcli.backends.cpu.kernels.gemm import MicroTile, gemm

    floats = np.dtype(np.float32)
    offsets = np.dtype(np.int64)
    a_signature = floats, None, offsets, offsets
    b_signature = floats, None, None, None
    c_signature = floats, None, offsets, floats
    tile = MicroTile(mr, nr_vectors)
    signature = (tile, *a_signature, *b_signature, *c_signature, *[None] * 6, offsets, None)
    module = compile_to_llvm(gemm.function, signature, "gemm")

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target_machine = llvm.Target.from_triple(triple).create_target_machine(cpu=cpu_name, opt=3)
    module.triple = triple
    module.data_layout = str(target_machine.target_data)
    return target_machine.emit_assembly(module)


if __name__ == "__main__":
    print(emit_gemm_assembly(*sys.argv[1:3], *map(int, sys.argv[3:])))
