"""The machine code of the depthwise kernel on the host, so that a new LLVM cannot slow it down unnoticed."""

import re

import numpy as np
import pytest

from mlcli.backends.cpu.jit import target
from mlcli.backends.cpu.jit.compiler import compile_to_llvm
from mlcli.backends.cpu.kernels.depthwise import MAX_TILE_WIDTH, DepthwiseSpec, convolve_depthwise
from mlcli.backends.cpu.ops.elementwise import TRACED_IDENTITY


@pytest.mark.skipif(not target.HAS_FMA, reason="requires FMA")
@pytest.mark.parametrize("is_weight_gradient", [False, True])
def test_kernel_row_is_one_basic_block_without_vector_spills(is_weight_gradient):
    tap_count = 5
    edge_columns = (0, MAX_TILE_WIDTH + tap_count - 2)
    epilogue = None if is_weight_gradient else TRACED_IDENTITY.program
    spec = DepthwiseSpec(MAX_TILE_WIDTH, tap_count, tap_count, 1, 1, edge_columns, False, is_weight_gradient, epilogue)
    floats = np.dtype(np.float32)
    table = np.dtype(np.int64)
    signature = (spec, floats, floats, floats, table, table, floats, *[None] * 5, table, None)
    module = compile_to_llvm(convolve_depthwise.function, signature, "depthwise")

    blocks = re.split(r"^\.?LBB\w+:", target.create_target_machine().emit_assembly(module), flags=re.MULTILINE)
    fma_counts = {block: len(re.findall(r"vfmadd|fmla", block)) for block in blocks}
    loop = max(blocks, key=fma_counts.get)
    assert fma_counts[loop] == MAX_TILE_WIDTH * tap_count
    assert not re.findall(r"(?:[xyz]mm|\bq)\d.*(?:%rsp|\[sp).*|%rsp.*[xyz]mm\d", loop)
