"""Loop nests that apply a traced elementwise function to strided arrays, and store or reduce its results.

The nest has four axes: (outer, plane, row, column). Columns are vectorized. `layout` is an int64 table:

    the four loop sizes
    for each input, then each output:  address, four strides, prefetch distance (in elements)

`constants` holds the function's float constants, so changing one does not recompile the kernel.
"""

import functools
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from llvmlite import ir

from mlcli.backends.codegen.llvm_emitter import F32, I32, I64, Value, call_intrinsic, emit_float_operation, emit_program
from mlcli.backends.codegen.loop_nest import REDUCTION_IDENTITIES
from mlcli.backends.codegen.tracer import Program
from mlcli.backends.cpu.jit import vectors
from mlcli.backends.cpu.jit.kernel import Kernel
from mlcli.backends.cpu.jit.language import Pointer, Specialization, intrinsic
from mlcli.backends.cpu.jit.target import LANES
from mlcli.backends.cpu.jit.vectors import offset_pointer
from mlcli.backends.cpu.kernels.simd import load_invariant

LOOP_DEPTH = 4
OPERAND_FIELD_COUNT = LOOP_DEPTH + 2  # entries of `layout` for each operand

_OUTER_AXIS, _PLANE_AXIS, _ROW_AXIS, _COLUMN_AXIS = range(LOOP_DEPTH)
_ROW_BLOCK_SIZE = 32  # rows reduced in registers before the accumulators are combined with memory

LoopIndex = tuple[int, int, int, int]


class AccessPattern(NamedTuple):
    """What is known at compile time about an operand's strides."""

    column_stride: int | None  # 0 (broadcast), 1 (contiguous), or None for any other stride
    is_row_broadcast: bool  # the row stride is 0
    is_scalar: bool  # all strides are 0


@dataclass(frozen=True)
class LoopSpec(Specialization):
    unroll_loops: ClassVar = False  # the setup of an unrolled loop is slow for short rows

    program: Program
    input_patterns: tuple[AccessPattern, ...]
    output_patterns: tuple[AccessPattern, ...]
    reduction: str | None  # the ufunc that combines the results with the outputs' contents; None overwrites them
    use_prefetch: bool


@Kernel
def map_rows(spec: LoopSpec, layout: Pointer, constants: Pointer) -> None:
    """Loop with columns innermost. Store each result, or reduce each row to a scalar."""
    column_count = load_invariant(layout, _COLUMN_AXIS)
    tail_start = column_count - column_count % LANES
    for outer in range(load_invariant(layout, _OUTER_AXIS)):
        for plane in range(load_invariant(layout, _PLANE_AXIS)):
            for row in range(load_invariant(layout, _ROW_AXIS)):
                accumulators = _init_accumulators(spec)
                for column in range(0, tail_start, LANES):
                    _process_vector(spec, layout, constants, accumulators, (outer, plane, row, column), LANES)
                if tail_start < column_count:
                    tail_index = (outer, plane, row, tail_start)
                    _process_vector(spec, layout, constants, accumulators, tail_index, column_count - tail_start)
                _flush_accumulators(spec, layout, accumulators, (outer, plane, row, 0), 1)


@Kernel
def map_columns(spec: LoopSpec, layout: Pointer, constants: Pointer) -> None:
    """Loop with rows innermost. Reduce each column to a scalar, or store each result if rows are short."""
    row_count = load_invariant(layout, _ROW_AXIS)
    column_count = load_invariant(layout, _COLUMN_AXIS)
    for outer in range(load_invariant(layout, _OUTER_AXIS)):
        for plane in range(load_invariant(layout, _PLANE_AXIS)):
            for row_start in range(0, row_count, _ROW_BLOCK_SIZE):
                for column in range(0, column_count, LANES):
                    accumulators = _init_accumulators(spec)
                    for row in range(row_start, min(row_start + _ROW_BLOCK_SIZE, row_count)):
                        index = (outer, plane, row, column)
                        _process_vector(spec, layout, constants, accumulators, index, column_count - column)
                    block_index = (outer, plane, row_start, column)
                    _flush_accumulators(spec, layout, accumulators, block_index, column_count - column)


@intrinsic
def _init_accumulators(builder: ir.IRBuilder, spec: LoopSpec) -> Pointer:
    """Return one accumulator vector for each output, set to the identity of the reduction."""
    accumulators = vectors.allocate_vectors(builder, len(spec.output_patterns))
    if spec.reduction:
        identity = vectors.splat(builder, F32(REDUCTION_IDENTITIES[spec.reduction]))
        for output_index in range(len(spec.output_patterns)):
            vectors.store(builder, offset_pointer(builder, accumulators, output_index * LANES), identity)
    return accumulators


