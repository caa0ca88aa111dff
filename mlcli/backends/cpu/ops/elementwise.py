"""Elementwise maps, reductions and copies on arrays with any strides."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from mlcli.backends.base import ElementwiseFunction, Reduction
from mlcli.backends.codegen.loop_nest import (
    REDUCTION_IDENTITIES,
    build_loop_nest,
    choose_memory_order,
    find_least_broadcast,
    trace_call,
)
from mlcli.backends.codegen.tracer import Trace, trace_function
from mlcli.backends.cpu.jit.kernel import KernelCall
from mlcli.backends.cpu.jit.target import L2_BLOCK_FLOATS, LANES
from mlcli.backends.cpu.kernels.elementwise import (
    LOOP_DEPTH,
    OPERAND_FIELD_COUNT,
    AccessPattern,
    LoopSpec,
    map_columns,
    map_rows,
)
from mlcli.backends.cpu.kernels.transpose import transpose
from mlcli.backends.cpu.ops.strides import build_offset_table
from mlcli.backends.cpu.runtime.partition import partition_range
from mlcli.backends.cpu.runtime.runtime import CpuRuntime
from mlcli.utils.shapes import Shape, get_element_strides, index_along

Arrays = Sequence[np.ndarray]

_MAX_SHORT_ROW_LENGTH = 4 * LANES  # up to this length, a loop along a row is too short to be the innermost
_MIN_PREFETCH_SIZE = L2_BLOCK_FLOATS  # smaller arrays are usually tiles that are already in cache
_PREFETCH_DISTANCE = 1024  # in elements

TRACED_IDENTITY = trace_function(lambda value: value, ["float32"])
TRACED_ADD = trace_function(np.add, ["float32"] * 2)


# Multi-threaded operations


def run_map(runtime: CpuRuntime, function: ElementwiseFunction, operands: Arrays, out: Any) -> Any:
    """Implement `Backend.map`."""
    job = trace_call(function, operands)
    outputs = job.allocate_outputs(out, runtime.empty)
    shape = outputs[0].shape
    axis, chunks = _partition_elements(runtime, job.trace, shape, choose_memory_order([outputs[0]], shape))
    phase = []
    for chunk in chunks:
        input_chunks = _slice_operands(operands, shape, axis, chunk)
        output_chunks = _slice_operands(outputs, shape, axis, chunk)
        phase.append(plan_map(job.trace, input_chunks, output_chunks))
    runtime.run(*phase)
    return job.pack_results(outputs)


def run_reduce(
    runtime: CpuRuntime, reduction: Reduction, function: ElementwiseFunction, operands: Arrays, axes: Sequence[int]
) -> Any:
    """Implement `Backend.reduce`."""
    job = trace_call(function, operands)
    shape = job.shape
    reduced_axes = {axis % len(shape) for axis in axes}
    output_shape = [1 if axis in reduced_axes else size for axis, size in enumerate(shape)]
    split_axis, chunks = _partition_elements(runtime, job.trace, shape, job.order)

    # If the threads split a reduced axis, thread i writes its partial result at index i of that axis.
    has_partials = split_axis in reduced_axes and len(chunks) > 1
    output_chunks = chunks
    if has_partials:
        output_shape[split_axis] = len(chunks)
        output_chunks = [slice(thread_index, thread_index + 1) for thread_index in range(len(chunks))]
    outputs = [runtime.empty(tuple(output_shape), job.order) for _ in job.trace.program.results]

    phase = []
    for chunk, output_chunk in zip(chunks, output_chunks, strict=True):
        thread_inputs = _slice_operands(operands, shape, split_axis, chunk)
        thread_outputs = _slice_operands(outputs, shape, split_axis, output_chunk)
        calls = [call for output in thread_outputs for call in plan_fill(output, REDUCTION_IDENTITIES[reduction])]
        phase.append(calls + plan_map(job.trace, thread_inputs, thread_outputs, reduction))
    runtime.run(*phase)
    if not has_partials:
        return job.pack_results(outputs)

    results = []
    for output in outputs:
        partials = [output[index_along(split_axis, chunk)] for chunk in output_chunks]
        results.append(_combine_partials(runtime, getattr(np, reduction), partials))
    return job.pack_results(results)


def run_copy(runtime: CpuRuntime, source: np.ndarray, out: np.ndarray) -> np.ndarray:
    """Broadcast `source` into `out`, and return `out`."""
    axis, chunks = _partition_elements(runtime, TRACED_IDENTITY, out.shape, choose_memory_order([out], out.shape))
    runtime.run(*(plan_copy(*_slice_operands([source, out], out.shape, axis, chunk)) for chunk in chunks))
    return out


def make_contiguous(runtime: CpuRuntime, array: np.ndarray) -> np.ndarray:
    """Return `array` if it is C-contiguous, and otherwise a copy that is."""
    return array if array.flags.c_contiguous else run_copy(runtime, array, runtime.empty(array.shape))


class ThreadLocalSum:
    """A sum to which several threads contribute, each in its own partial. The partial of thread 0 is `total` itself.

    The partials are added in a fixed order, so the result is deterministic for a given thread count.
    """

    def __init__(self, runtime: CpuRuntime, total: np.ndarray) -> None:
        self._runtime = runtime
        self._total = total
        self._partials = {0: total}

    def get_partial(self, thread_index: int) -> np.ndarray:
        """Return the thread's partial, which the thread must initialize."""
        if thread_index not in self._partials:
            self._partials[thread_index] = self._runtime.empty(self._total.shape, thread_index=thread_index)
        return self._partials[thread_index]

    def reduce_partials(self) -> np.ndarray:
        """Sum the partials into `total`, and return it."""
        if len(self._partials) > 1:
            _combine_partials(self._runtime, np.add, list(self._partials.values()), out=self._total)
        return self._total


