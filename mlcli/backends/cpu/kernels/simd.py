"""SIMD intrinsics shared by the kernels, and `vectorize`, which makes an intrinsic of an elementwise NumPy function.

A `lane_count` may exceed `LANES`, so a loop can pass the number of remaining elements and needs no separate tail.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from mlcli.backends.codegen.llvm_emitter import F32, Value, emit_float_operation, emit_program
from mlcli.backends.codegen.tracer import trace_function
from mlcli.backends.cpu.jit import vectors
from mlcli.backends.cpu.jit.language import Pointer, Vector, intrinsic
from mlcli.backends.cpu.jit.target import LANES
from mlcli.backends.cpu.jit.vectors import FLOAT_VECTOR, I8, INT32_VECTOR


def emit_elementwise(builder: ir.IRBuilder, function: Callable[..., Any], inputs: Sequence[Value]) -> list[Value]:
    """Trace an elementwise NumPy function and emit it on float vectors, with its constants compiled in."""
    traced = trace_function(function, ["float32"] * len(inputs))
    constants = [F32(float(constant)) for constant in traced.constants]
    return emit_program(builder, traced.program, inputs, constants, LANES)


def vectorize(function: Callable[..., Any]) -> Callable[..., Vector]:
    """Make an elementwise NumPy function callable inside kernels. Scalar arguments are broadcast."""

    def emit(builder: ir.IRBuilder, *operands: Value) -> Vector:
        inputs = [_to_float_vector(builder, operand) for operand in operands]
        return emit_elementwise(builder, function, inputs)[0]

    return intrinsic(emit)


def _to_float_vector(builder: ir.IRBuilder, value: Value) -> Value:
    if value.type == FLOAT_VECTOR:
        return value
    if isinstance(value.type, ir.IntType):
        value = builder.sitofp(value, F32)
    elif value.type != F32:
        value = builder.fptrunc(value, F32)
    return vectors.splat(builder, value)


add = vectorize(np.add)
subtract = vectorize(np.subtract)
maximum = vectorize(np.maximum)
log = vectorize(np.log)
splat = vectorize(lambda scalar: scalar)


@intrinsic
def load(builder: ir.IRBuilder, source: Value, lane_count: int) -> Vector:
    """Load up to `lane_count` float32 or uint8 elements as floats. Inactive lanes are zero."""
    vector = vectors.load(builder, source, lane_count)
    return vector if vector.type == FLOAT_VECTOR else builder.uitofp(vector, FLOAT_VECTOR)


@intrinsic
def store(builder: ir.IRBuilder, destination: Value, vector: Vector, lane_count: int) -> None:
    """Store up to `lane_count` lanes to a float32 or uint8 array."""
    if destination.type.pointee == I8:
        vector = builder.trunc(builder.fptosi(vector, INT32_VECTOR), ir.VectorType(I8, LANES))
    vectors.store(builder, destination, vector, lane_count)


@intrinsic
def allocate_zeros(builder: ir.IRBuilder, spec: Any) -> Pointer:
    """Return `spec.accumulator_count` zero vectors. They stay in registers if their offsets are constants."""
    accumulators = vectors.allocate_vectors(builder, spec.accumulator_count)
    for index in range(spec.accumulator_count):
        vectors.store(builder, vectors.offset_pointer(builder, accumulators, index * LANES), vectors.ZERO_VECTOR)
    return accumulators


@intrinsic
def multiply_add(builder: ir.IRBuilder, a: Vector, b: Vector, addend: Vector) -> Vector:
    return vectors.multiply_add(builder, a, b, addend)


@intrinsic
def mask_lanes(builder: ir.IRBuilder, vector: Vector, lane_count: int, fill_value: float) -> Vector:
    """Replace all but the first `lane_count` lanes with `fill_value`."""
    return vectors.blend(builder, vector, lane_count, _to_float_vector(builder, fill_value))


@intrinsic
def reduce_sum(builder: ir.IRBuilder, vector: Vector) -> float:
    return vectors.reduce_lanes(builder, vector, functools.partial(emit_float_operation, builder, "add"))


@intrinsic
def reduce_max(builder: ir.IRBuilder, vector: Vector) -> float:
    return vectors.reduce_lanes(builder, vector, functools.partial(emit_float_operation, builder, "maximum"))


@intrinsic
def load_invariant(builder: ir.IRBuilder, table: Pointer, index: int) -> int:
    """Return `table[index]` for an int64 table that the kernel never writes, so that the load can be hoisted."""
    return vectors.load_invariant(builder, table, index)


@intrinsic
def prefetch(builder: ir.IRBuilder, pointer: Pointer) -> None:
    vectors.prefetch(builder, pointer)
