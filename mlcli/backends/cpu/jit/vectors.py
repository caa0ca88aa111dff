"""Emitters of LLVM vector instructions, from which intrinsics are built.

Each function runs at compile time and appends IR to `builder`. A `lane_count` is an int64 IR value: the number of
leading lanes that are active. Offsets and strides are in elements.
"""

from collections.abc import Callable

from llvmlite import ir

from mlcli.backends.codegen.llvm_emitter import F32, I32, I64, Value, broadcast_scalar, call_intrinsic
from mlcli.backends.cpu.jit.target import HAS_AVX512, LANES


class _BFloat16Type(ir.Type):
    """LLVM's `bfloat`, which llvmlite does not define."""

    def _to_string(self) -> str:
        return "bfloat"


I8 = ir.IntType(8)
FLOAT_VECTOR = ir.VectorType(F32, LANES)
INT32_VECTOR = ir.VectorType(I32, LANES)
ZERO_VECTOR = ir.Constant(FLOAT_VECTOR, None)

_BF16_VECTOR = ir.VectorType(_BFloat16Type(), 2 * LANES)
_LANE_INDICES = ir.Constant(INT32_VECTOR, list(range(LANES)))


# Memory access


def offset_pointer(builder: ir.IRBuilder, pointer: Value, offset: Value | int) -> Value:
    """Emit `pointer + offset`."""
    return builder.gep(pointer, [I64(offset) if isinstance(offset, int) else offset])


def load_invariant(builder: ir.IRBuilder, pointer: Value, offset: Value | int = 0) -> Value:
    """Load a scalar that the kernel never writes, so that LLVM can hoist the load out of loops."""
    value = builder.load(offset_pointer(builder, pointer, offset))
    value.set_metadata("invariant.load", builder.module.add_metadata([]))
    return value


def load(builder: ir.IRBuilder, pointer: Value, lane_count: Value | None = None) -> Value:
    """Load a vector. With `lane_count`, the inactive lanes are zero and their memory is not accessed."""
    vector_type = ir.VectorType(pointer.type.pointee, LANES)
    address = builder.bitcast(pointer, vector_type.as_pointer())

    def emit_full() -> Value:
        return builder.load(address, align=1)

    def emit_masked() -> Value:
        name = f"llvm.masked.load.{_get_type_suffix(vector_type)}.p0"
        mask = _create_lane_mask(builder, lane_count)
        return call_intrinsic(builder, name, vector_type, address, I32(1), mask, ir.Constant(vector_type, None))

    return _emit_full_or_masked(builder, lane_count, emit_full, emit_masked)


def store(builder: ir.IRBuilder, pointer: Value, vector: Value, lane_count: Value | None = None) -> None:
    """Store a vector, or only its first `lane_count` lanes."""
    address = builder.bitcast(pointer, vector.type.as_pointer())

    def emit_full() -> Value:
        return builder.store(vector, address, align=1)

    def emit_masked() -> Value:
        name = f"llvm.masked.store.{_get_type_suffix(vector.type)}.p0"
        return call_intrinsic(
            builder, name, ir.VoidType(), vector, address, I32(1), _create_lane_mask(builder, lane_count)
        )

    _emit_full_or_masked(builder, lane_count, emit_full, emit_masked)


def gather(builder: ir.IRBuilder, pointer: Value, stride: Value, lane_count: Value) -> Value:
    """Load `pointer[lane * stride]` into each active lane. Inactive lanes repeat the last active one."""
    vector = ir.Constant(ir.VectorType(pointer.type.pointee, LANES), None)
    for lane in range(LANES):
        offset = builder.mul(clamp_index(builder, lane, lane_count), stride)
        element = builder.load(offset_pointer(builder, pointer, offset))
        vector = builder.insert_element(vector, element, I32(lane))
    return vector


def scatter(builder: ir.IRBuilder, pointer: Value, stride: Value, vector: Value, lane_count: Value) -> None:
    """Store each active lane to `pointer[lane * stride]`."""
    # Inactive lanes are stored to the address of the last active lane, which the reverse order then overwrites.
    for lane in reversed(range(LANES)):
        offset = builder.mul(clamp_index(builder, lane, lane_count), stride)
        address = offset_pointer(builder, pointer, offset)
        builder.store(builder.extract_element(vector, I32(lane)), address)


def prefetch(builder: ir.IRBuilder, pointer: Value) -> None:
    """Prefetch the cache line at `pointer` into L2. An invalid address does not fault."""
    address = builder.bitcast(pointer, I8.as_pointer())
    options = I32(0), I32(2), I32(1)  # read, locality 2, data cache
    call_intrinsic(builder, "llvm.prefetch.p0", ir.VoidType(), address, *options)


