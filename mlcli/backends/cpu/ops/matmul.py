"""Matrix multiplication, C (m, n) = A (m, k) · B (k, n) + bias: the loops around the GEMM kernel.

    _partition_matmul       splits one of batch, k, n and m among threads
    _plan_blocked_gemm      packs blocks of A if that pays, and attaches prefetches
    _plan_blocks            for each batch chunk, NC block and KC block: packs B, then loops over MC blocks of A and C
    plan_gemm               binds the kernel's arguments for one block
    kernels/gemm.py         loops over MR × NR micro-tiles

All but the last run in Python and only produce kernel calls, so a replay executes nothing but kernels.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np

from mlcli.backends.cpu.jit.kernel import KernelCall
from mlcli.backends.cpu.jit.target import L2_BLOCK_FLOATS, LANES
from mlcli.backends.cpu.kernels.gemm import MAX_NR_VECTORS, choose_micro_tile, gemm
from mlcli.backends.cpu.ops.bf16 import plan_to_bf16
from mlcli.backends.cpu.ops.elementwise import ThreadLocalSum
from mlcli.backends.cpu.ops.matvec import can_use_dot_products, run_dot_products
from mlcli.backends.cpu.ops.packing import (
    MAX_KC,
    MAX_PACKED_A_ROWS,
    MIN_M_FOR_PACKING,
    CacheBlock,
    PackedBlock,
    PackedMatrix,
    choose_cache_blocks,
    is_strided_along_k,
    plan_pack_a,
    plan_pack_block,
    plan_pack_matrix,
    run_pack_constant_block,
    should_pack_a,
)
from mlcli.backends.cpu.ops.prefetch import attach_prefetches
from mlcli.backends.cpu.ops.strides import build_offset_table, build_split_offset_tables, has_contiguous_rows
from mlcli.backends.cpu.runtime.partition import get_length, partition_range, split_into_blocks
from mlcli.backends.cpu.runtime.runtime import CpuRuntime, ThreadScratch
from mlcli.utils.shapes import get_element_strides

FMA_PER_CYCLE = 2 * LANES  # two vector FMA units

_MIN_SIZE_FOR_BF16 = 32  # if m, n or k is smaller, converting the operands costs more than it saves
_SKINNY_MIN_N = 256
# A thread's share is split further only into chunks of this size, which amortize reading A and packing B.
_MIN_CHUNK_N = 128
_MIN_CHUNK_M = 384

_MIN_SPLIT_K = 16  # if k is split, each chunk has at least twice this length
_MAX_MERGED_MC_BLOCKS = 6  # up to this many MC blocks are planned as one kernel call


def run_matmul(runtime: CpuRuntime, a: np.ndarray, b: np.ndarray, bias: np.ndarray | None, c: np.ndarray) -> None:
    """Compute c (..., m, n) = a (..., m, k) · b (..., k, n) + bias (n).

    The rows of `c` and `bias` must be contiguous. The leading axes of `a` and `b` broadcast to those of `c`.
    """
    if c.ndim > 2 and math.prod(c.shape[:-2]) == 1:
        run_matmul(runtime, a.reshape(a.shape[-2:]), b.reshape(b.shape[-2:]), bias, c.reshape(c.shape[-2:]))
    elif c.ndim > 2:
        _run_gemm(runtime, a, b, bias, c)
    elif can_use_dot_products(a, b):
        run_dot_products(runtime, a, b, bias, c)
    elif can_use_dot_products(b.T, a.T):  # Cᵀ = Bᵀ · Aᵀ
        run_dot_products(runtime, b.T, a.T, None if bias is None else bias[:, None], c.T)
    elif c.shape[1] == 1 and bias is None and has_contiguous_rows(c.T):  # as a row, the result fills vectors
        _run_gemm(runtime, b.T, a.T, None, c.T)
    else:
        _run_gemm(runtime, a, b, bias, c)


def _run_gemm(runtime: CpuRuntime, a: np.ndarray, b: np.ndarray, bias: np.ndarray | None, c: np.ndarray) -> None:
    m, n = c.shape[-2:]
    k = a.shape[-1]
    use_bf16 = runtime.use_bf16 and min(m, n, k) >= _MIN_SIZE_FOR_BF16

    # The longest leading axis becomes the kernel's batch axis, -3. The other leading axes are looped over in Python.
    leading_shape = (1, *c.shape[:-2])
    batch_size = max(leading_shape)
    batch_axis = leading_shape.index(batch_size)
    a = np.moveaxis(np.broadcast_to(a, (*leading_shape, *a.shape[-2:])), batch_axis, -3)
    b = np.moveaxis(np.broadcast_to(b, (*leading_shape, *b.shape[-2:])), batch_axis, -3)
    c = np.moveaxis(c[None], batch_axis, -3)

    cycles = c.size * k / FMA_PER_CYCLE + b.size / LANES
    split_k_sum = ThreadLocalSum(runtime, c)
    phase = []
    for thread_index, chunk in enumerate(_partition_matmul(runtime, a, b, cycles)):
        scratch = ThreadScratch(runtime, thread_index)
        if chunk.k_range.start:  # split-k: the first thread writes to `c` and adds the bias, and the others do not
            thread_c = split_k_sum.get_partial(thread_index)
            thread_bias = None
        else:
            thread_c = c
            thread_bias = None if bias is None else bias[chunk.n_range]
        calls = []
        for index in np.ndindex(a.shape[:-3]):
            a_chunk = a[index][chunk.batch_range, chunk.m_range, chunk.k_range]
            b_chunk = b[index][chunk.batch_range, chunk.k_range, chunk.n_range]
            c_chunk = thread_c[index][chunk.batch_range, chunk.m_range, chunk.n_range]
            calls += _plan_blocked_gemm(scratch, a_chunk, b_chunk, c_chunk, thread_bias, use_bf16)
        phase.append(calls)
    runtime.run(*phase)
    split_k_sum.reduce_partials()


def _is_skinny(m: int, b: np.ndarray) -> bool:
    """Return whether a GEMM of `m` rows is bound by reading the rows of `b`, so that packing would double its time."""
    return m < MIN_M_FOR_PACKING and b.shape[-1] >= _SKINNY_MIN_N and has_contiguous_rows(b)


class _MatmulChunk(NamedTuple):
    """One part of the iteration space."""

    batch_range: slice = slice(None)
    m_range: slice = slice(None)
    k_range: slice = slice(None)
    n_range: slice = slice(None)


def _partition_matmul(runtime: CpuRuntime, a: np.ndarray, b: np.ndarray, cycles: float) -> list[_MatmulChunk]:
    thread_count = runtime.choose_thread_count(cycles, runtime.thread_count)
    batch_size, m, k = a.shape[-3:]
    n = b.shape[-1]
    packs_a = should_pack_a(a, n)
    if batch_size >= thread_count:
        return [_MatmulChunk(batch_range=chunk) for chunk in partition_range(batch_size, thread_count)]
    # If k is split, each thread reads only its own part of both operands, but C is summed from one partial per thread.
    # With contiguous rows, that part of a weight is also the one that the thread updates in the optimizer.
    prefers_split_k = has_contiguous_rows(b) and not runtime.is_constant(b)
    min_chunk_k = 2 * max(m, _MIN_SPLIT_K if prefers_split_k else n)
    if k >= thread_count * min_chunk_k:
        return [_MatmulChunk(k_range=chunk) for chunk in partition_range(k, thread_count)]
    # If m is split, each thread packs all of B. If n is split, each reads all of A, and may have to pack it.
    if n >= max(thread_count * LANES, m if packs_a else m // 4):
        chunk_count = thread_count if packs_a else runtime.choose_chunk_count(thread_count, cycles, n // _MIN_CHUNK_N)
        alignment = LANES if chunk_count == thread_count else MAX_NR_VECTORS * LANES
        return [_MatmulChunk(n_range=chunk) for chunk in partition_range(n, chunk_count, alignment)]
    chunk_count = runtime.choose_chunk_count(thread_count, cycles, m // _MIN_CHUNK_M)
    return [_MatmulChunk(m_range=chunk) for chunk in partition_range(m, chunk_count)]


class _BlockPlan(NamedTuple):
    calls: list[KernelCall]
    cold_arrays: list[np.ndarray]  # what the calls access that may not be in cache


def _plan_blocked_gemm(
    scratch: ThreadScratch, a: np.ndarray, b: np.ndarray, c: np.ndarray, bias: np.ndarray | None, use_bf16: bool
) -> list[KernelCall]:
    """Plan c (batch, m, n) = a (batch, m, k) · b (batch, k, n) + bias with cache blocking and prefetching."""
    _, m, n = c.shape
    if not use_bf16 and should_pack_a(a, n):
        plans = _plan_blocks_with_packed_a(scratch, a, b, c, bias)
    else:
        plans = _plan_blocks(scratch, a, b, c, bias, use_bf16)
    is_streamed = _is_skinny(m, b) and not scratch.runtime.is_constant(b)  # hardware prefetchers follow its rows
    if a.size + b.size + c.size > 2 * L2_BLOCK_FLOATS and not is_streamed:
        for plan, next_plan in itertools.pairwise(plans):
            attach_prefetches(plan.calls, next_plan.cold_arrays)
    return [call for plan in plans for call in plan.calls]


def _plan_blocks_with_packed_a(
    scratch: ThreadScratch, a: np.ndarray, b: np.ndarray, c: np.ndarray, bias: np.ndarray | None
) -> list[_BlockPlan]:
    """Loop over k outside n, so that each block of A is packed once for all blocks of B. The batch size is 1."""
    _, m, k = a.shape
    plans = []
    for m_range in split_into_blocks(slice(0, m), MAX_PACKED_A_ROWS):
        for k_range in split_into_blocks(slice(0, k), MAX_KC):
            a_block = a[:, m_range, k_range]
            packed_a, packing_calls = plan_pack_a(scratch.get_allocator("a_packed"), a_block)
            accumulate = k_range.start > 0
            block_bias = None if accumulate else bias
            block_plans = _plan_blocks(scratch, packed_a, b[:, k_range], c[:, m_range], block_bias, False, accumulate)
            block_plans[0].calls[:0] = packing_calls
            block_plans[0].cold_arrays.append(a_block)
            plans += block_plans
    return plans


def _plan_blocks(
    scratch: ThreadScratch,
    a: np.ndarray,
    b: np.ndarray,
    c: np.ndarray,
    bias: np.ndarray | None,
    use_bf16: bool,
    accumulate: bool = False,
) -> list[_BlockPlan]:
    """Return a plan for each batch chunk, NC block, KC block and MC block, in that loop order."""
    batch_size, m, n = c.shape
    k = b.shape[1]
    is_b_constant = scratch.runtime.is_constant(b)
    skinny_m = m if _is_skinny(m, b) and not use_bf16 and not is_b_constant else None
    has_strided_a = is_strided_along_k(a) and not is_b_constant
    batch_block_size = L2_BLOCK_FLOATS // 4 // (k * n)  # small GEMMs share one call

    plans = []
    for batch_range in split_into_blocks(slice(0, batch_size), batch_block_size):
        for k_range, n_range, nr_vectors in choose_cache_blocks(k, n, use_bf16, skinny_m, has_strided_a):
            b_block = b[batch_range, k_range, n_range]
            packed_b, plan = _plan_b_block(scratch, b_block, nr_vectors, m, use_bf16, is_b_constant)
            is_first_k_block = k_range.start == 0
            block_bias = bias[n_range] if bias is not None and is_first_k_block else None

            mc = L2_BLOCK_FLOATS // (get_length(k_range) + get_length(n_range))  # the blocks of A and C fit L2 together
            if m <= _MAX_MERGED_MC_BLOCKS * mc:  # so few blocks gain less from prefetching than their planning costs
                mc = m
            mr = choose_micro_tile(m, nr_vectors).mr
            for m_range in split_into_blocks(slice(0, m), mc, alignment=mr):
                a_block = a[batch_range, m_range, k_range]
                c_block = c[batch_range, m_range, n_range]
                plan.cold_arrays.extend([a_block, c_block])
                if use_bf16:
                    a_block, conversion_calls = plan_to_bf16(scratch.get_allocator("a_bf16"), a_block, axis=-1)
                    plan.calls.extend(conversion_calls)
                plan.calls.extend(plan_gemm(a_block, packed_b, c_block, block_bias, accumulate or not is_first_k_block))
                plans.append(plan)
                plan = _BlockPlan([], [])  # only the first MC block packs B
    return plans


def _plan_b_block(
    scratch: ThreadScratch, b_block: np.ndarray, nr_vectors: int, m: int, use_bf16: bool, is_constant: bool
) -> tuple[PackedMatrix, _BlockPlan]:
    """Convert and pack one block (batch, KC, NC) just before its use, into the same scratch buffer as the last."""
    source = b_block
    calls: list[KernelCall] = []
    if use_bf16:
        source, calls = plan_to_bf16(scratch.get_allocator("b_bf16"), b_block, axis=-2)
    if is_constant:
        panels = run_pack_constant_block(scratch.runtime, source, nr_vectors)
        cold_array = panels
    else:
        panels, packing_calls = plan_pack_block(scratch.get_allocator("b_panels"), source, nr_vectors, m)
        calls += packing_calls
        cold_array = b_block
    kc, nc = source.shape[-2:]
    block = CacheBlock(slice(0, kc), slice(0, nc), nr_vectors)
    return [PackedBlock(block, panels)], _BlockPlan(calls, [cold_array])


def plan_gemm(
    a: np.ndarray,
    packed_b: PackedMatrix,
    c: np.ndarray,
    bias: np.ndarray | None = None,
    accumulate: bool = False,
) -> list[KernelCall]:
    """Plan c (*m_axes, n) = a (*m_axes, *k_axes) · B + bias, with one kernel call for each block of `packed_b`.

    Args:
        a: Any strided view. Its axes are flattened into m and k through offset tables.
        packed_b: If its panels have a batch axis, then `a` and `c` have that leading axis too.
        c: The output. Its last axis must be contiguous.
        accumulate: If True, add to `c` instead of overwriting it.
    """
    batch_size = 1
    a_batch_stride = 0
    c_batch_stride = 0
    if packed_b[0].panels.ndim == 4:
        batch_size = len(c)
        a_batch_stride = get_element_strides(a)[0]
        c_batch_stride = get_element_strides(c)[0]
        a = a[0]
        c = c[0]
    a_row_offsets, a_k_offsets = build_split_offset_tables(a, split_axis=c.ndim - 1)
    c_row_offsets = build_offset_table(c.shape[:-1], get_element_strides(c)[:-1])
    m = len(c_row_offsets)

    calls = []
    for (k_range, n_range, nr_vectors), panels in packed_b:
        kc = get_length(k_range)
        nc = get_length(n_range)
        b_batch_stride, b_panel_stride, b_k_stride, _ = get_element_strides(panels, 4)
        block_bias = c if bias is None else bias[n_range]  # `c` is a placeholder that the kernel does not read
        is_first_k_block = k_range.start == 0
        has_bias = bias is not None and is_first_k_block
        call = gemm(
            choose_micro_tile(m, nr_vectors),
            a, a_batch_stride, a_row_offsets, a_k_offsets[k_range],
            panels, b_batch_stride, b_panel_stride, b_k_stride,
            c[..., n_range], c_batch_stride, c_row_offsets, block_bias,
            batch_size, m, kc, nc,
            has_bias, accumulate or not is_first_k_block,
            a_row_offsets, 0,  # an empty prefetch table, which `attach_prefetches` may replace
        )  # fmt: skip
        cycles = 1 + batch_size * m * kc * nc // FMA_PER_CYCLE
        calls.append(call._replace(prefetch_cycles=cycles))
    return calls


# Prepacked operands, for a B that many matmuls use, such as the recurrent weight of an RNN


class PrepackedMatrix(NamedTuple):
    """B (k, n), split along n among threads and packed."""

    shape: tuple[int, int]
    thread_chunks: list[tuple[slice, PackedMatrix]]  # each thread's range of n, and those columns packed
    is_bf16: bool


def run_prepack(runtime: CpuRuntime, b: np.ndarray) -> PrepackedMatrix:
    k, n = b.shape
    use_bf16 = runtime.use_bf16 and min(k, n) >= _MIN_SIZE_FOR_BF16
    thread_count = runtime.choose_thread_count(b.size, n)
    thread_chunks = []
    phase = []
    for thread_index, n_range in enumerate(partition_range(n, thread_count, alignment=LANES)):
        source = b[:, n_range]
        calls: list[KernelCall] = []
        if use_bf16:
            source, calls = plan_to_bf16(runtime.empty, source, axis=0)
        packed, packing_calls = plan_pack_matrix(runtime, source, thread_index)
        thread_chunks.append((n_range, packed))
        phase.append(calls + packing_calls)
    runtime.run(*phase)
    return PrepackedMatrix((k, n), thread_chunks, use_bf16)


def run_prepacked_matmul(
    runtime: CpuRuntime, a: np.ndarray, b: PrepackedMatrix, bias: np.ndarray | None, c: np.ndarray
) -> None:
    """Compute c (..., n) = a (..., k) · b + bias. Each thread reads the panels that it packed."""
    phase = []
    for thread_index, (n_range, packed) in enumerate(b.thread_chunks):
        thread_a = a
        calls: list[KernelCall] = []
        if b.is_bf16:
            thread_a, calls = plan_to_bf16(ThreadScratch(runtime, thread_index).get_allocator("a_bf16"), a, axis=-1)
        thread_bias = None if bias is None else bias[n_range]
        phase.append(calls + plan_gemm(thread_a, packed, c[..., n_range], thread_bias))
    runtime.run(*phase)
