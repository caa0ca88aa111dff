"""The iteration space of a traced function over strided arrays, and the layout of its outputs."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from mlcli.backends.base import ElementwiseFunction
from mlcli.backends.codegen.tracer import Trace, trace_function
from mlcli.utils.shapes import Array, Shape, get_element_strides

REDUCTION_IDENTITIES = {"add": 0.0, "maximum": -math.inf}


class TracedCall(NamedTuple):
    """An elementwise function, traced for particular operands."""

    trace: Trace
    shape: Shape  # the operands' broadcast shape
    order: Shape  # the memory order of new outputs

    def allocate_outputs(self, out: Any, allocate: Callable[[Shape, Shape, type], Array]) -> list[Array]:
        """Return an array for each result: the one in `out`, or `allocate(shape, order, dtype)` where that is None."""
        program = self.trace.program
        destinations = out if isinstance(out, tuple) else (out,) * len(program.results)
        outputs = []
        for result_index, destination in zip(program.results, destinations, strict=True):
            dtype = np.uint32 if program.instructions[result_index].value_type == "uint32" else np.float32
            outputs.append(allocate(self.shape, self.order, dtype) if destination is None else destination)
        return outputs

    def pack_results(self, results: Sequence[Array]) -> Any:
        """Return `results` in the form that the function returns them: a tuple or one array."""
        return tuple(results) if self.trace.returns_tuple else results[0]


def trace_call(function: ElementwiseFunction, operands: Sequence[Array]) -> TracedCall:
    for operand in operands:
        if operand.dtype not in (np.float32, np.uint32):
            raise TypeError(f"operand dtype must be float32 or uint32, not {operand.dtype}; convert with ops.constant")
    trace = trace_function(function, ["uint32" if operand.dtype == np.uint32 else "float32" for operand in operands])
    shape = np.broadcast_shapes(*(operand.shape for operand in operands))
    return TracedCall(trace, shape, choose_memory_order(operands, shape))


def choose_memory_order(arrays: Sequence[Array], shape: Shape) -> Shape:
    """Return the memory order of the first array that is not broadcast, or else row-major order."""
    for array in arrays:
        strides = get_element_strides(array, len(shape))
        if all(stride or size == 1 for stride, size in zip(strides, shape, strict=True)):
            return tuple(sorted(range(len(shape)), key=lambda axis: -abs(strides[axis])))
    return tuple(range(len(shape)))


class LoopNest(NamedTuple):
    """Nested loops that visit several arrays together, with the innermost loop last."""

    shape: Shape  # the trip count of each loop
    strides: tuple[Shape, ...]  # [array][loop], in elements


class _Loop(NamedTuple):
    size: int
    strides: list[int]  # for each array


def find_least_broadcast(strides: Sequence[Shape]) -> int:
    """Return the index of the array with the most nonzero strides."""
    return max(range(len(strides)), key=lambda array_index: sum(stride != 0 for stride in strides[array_index]))


@functools.lru_cache(maxsize=4096)
def build_loop_nest(shape: Shape, strides: tuple[Shape, ...], lead_index: int, min_depth: int) -> LoopNest:
    """Order the axes as array `lead_index` stores them, and coalesce those that are contiguous in every array.

    Outer loops of size 1 pad the result to `min_depth` loops, which must be at least 1.
    """
    axes = [axis for axis, size in enumerate(shape) if size > 1]
    axes.sort(key=lambda axis: -abs(strides[lead_index][axis]))
    loops: list[_Loop] = []
    for axis in axes:
        size = shape[axis]
        axis_strides = [array_strides[axis] for array_strides in strides]
        if loops and loops[-1].strides == [stride * size for stride in axis_strides]:
            size *= loops.pop().size
        loops.append(_Loop(size, axis_strides))
    while len(loops) < min_depth:
        loops.insert(0, _Loop(1, [0] * len(strides)))
    sizes = tuple(loop.size for loop in loops)
    return LoopNest(sizes, tuple(zip(*(loop.strides for loop in loops), strict=True)))
