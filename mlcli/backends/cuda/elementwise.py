"""Planning and launching `map` and `reduce`: how the elements are distributed over GPU threads."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mlcli.backends.base import ElementwiseFunction, Reduction
from mlcli.backends.codegen.loop_nest import LoopNest, build_loop_nest, find_least_broadcast, trace_call
from mlcli.backends.codegen.tracer import Trace
from mlcli.backends.cuda import ptx
from mlcli.utils.shapes import Array, Shape, get_array_module, get_element_strides, view_in_order

_VECTOR_LANES = 4  # the widest load is 16 bytes
_MIN_VECTORIZED_ELEMENTS = 1 << 17  # below this, vectorizing leaves too few threads to fill a GPU
_MAX_REDUCTION_LENGTH = 96  # for one thread; a longer reduction takes several stages, in a fixed order
_MAX_UNROLL = 8
_MAX_ARRAYS = 64  # a kernel's arguments must fit in 4 KB
_INDEX_LIMIT = 2**31


class _ReductionPlan(NamedTuple):
    operation: Reduction
    loops: LoopNest  # over the reduced axes, for the inputs
    split_count: int  # split s reduces the positions s, s + split_count, …


def supports_arrays(arrays: Sequence[Array]) -> bool:
    """Return whether the kernel can process `arrays`: it has 32-bit elements and 31-bit offsets."""
    if len(arrays) > _MAX_ARRAYS or any(array.dtype not in (np.float32, np.uint32) for array in arrays):
        return False
    element_count = math.prod(np.broadcast_shapes(*(array.shape for array in arrays)))
    return 0 < element_count < _INDEX_LIMIT and all(_compute_extent(array) < _INDEX_LIMIT for array in arrays)


def map_arrays(function: ElementwiseFunction, operands: Sequence[Array], out: Any) -> Any:
    call = trace_call(function, operands)
    outputs = call.allocate_outputs(out, functools.partial(_allocate_array, operands[0]))
    arrays = [*operands, *outputs]
    shape = outputs[0].shape
    strides = tuple(get_element_strides(array, len(shape)) for array in arrays)
    _launch_kernel(call.trace, arrays, build_loop_nest(shape, strides, len(operands), 1))
    return call.pack_results(outputs)


def reduce_arrays(
    reduction: Reduction, function: ElementwiseFunction, operands: Sequence[Array], axes: Sequence[int]
) -> Any:
    """One thread reduces one split of one output element. A further stage then reduces the splits."""
    call = trace_call(function, operands)
    reduced_axes = {axis % len(call.shape) for axis in axes}
    output_shape = tuple(1 if axis in reduced_axes else size for axis, size in enumerate(call.shape))
    reduced_shape = tuple(size if axis in reduced_axes else 1 for axis, size in enumerate(call.shape))
    input_strides = tuple(get_element_strides(operand, len(call.shape)) for operand in operands)
    lead_index = find_least_broadcast(input_strides)

    reduction_loops = build_loop_nest(reduced_shape, input_strides, lead_index, 1)
    length = math.prod(reduced_shape)
    stage_count = max(1, math.ceil(math.log(length, _MAX_REDUCTION_LENGTH)))
    split_count = math.ceil(length ** (1 - 1 / stage_count))
    partial_order = (0, *(axis + 1 for axis in call.order))
    partials = [
        _allocate_array(operands[0], (split_count, *output_shape), partial_order, np.float32)
        for _ in call.trace.program.results
    ]

    # The last stride tuple belongs to no array: its offset is the thread's split index.
    partial_strides = (get_element_strides(partial)[1:] for partial in partials)
    output_strides = (*input_strides, *partial_strides, (0,) * len(output_shape))
    output_loops = build_loop_nest(output_shape, output_strides, lead_index, 1)
    split_strides = [0] * len(operands) + [math.prod(output_shape)] * len(partials) + [1]
    # For coalesced loads, adjacent threads advance along whichever axis has the smaller stride.
    reduces_fastest_axis = 0 < abs(reduction_loops.strides[lead_index][-1]) < abs(output_loops.strides[lead_index][-1])
    thread_loops = _add_loop(
        output_loops, split_count, split_strides, innermost=reduces_fastest_axis and split_count > 1
    )

    plan = _ReductionPlan(reduction, reduction_loops, split_count)
    _launch_kernel(call.trace, [*operands, *partials], thread_loops, plan)
    if split_count > 1:
        partials = reduce_arrays(reduction, lambda *values: values, partials, [0])
    return call.pack_results([partial[0] for partial in partials])


def _compute_extent(array: Array) -> int:
    """Return an upper bound on the distance between two elements of `array`."""
    return sum(size * abs(stride) for size, stride in zip(array.shape, get_element_strides(array), strict=True))


def _add_loop(loops: LoopNest, size: int, strides: Sequence[int], innermost: bool) -> LoopNest:
    def extend(values: Shape, value: int) -> Shape:
        return (*values, value) if innermost else (value, *values)

    return LoopNest(extend(loops.shape, size), tuple(map(extend, loops.strides, strides, strict=True)))


def _launch_kernel(
    trace: Trace, arrays: Sequence[Array], thread_loops: LoopNest, reduction: _ReductionPlan | None = None
) -> None:
    """Launch one thread for each vector of `thread_loops`. `arrays` are the inputs and then the outputs."""
    lanes = _choose_lane_count(thread_loops, reduction)
    access_patterns = []
    for index, array in enumerate(arrays):
        strides = thread_loops.strides[index]
        if reduction and index < len(reduction.loops.strides):
            strides = (*reduction.loops.strides[index], *strides)
        access_patterns.append(_classify_access(array, strides, lanes))

    vector_loops = LoopNest(
        (*thread_loops.shape[:-1], thread_loops.shape[-1] // lanes),
        tuple((*strides[:-1], strides[-1] * lanes) for strides in thread_loops.strides),
    )
    thread_count = math.prod(vector_loops.shape)
    arguments: list[np.generic] = [np.uint64(array.data.ptr) for array in arrays]
    arguments += [*trace.constants, np.uint32(thread_count), *ptx.encode_loops(vector_loops)]
    reduction_spec = None
    if reduction:
        length = math.prod(reduction.loops.shape)
        arguments += [np.uint32(length), np.uint32(reduction.split_count), *ptx.encode_loops(reduction.loops)]
        length_per_thread = math.ceil(length / reduction.split_count)
        unroll = min(_MAX_UNROLL, 1 << (length_per_thread - 1).bit_length())
        reduction_spec = ptx.ReductionSpec(reduction.operation, len(reduction.loops.shape), unroll)

    spec = ptx.KernelSpec(trace.program, lanes, tuple(access_patterns), len(vector_loops.shape), reduction_spec)
    kernel = _load_kernel(get_array_module(arrays[0]).cuda.Module, spec)
    kernel((math.ceil(thread_count / ptx.BLOCK_SIZE),), (ptx.BLOCK_SIZE,), tuple(arguments))


def _choose_lane_count(thread_loops: LoopNest, reduction: _ReductionPlan | None) -> int:
    if reduction and thread_loops.strides[-1][-1]:  # the lanes of a thread must share one split index
        return 1
    is_large = math.prod(thread_loops.shape) >= _MIN_VECTORIZED_ELEMENTS
    return _VECTOR_LANES if is_large and thread_loops.shape[-1] % _VECTOR_LANES == 0 else 1


def _classify_access(array: Array, strides: Shape, lanes: int) -> ptx.AccessPattern:
    is_aligned = array.data.ptr % (4 * lanes) == 0 and all(stride % lanes == 0 for stride in strides[:-1])
    if lanes == 1 or (is_aligned and strides[-1] == 1):
        return "contiguous"
    return "strided" if strides[-1] else "broadcast"


@functools.cache
def _load_kernel(module_class: Any, spec: ptx.KernelSpec) -> Any:
    module = module_class()
    module.load(ptx.compile_to_ptx(ptx.KernelEmitter(spec).module))
    return module.get_function(ptx.KERNEL_NAME)


def _allocate_array(like: Array, shape: Shape, order: Shape, dtype: type) -> Array:
    return view_in_order(get_array_module(like).empty(math.prod(shape), dtype), shape, order)