def _combine_partials(
    runtime: CpuRuntime, ufunc: np.ufunc, partials: Arrays, out: np.ndarray | None = None
) -> np.ndarray:
    return run_map(runtime, lambda *values: functools.reduce(ufunc, values), partials, out)


def _partition_elements(runtime: CpuRuntime, traced: Trace, shape: Shape, axis_order: Shape) -> tuple[int, list[slice]]:
    """Return the axis to split among threads, and each thread's chunk of it."""
    if not shape:
        return 0, [slice(None)]
    cycles_per_vector = 2 + len(traced.program.instructions) / 2
    thread_count = runtime.choose_thread_count(math.prod(shape) / LANES * cycles_per_vector, max(shape))
    # The outermost axis that splits about evenly keeps each chunk contiguous. Without one, split the longest axis.
    balanced_axes = (axis for axis in axis_order if shape[axis] >= 4 * thread_count or shape[axis] % thread_count == 0)
    axis = next(balanced_axes, shape.index(max(shape)))
    alignment = LANES if shape[axis] > 64 * LANES else 1
    return axis, partition_range(shape[axis], thread_count, alignment)


def _slice_operands(arrays: Arrays, shape: Shape, axis: int, chunk: slice) -> list[np.ndarray]:
    """Take `chunk` along `axis` of the broadcast `shape`. An array that is broadcast along it is left whole."""
    sliced = []
    for array in arrays:
        array_axis = axis - len(shape) + array.ndim
        has_axis = 0 <= array_axis < array.ndim and array.shape[array_axis] > 1
        sliced.append(array[index_along(array_axis, chunk)] if has_axis else array)
    return sliced


# Single-threaded plans


def plan_map(traced: Trace, inputs: Arrays, outputs: Arrays, reduction: Reduction | None = None) -> list[KernelCall]:
    """Plan `outputs = traced(*inputs)`.

    With `reduction`, the results are instead reduced into the contents of `outputs`, along the axes on which `outputs`
    have size 1.
    """
    arrays = [*inputs, *outputs]
    shape = np.broadcast_shapes(*(array.shape for array in arrays)) if reduction else outputs[0].shape
    if 0 in shape:
        return []

    # The loops follow the memory order of the first output or, in a reduction, of the least broadcast input.
    array_strides = tuple(get_element_strides(array, len(shape)) for array in arrays)
    reference_index = find_least_broadcast(array_strides[: len(inputs)]) if reduction else len(inputs)
    loop_sizes, loop_strides = build_loop_nest(shape, array_strides, reference_index, LOOP_DEPTH)

    keeps_column_axis = loop_strides[-1][-1] != 0
    has_short_rows = loop_sizes[-1] <= _MAX_SHORT_ROW_LENGTH and loop_sizes[-2] > 1
    if reduction and keeps_column_axis:
        kernel = map_columns
        loop_sizes, loop_strides = _move_reduced_axis_to_rows(loop_sizes, loop_strides)
    elif not reduction and has_short_rows:
        kernel = map_columns
    else:
        kernel = map_rows

    row_count, column_count = loop_sizes[-2:]
    patterns = tuple(_get_access_pattern(strides, row_count) for strides in loop_strides)
    use_prefetch = math.prod(loop_sizes) >= _MIN_PREFETCH_SIZE
    spec = LoopSpec(traced.program, patterns[: len(inputs)], patterns[len(inputs) :], reduction, use_prefetch)
    prefetch_row_count = math.ceil(_PREFETCH_DISTANCE / column_count) if row_count > 1 else 0

    # The kernel runs the innermost LOOP_DEPTH loops. Each iteration of the loops outside them is one call.
    outer_offsets = [
        build_offset_table(loop_sizes[:-LOOP_DEPTH], strides[:-LOOP_DEPTH]).tolist() for strides in loop_strides
    ]
    calls = []
    for offsets in zip(*outer_offsets, strict=True):
        layout = list(loop_sizes[-LOOP_DEPTH:])
        for array, offset, strides in zip(arrays, offsets, loop_strides, strict=True):
            address = array.ctypes.data + array.itemsize * offset
            prefetch_distance = prefetch_row_count * strides[-2] or _PREFETCH_DISTANCE
            layout += [address, *strides[-LOOP_DEPTH:], prefetch_distance]
        call = kernel(spec, np.array(layout, np.int64), traced.constants)
        call.declare_indirect_arrays(arrays, 0, range(LOOP_DEPTH, len(layout), OPERAND_FIELD_COUNT))
        calls.append(call)
    return calls