@intrinsic
def _process_vector(
    builder: ir.IRBuilder,
    spec: LoopSpec,
    layout: Pointer,
    constants: Pointer,
    accumulators: Pointer,
    loop_index: LoopIndex,
    lane_count: int,
) -> None:
    """Evaluate the function on one vector of each input, and store or accumulate the results."""
    results = _evaluate_program(builder, spec, layout, constants, loop_index, lane_count)
    if not spec.reduction:
        for accessor, result in zip(_create_output_accessors(builder, spec, layout, loop_index), results, strict=True):
            accessor.store(result, lane_count)
            if spec.use_prefetch:
                accessor.prefetch()
        return
    for output_index, (pattern, result) in enumerate(zip(spec.output_patterns, results, strict=True)):
        accumulator = offset_pointer(builder, accumulators, output_index * LANES)
        previous = vectors.load(builder, accumulator)
        updated = emit_float_operation(builder, spec.reduction, previous, result)
        if pattern.column_stride == 0:  # the lanes will be reduced to a scalar, so inactive lanes must not contribute
            # Without the fence, LLVM 22 moves the mask from a load to the arithmetic, and reads out of bounds.
            fenced = call_intrinsic(builder, f"llvm.arithmetic.fence.v{LANES}f32", updated.type, updated)
            updated = vectors.blend(builder, fenced, lane_count, previous)
        vectors.store(builder, accumulator, updated)


@intrinsic
def _flush_accumulators(
    builder: ir.IRBuilder,
    spec: LoopSpec,
    layout: Pointer,
    accumulators: Pointer,
    loop_index: LoopIndex,
    lane_count: int,
) -> None:
    """Combine the accumulators with the outputs in memory."""
    if not spec.reduction:
        return
    combine = functools.partial(emit_float_operation, builder, spec.reduction)
    for output_index, accessor in enumerate(_create_output_accessors(builder, spec, layout, loop_index)):
        accumulated = vectors.load(builder, offset_pointer(builder, accumulators, output_index * LANES))
        if accessor.pattern.column_stride == 0:
            previous = builder.load(accessor.pointer)
            builder.store(combine(previous, vectors.reduce_lanes(builder, accumulated, combine)), accessor.pointer)
        else:
            accessor.store(combine(accessor.load(lane_count), accumulated), lane_count)


def _evaluate_program(
    builder: ir.IRBuilder, spec: LoopSpec, layout: Value, constants: Value, loop_index: Value, lane_count: Value
) -> list[Value]:
    steps = spec.program.instructions  # the first steps are the inputs
    accessors = [
        _OperandAccessor(builder, layout, input_index, pattern, steps[input_index].value_type, loop_index)
        for input_index, pattern in enumerate(spec.input_patterns)
    ]
    inputs = [accessor.load(lane_count) for accessor in accessors]
    if spec.use_prefetch:
        for accessor in accessors:
            accessor.prefetch()
    constant_values = [
        vectors.load_invariant(builder, constants, step.operands[0]) for step in steps if step.operation == "constant"
    ]
    return emit_program(builder, spec.program, inputs, constant_values, LANES)


def _create_output_accessors(
    builder: ir.IRBuilder, spec: LoopSpec, layout: Value, loop_index: Value
) -> list[_OperandAccessor]:
    accessors = []
    for output_index, pattern in enumerate(spec.output_patterns):
        operand_index = len(spec.input_patterns) + output_index
        result_step = spec.program.instructions[spec.program.results[output_index]]
        accessors.append(_OperandAccessor(builder, layout, operand_index, pattern, result_step.value_type, loop_index))
    return accessors


class _OperandAccessor:
    """Emits the loads and stores of one operand at one loop index, specialized for its access pattern."""

    def __init__(
        self,
        builder: ir.IRBuilder,
        layout: Value,
        operand_index: int,
        pattern: AccessPattern,
        value_type: str,
        loop_index: Value,
    ) -> None:
        self.builder = builder
        self.pattern = pattern

        first_field = LOOP_DEPTH + operand_index * OPERAND_FIELD_COUNT
        address, *strides, self.prefetch_distance = (
            vectors.load_invariant(builder, layout, first_field + field) for field in range(OPERAND_FIELD_COUNT)
        )
        if pattern.column_stride is not None:
            strides[_COLUMN_AXIS] = I64(pattern.column_stride)
        self.column_stride = strides[_COLUMN_AXIS]

        element_type = I32 if value_type == "uint32" else F32
        self.pointer = builder.inttoptr(address, element_type.as_pointer())
        for axis in range(LOOP_DEPTH):
            has_zero_stride = pattern.is_scalar or (axis == _ROW_AXIS and pattern.is_row_broadcast)
            if not has_zero_stride:
                offset = builder.mul(builder.extract_value(loop_index, axis), strides[axis])
                self.pointer = offset_pointer(builder, self.pointer, offset)

    def load(self, lane_count: Value) -> Value:
        if self.pattern.column_stride == 1:
            return vectors.load(self.builder, self.pointer, lane_count)
        if self.pattern.column_stride is None:
            return vectors.gather(self.builder, self.pointer, self.column_stride, lane_count)
        return vectors.splat(self.builder, vectors.load_invariant(self.builder, self.pointer))

    def store(self, vector: Value, lane_count: Value) -> None:
        if self.pattern.column_stride == 1:
            vectors.store(self.builder, self.pointer, vector, lane_count)
        else:
            vectors.scatter(self.builder, self.pointer, self.column_stride, vector, lane_count)

    def prefetch(self) -> None:
        if self.pattern.column_stride == 1 and not self.pattern.is_row_broadcast:
            vectors.prefetch(self.builder, offset_pointer(self.builder, self.pointer, self.prefetch_distance))
