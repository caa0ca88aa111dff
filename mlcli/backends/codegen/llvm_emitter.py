"""LLVM IR for a traced program, on vectors of any width."""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir

from mlcli.backends.codegen.tracer import COMPARISONS, Instruction, Program

Value = Any  # an LLVM value

I32 = ir.IntType(32)
I64 = ir.IntType(64)
F32 = ir.FloatType()

_FLOAT_INSTRUCTIONS = {"add": "fadd", "subtract": "fsub", "multiply": "fmul", "divide": "fdiv", "negative": "fneg"}
_FLOAT_INTRINSICS = {"sqrt": "sqrt", "absolute": "fabs", "rint": "rint"}
_SELECT_COMPARISONS = {"maximum": "<", "minimum": ">"}
_INTEGER_INSTRUCTIONS = {
    "add": "add",
    "subtract": "sub",
    "multiply": "mul",
    "bitwise_and": "and_",
    "bitwise_or": "or_",
    "bitwise_xor": "xor",
    "left_shift": "shl",
    "right_shift": "lshr",
}


def emit_program(
    builder: ir.IRBuilder, program: Program, inputs: Sequence[Value], constants: Sequence[Value], lanes: int
) -> list[Value]:
    """Emit `program` for the vectors `inputs` and the scalars `constants`, and return its result vectors."""
    values: list[Value] = []
    for instruction in program.instructions:
        match instruction:
            case Instruction("input", _, (input_index,)):
                value = inputs[input_index]
            case Instruction("constant", _, (constant_index,)):
                value = broadcast_scalar(builder, constants[constant_index], lanes)
            case Instruction("literal", value_type, (literal,)):
                value = broadcast_scalar(builder, I32(literal) if value_type == "uint32" else F32(literal), lanes)
            case _:
                value = _emit_instruction(builder, instruction, [values[index] for index in instruction.operands])
        values.append(value)
    return [values[index] for index in program.results]


def emit_float_operation(builder: ir.IRBuilder, ufunc_name: str, *operands: Value) -> Value:
    if ufunc_name in _FLOAT_INSTRUCTIONS:  # "contract" allows fused multiply-adds and, unlike "fast", preserves NaN
        return getattr(builder, _FLOAT_INSTRUCTIONS[ufunc_name])(*operands, flags=["contract"])
    if ufunc_name in _FLOAT_INTRINSICS:
        vector_type = operands[0].type
        name = f"llvm.{_FLOAT_INTRINSICS[ufunc_name]}.v{vector_type.count}f32"
        return call_intrinsic(builder, name, vector_type, *operands)
    left, right = operands  # compiles to one max or min instruction, which propagates a NaN in `left`
    return builder.select(builder.fcmp_ordered(_SELECT_COMPARISONS[ufunc_name], left, right), right, left)


def call_intrinsic(builder: ir.IRBuilder, name: str, return_type: ir.Type, *arguments: Value) -> Value:
    function = builder.module.globals.get(name)
    if function is None:
        signature = ir.FunctionType(return_type, [argument.type for argument in arguments])
        function = ir.Function(builder.module, signature, name)
    return builder.call(function, arguments)


def broadcast_scalar(builder: ir.IRBuilder, scalar: Value, lanes: int) -> Value:
    vector = builder.insert_element(ir.Constant(ir.VectorType(scalar.type, lanes), None), scalar, I32(0))
    return builder.shuffle_vector(vector, vector, ir.Constant(ir.VectorType(I32, lanes), None))


def _emit_instruction(builder: ir.IRBuilder, instruction: Instruction, operands: list[Value]) -> Value:
    name = instruction.operation
    first = operands[0]
    float_vector = ir.VectorType(F32, first.type.count)
    integer_vector = ir.VectorType(I32, first.type.count)
    if name == "where":
        return builder.select(*operands)
    if name == "view":
        return builder.bitcast(first, float_vector if instruction.value_type == "float32" else integer_vector)
    if name == "convert" and instruction.value_type == "bool":
        return builder.fcmp_unordered("!=", first, ir.Constant(float_vector, None))
    if name == "convert":
        return builder.uitofp(first, float_vector)
    if name in COMPARISONS and first.type == integer_vector:
        return builder.icmp_unsigned(COMPARISONS[name], *operands)
    if name in COMPARISONS:  # as in NumPy, only != is true for NaN
        compare = builder.fcmp_unordered if name == "not_equal" else builder.fcmp_ordered
        return compare(COMPARISONS[name], *operands)
    if instruction.value_type == "float32":
        return emit_float_operation(builder, name, *operands)
    return getattr(builder, _INTEGER_INSTRUCTIONS[name])(*operands)