def _move_reduced_axis_to_rows(loop_sizes: Shape, loop_strides: tuple[Shape, ...]) -> tuple[Shape, tuple[Shape, ...]]:
    """Make the longest reduced axis the row axis, as `map_columns` requires. Without one, insert a row axis of 1."""
    outer_axes = range(len(loop_sizes) - 1)
    output_strides = loop_strides[-1]
    reduced_axes = [axis for axis in outer_axes if output_strides[axis] == 0]
    if not reduced_axes:
        new_sizes = (*loop_sizes[:-1], 1, loop_sizes[-1])
        return new_sizes, tuple((*strides[:-1], 0, strides[-1]) for strides in loop_strides)
    row_axis = max(reduced_axes, key=lambda axis: loop_sizes[axis])
    permutation = [*(axis for axis in outer_axes if axis != row_axis), row_axis, -1]
    new_sizes = _select_axes(loop_sizes, permutation)
    return new_sizes, tuple(_select_axes(strides, permutation) for strides in loop_strides)


def _get_access_pattern(strides: Shape, row_count: int) -> AccessPattern:
    row_stride, column_stride = strides[-2:]
    return AccessPattern(
        column_stride=column_stride if column_stride in (0, 1) else None,
        is_row_broadcast=row_count > 1 and row_stride == 0,
        is_scalar=not any(strides),
    )


def plan_fill(out: np.ndarray, value: float) -> list[KernelCall]:
    return plan_map(TRACED_IDENTITY, [np.array(value, np.float32)], [out])


def plan_copy(source: np.ndarray, out: np.ndarray) -> list[KernelCall]:
    """Plan `out[...] = source`. If the two are contiguous along different axes, the transpose kernel is used."""
    array_strides = (get_element_strides(source, out.ndim), get_element_strides(out))
    sizes, (source_strides, out_strides) = build_loop_nest(out.shape, array_strides, lead_index=1, min_depth=LOOP_DEPTH)
    is_transpose = out_strides[-1] == 1 and 1 in source_strides[:-1]
    if not is_transpose:
        return plan_map(TRACED_IDENTITY, [source], [out])

    # The kernel covers the contiguous axis of each array and one batch axis. Each index of the others is one call.
    column_axis = source_strides.index(1)
    *outer_axes, batch_axis = (axis for axis in range(len(sizes) - 1) if axis != column_axis)
    outer_sizes = _select_axes(sizes, outer_axes)
    source_offsets = build_offset_table(outer_sizes, _select_axes(source_strides, outer_axes)).tolist()
    out_offsets = build_offset_table(outer_sizes, _select_axes(out_strides, outer_axes)).tolist()
    calls = []
    for source_offset, out_offset in zip(source_offsets, out_offsets, strict=True):
        call = transpose(
            source, source_strides[batch_axis], source_strides[-1],
            out, out_strides[batch_axis], out_strides[column_axis],
            sizes[batch_axis], sizes[-1], sizes[column_axis],
        )  # fmt: skip
        call.advance_pointer(argument_index=0, byte_offset=source_offset * source.itemsize)
        call.advance_pointer(argument_index=3, byte_offset=out_offset * out.itemsize)
        calls.append(call)
    return calls


def _select_axes(values: Shape, axes: Sequence[int]) -> Shape:
    return tuple(values[axis] for axis in axes)
