"""The generated GPU kernel: a traced program over arrays with any strides, whose results are stored or reduced.

Threads use no shared memory. Each derives its offset in every array from its global index, and computes `lanes`
adjacent elements.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from llvmlite import binding, ir

from mlcli.backends.base import Reduction
from mlcli.backends.codegen.llvm_emitter import (
    F32,
    I32,
    I64,
    Value,
    broadcast_scalar,
    call_intrinsic,
    emit_float_operation,
    emit_program,
)
from mlcli.backends.codegen.loop_nest import REDUCTION_IDENTITIES, LoopNest
from mlcli.backends.codegen.tracer import Program

# How a thread's lanes map to an array: one aligned vector, one element for all lanes, or one element for each lane.
AccessPattern = Literal["contiguous", "broadcast", "strided"]

KERNEL_NAME = "elementwise"
BLOCK_SIZE = 128  # threads
_TRIPLE = "nvptx64-nvidia-cuda"
_MIN_ARCHITECTURE = "sm_52"  # the driver compiles PTX for any later one
_GLOBAL_ADDRESS_SPACE = 1
_LOOP_HEADER_LENGTH = 3  # size, multiplier, shift


class ReductionSpec(NamedTuple):
    operation: Reduction
    loop_depth: int  # of the loops over the reduced axes
    unroll: int  # the number of iterations whose loads are in flight together


@dataclass(frozen=True)
class KernelSpec:
    """What is compiled in. Addresses, sizes, strides and the program's constants are run-time arguments."""

    program: Program
    lanes: int
    access_patterns: tuple[AccessPattern, ...]  # of the inputs, then of the outputs
    loop_depth: int  # of the loops that are distributed over threads
    reduction: ReductionSpec | None = None


class _LoopArguments(NamedTuple):
    size: Value
    multiplier: Value
    shift: Value
    strides: list[Value]


def encode_loops(loops: LoopNest) -> Iterator[np.uint32]:
    """Yield the kernel arguments for `loops`: of each loop its size, multiplier, shift and strides.

    Integer division is slow on a GPU, so n // size is computed as (n · multiplier) >> shift, exact for n < 2³¹.
    """
    for size, *strides in zip(loops.shape, *loops.strides, strict=True):
        shift = 31 + (size - 1).bit_length()
        multiplier = (2**shift + size - 1) // size
        for value in (size, multiplier, shift, *strides):
            yield np.uint32(value % 2**32)


def compile_to_ptx(module: ir.Module) -> bytes:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    target_machine = binding.Target.from_triple(_TRIPLE).create_target_machine(cpu=_MIN_ARCHITECTURE)
    return target_machine.emit_assembly(binding.parse_assembly(str(module))).encode()