def allocate_vectors(builder: ir.IRBuilder, vector_count: int) -> Value:
    """Allocate vectors on the stack. If they are accessed only at constant offsets, LLVM promotes them to registers."""
    with builder.goto_block(builder.function.entry_basic_block):
        builder.position_at_start(builder.function.entry_basic_block)
        allocation = builder.alloca(ir.ArrayType(FLOAT_VECTOR, max(vector_count, 1)))
    return builder.bitcast(allocation, F32.as_pointer())


# Register operations


def splat(builder: ir.IRBuilder, scalar: Value) -> Value:
    """Broadcast `scalar` to all lanes."""
    return broadcast_scalar(builder, scalar, LANES)


def shuffle(builder: ir.IRBuilder, first: Value, second: Value, lane_indices: list[int]) -> Value:
    """Select `lane_indices` from the concatenation of two vectors."""
    return builder.shuffle_vector(first, second, ir.Constant(INT32_VECTOR, lane_indices))


def blend(builder: ir.IRBuilder, active: Value, lane_count: Value, inactive: Value) -> Value:
    """Take the first `lane_count` lanes from `active` and the others from `inactive`."""
    return builder.select(_create_lane_mask(builder, lane_count), active, inactive)


def reduce_lanes(builder: ir.IRBuilder, vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """Reduce the lanes to a scalar in log2(LANES) butterfly steps."""
    distance = LANES // 2
    while distance:
        partner_lanes = [lane ^ distance for lane in range(LANES)]
        vector = combine(vector, shuffle(builder, vector, vector, partner_lanes))
        distance //= 2
    return builder.extract_element(vector, I32(0))


def multiply_add(builder: ir.IRBuilder, a: Value, b: Value, accumulator: Value) -> Value:
    """Emit `accumulator + a * b`. If the lanes are uint32, each is a bf16 pair and the product is their dot product."""
    if a.type == FLOAT_VECTOR:
        return call_intrinsic(builder, f"llvm.fmuladd.v{LANES}f32", FLOAT_VECTOR, a, b, accumulator)
    a_pairs = builder.bitcast(a, _BF16_VECTOR)
    b_pairs = builder.bitcast(b, _BF16_VECTOR)
    return call_intrinsic(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOAT_VECTOR, accumulator, a_pairs, b_pairs)


def clamp_index(builder: ir.IRBuilder, index: int, count: Value) -> Value:
    """Emit `min(index, count - 1)`."""
    return call_intrinsic(builder, "llvm.smin.i64", I64, I64(index), builder.sub(count, I64(1)))


def pin_to_register(builder: ir.IRBuilder, value: Value) -> Value:
    """Return a pointer or an integer as an opaque value, which LLVM cannot recompute from its terms inside a loop."""
    return builder.asm(ir.FunctionType(value.type, [value.type]), "", "=r,0", [value], side_effect=True)


def emit_scheduling_barrier(builder: ir.IRBuilder) -> None:
    """Prevent LLVM from reordering instructions across this point: it would hoist loads until registers spill."""
    builder.asm(ir.FunctionType(ir.VoidType(), []), "", "", [], side_effect=True)


# Masking


def _create_lane_mask(builder: ir.IRBuilder, lane_count: Value) -> Value:
    """Emit the mask `lane < lane_count`. `lane_count` may be negative or greater than `LANES`."""
    clamped_count = call_intrinsic(builder, "llvm.smin.i64", I64, lane_count, I64(LANES))
    return builder.icmp_signed("<", _LANE_INDICES, splat(builder, builder.trunc(clamped_count, I32)))


def _get_type_suffix(vector_type: ir.VectorType) -> str:
    """Return the suffix that selects an overload of an LLVM intrinsic, such as "v8f32"."""
    return f"v{vector_type.count}{vector_type.element.intrinsic_name}"


def _emit_full_or_masked(
    builder: ir.IRBuilder, lane_count: Value | None, emit_full: Callable[[], Value], emit_masked: Callable[[], Value]
) -> Value:
    """Emit a memory access. Masking is free with AVX-512; elsewhere it is slow, so full vectors branch around it."""
    if lane_count is None:
        return emit_full()
    if HAS_AVX512:
        return emit_masked()
    is_full = builder.icmp_signed(">=", lane_count, I64(LANES))
    with builder.if_else(is_full, likely=True) as (full_branch, masked_branch):
        with full_branch:
            full_result = emit_full()
            full_block = builder.block
        with masked_branch:
            masked_result = emit_masked()
            masked_block = builder.block
    if isinstance(full_result.type, ir.VoidType):
        return None
    result = builder.phi(full_result.type)
    result.add_incoming(full_result, full_block)
    result.add_incoming(masked_result, masked_block)
    return result