class KernelEmitter:
    """Builds the LLVM `module` for a `KernelSpec`.

    The kernel's arguments are the addresses, the constants, the thread count and the encoded thread loops. A reduction
    appends its length, its split count and its encoded loops. Its thread loops have one more stride than there are
    arrays: that offset is the thread's split index.
    """

    def __init__(self, spec: KernelSpec) -> None:
        self._spec = spec
        array_count = len(spec.access_patterns)
        self._input_count = array_count - len(spec.program.results)
        self._offset_count = array_count + 1 if spec.reduction else array_count
        constant_count = sum(instruction.operation == "constant" for instruction in spec.program.instructions)
        integer_count = 1 + spec.loop_depth * (_LOOP_HEADER_LENGTH + self._offset_count)
        if spec.reduction:
            integer_count += 2 + spec.reduction.loop_depth * (_LOOP_HEADER_LENGTH + self._input_count)

        self.module = ir.Module()
        self.module.triple = _TRIPLE
        argument_types = [I64] * array_count + [F32] * constant_count + [I32] * integer_count
        function = ir.Function(self.module, ir.FunctionType(ir.VoidType(), argument_types), KERNEL_NAME)
        function.calling_convention = "ptx_kernel"
        self._builder = ir.IRBuilder(function.append_basic_block())
        self._addresses = function.args[:array_count]
        self._constants = function.args[array_count : array_count + constant_count]
        self._integer_arguments = iter(function.args[array_count + constant_count :])
        self._emit_body()

    def _emit_body(self) -> None:
        builder = self._builder
        block_index = call_intrinsic(builder, "llvm.nvvm.read.ptx.sreg.ctaid.x", I32)
        index_in_block = call_intrinsic(builder, "llvm.nvvm.read.ptx.sreg.tid.x", I32)
        thread_index = builder.add(builder.mul(block_index, I32(BLOCK_SIZE)), index_in_block)
        thread_count = next(self._integer_arguments)
        with builder.if_then(builder.icmp_unsigned("<", thread_index, thread_count)):
            loops = self._take_loop_arguments(self._spec.loop_depth, self._offset_count)
            self._vector_strides = loops[-1].strides
            offsets = self._add_unraveled_offsets([I32(0)] * self._offset_count, thread_index, loops)
            input_offsets = offsets[: self._input_count]
            if self._spec.reduction:
                results = self._emit_reduction(self._spec.reduction, input_offsets, split_index=offsets[-1])
            else:
                results = self._emit_program(input_offsets)
            for array_index, result in enumerate(results, self._input_count):
                self._store_vector(array_index, offsets[array_index], result)
        builder.ret_void()

    def _take_loop_arguments(self, loop_depth: int, stride_count: int) -> list[_LoopArguments]:
        loops = []
        for _ in range(loop_depth):
            values = [next(self._integer_arguments) for _ in range(_LOOP_HEADER_LENGTH + stride_count)]
            size, multiplier, shift, *strides = values
            loops.append(_LoopArguments(size, multiplier, shift, strides))
        return loops

    def _add_unraveled_offsets(
        self, offsets: Sequence[Value], flat_index: Value, loops: list[_LoopArguments]
    ) -> list[Value]:
        """Unravel `flat_index` over `loops`, and add index · stride to each array's offset."""
        builder = self._builder
        remaining = flat_index
        for loop in reversed(loops):
            index = remaining
            if loop is not loops[0]:  # remaining, index = divmod(remaining, loop.size)
                product = builder.mul(builder.zext(remaining, I64), builder.zext(loop.multiplier, I64))
                remaining = builder.trunc(builder.lshr(product, builder.zext(loop.shift, I64)), I32)
                index = builder.sub(index, builder.mul(remaining, loop.size))
            offsets = [
                builder.add(offset, builder.mul(index, stride))
                for offset, stride in zip(offsets, loop.strides, strict=True)
            ]
        return list(offsets)

    def _emit_program(self, input_offsets: Sequence[Value]) -> list[Value]:
        program = self._spec.program
        inputs = []
        for array_index, offset in enumerate(input_offsets):
            element_type = I32 if program.instructions[array_index].value_type == "uint32" else F32
            inputs.append(self._load_vector(array_index, offset, element_type))
        return emit_program(self._builder, program, inputs, self._constants, self._spec.lanes)

    def _emit_reduction(
        self, reduction: ReductionSpec, input_offsets: Sequence[Value], split_index: Value
    ) -> list[Value]:
        """for position in range(split_index, length, split_count): totals = combine(totals, program(position))"""
        builder = self._builder
        length = next(self._integer_arguments)
        split_count = next(self._integer_arguments)
        loops = self._take_loop_arguments(reduction.loop_depth, self._input_count)
        identity = broadcast_scalar(builder, F32(REDUCTION_IDENTITIES[reduction.operation]), self._spec.lanes)
        entry_block = builder.block
        loop_block = builder.append_basic_block()
        exit_block = builder.append_basic_block()
        builder.branch(loop_block)

        builder.position_at_end(loop_block)
        initial_values = [split_index, *(identity for _ in self._spec.program.results)]
        phis = [builder.phi(value.type) for value in initial_values]
        position, *totals = phis
        for _ in range(reduction.unroll):  # past the end, a thread reloads its first position and masks the result
            in_bounds = builder.icmp_unsigned("<", position, length)
            offsets = self._add_unraveled_offsets(
                input_offsets, builder.select(in_bounds, position, split_index), loops
            )
            values = [builder.select(in_bounds, value, identity) for value in self._emit_program(offsets)]
            totals = [
                self._combine_values(reduction.operation, total, value)
                for total, value in zip(totals, values, strict=True)
            ]
            position = builder.add(position, split_count)
        for phi, initial_value, next_value in zip(phis, initial_values, [position, *totals], strict=True):
            phi.add_incoming(initial_value, entry_block)
            phi.add_incoming(next_value, loop_block)
        builder.cbranch(builder.icmp_unsigned("<", position, length), loop_block, exit_block)
        builder.position_at_end(exit_block)
        return totals

    def _combine_values(self, operation: Reduction, total: Value, value: Value) -> Value:
        builder = self._builder
        combined = emit_float_operation(builder, operation, total, value)
        if operation == "add":
            return combined
        is_number = builder.fcmp_ordered("ord", value, value)  # "maximum" propagates a NaN only from `total`
        return builder.select(is_number, combined, value)

    def _load_vector(self, array_index: int, offset: Value, element_type: ir.Type) -> Value:
        builder = self._builder
        lanes = self._spec.lanes
        vector_type = ir.VectorType(element_type, lanes)
        match self._spec.access_patterns[array_index]:
            case "contiguous":
                return builder.load(self._get_pointer(array_index, offset, vector_type), align=4 * lanes)
            case "broadcast":
                element = builder.load(self._get_pointer(array_index, offset, element_type))
                return broadcast_scalar(builder, element, lanes)
            case "strided":
                vector = ir.Constant(vector_type, None)
                for lane, lane_offset in enumerate(self._compute_lane_offsets(array_index, offset)):
                    element = builder.load(self._get_pointer(array_index, lane_offset, element_type))
                    vector = builder.insert_element(vector, element, I32(lane))
                return vector

    def _store_vector(self, array_index: int, offset: Value, vector: Value) -> None:
        builder = self._builder
        if self._spec.access_patterns[array_index] == "contiguous":
            builder.store(vector, self._get_pointer(array_index, offset, vector.type), align=4 * self._spec.lanes)
            return
        for lane, lane_offset in enumerate(self._compute_lane_offsets(array_index, offset)):
            element = builder.extract_element(vector, I32(lane))
            builder.store(element, self._get_pointer(array_index, lane_offset, element.type))

    def _compute_lane_offsets(self, array_index: int, offset: Value) -> list[Value]:
        builder = self._builder
        lanes = self._spec.lanes
        lane_stride = builder.sdiv(self._vector_strides[array_index], I32(lanes))
        return [builder.add(offset, builder.mul(lane_stride, I32(lane))) for lane in range(lanes)]

    def _get_pointer(self, array_index: int, offset: Value, pointee_type: ir.Type) -> Value:
        builder = self._builder
        address = builder.add(self._addresses[array_index], builder.mul(builder.sext(offset, I64), I64(4)))
        return builder.inttoptr(address, pointee_type.as_pointer(addrspace=_GLOBAL_ADDRESS_SPACE))
