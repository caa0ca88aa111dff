"""Tracing: calling an elementwise NumPy function on symbolic values records it as a list of instructions."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from mlcli.backends.codegen.approximations import APPROXIMATIONS

ValueType = Literal["float32", "uint32", "bool"]

COMPARISONS = {"less": "<", "less_equal": "<=", "greater": ">", "greater_equal": ">=", "equal": "==", "not_equal": "!="}
_FLOAT_UFUNCS = {"divide", "negative", "sqrt", "absolute", "rint", "maximum", "minimum"}
_FLOAT_OR_INTEGER_UFUNCS = {"add", "subtract", "multiply"}
_BITWISE_UFUNCS = {"bitwise_and", "bitwise_or", "bitwise_xor", "left_shift", "right_shift"}
_NATIVE_UFUNCS = {*COMPARISONS, *_FLOAT_UFUNCS, *_FLOAT_OR_INTEGER_UFUNCS, *_BITWISE_UFUNCS}
_MAX_POWER = 8  # integer powers up to this are expanded into multiplications


class Instruction(NamedTuple):
    """One operation in SSA form. `operands` are indices of earlier instructions, except in the three leaves:

    "input" has the index of the function's argument, "constant" an index into `Trace.constants`, and "literal" the
    integer itself.
    """

    operation: str  # a ufunc's name, "where", "view", "convert", or a leaf
    value_type: ValueType
    operands: tuple[int, ...]


@dataclass(frozen=True)
class Program:
    """The structure of a traced function, which identifies its compiled kernel. The inputs come first."""

    instructions: tuple[Instruction, ...]
    results: tuple[int, ...]  # indices of instructions

    def count_leaves(self, operation: Literal["input", "constant"]) -> int:
        return sum(instruction.operation == operation for instruction in self.instructions)


class Trace(NamedTuple):
    program: Program
    constants: np.ndarray  # the function's floats: run-time arguments, so that a new rate or size compiles nothing
    returns_tuple: bool


class UntraceableError(TypeError):
    """The function uses something that cannot be vectorized."""


def cache_trace[Function: Callable[..., Any]](function: Function) -> Function:
    """Decorator for an elementwise function that reads no variable but its operands, so that it is traced only once."""
    vars(function)["cached_traces"] = {}  # by input types
    return function


def trace_function(function: Callable[..., Any], input_types: Sequence[ValueType]) -> Trace:
    traces: dict[tuple[ValueType, ...], Trace] = getattr(function, "cached_traces", {})
    key = tuple(input_types)
    if key not in traces:
        traces[key] = _record_trace(function, input_types)
    return traces[key]


def _record_trace(function: Callable[..., Any], input_types: Sequence[ValueType]) -> Trace:
    builder = _ProgramBuilder()
    inputs = [builder.append("input", value_type, index) for index, value_type in enumerate(input_types)]
    return_value = function(*inputs)
    returns_tuple = isinstance(return_value, tuple)
    results = []
    for value in return_value if returns_tuple else (return_value,):
        result_type: ValueType = "uint32" if _get_value_type(value) == "uint32" else "float32"
        results.append(builder.convert(value, result_type).index)
    program = Program(tuple(builder.instructions), tuple(results))
    return Trace(program, np.array(builder.constants, np.float32), returns_tuple)


class Tracer(NDArrayOperatorsMixin):
    """The symbolic result of one instruction. NumPy operations on it append further instructions."""

    def __init__(self, builder: _ProgramBuilder, index: int) -> None:
        self.builder = builder
        self.index = index
        self.value_type = builder.instructions[index].value_type

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        name = ufunc.__name__
        if method != "__call__" or options:
            raise UntraceableError(f"numpy.{name} cannot be traced in place or as a reduction")
        if name == "power" and isinstance(operands[1], int) and 1 <= operands[1] <= _MAX_POWER:
            base, exponent = operands
            return math.prod([base] * (exponent - 1), start=base)
        if name in APPROXIMATIONS:
            return APPROXIMATIONS[name](*operands)
        if name not in _NATIVE_UFUNCS:
            raise UntraceableError(f"numpy.{name} has no vectorized implementation")
        operand_type = _promote_types(name, operands)
        indices = [self.builder.convert(operand, operand_type).index for operand in operands]
        return self.builder.append(name, "bool" if name in COMPARISONS else operand_type, *indices)

    def __array_function__(self, function: Any, _types: Any, operands: Any, _options: Any) -> Tracer:
        if function is not np.where:
            raise UntraceableError(f"numpy.{function.__name__} has no vectorized implementation")
        operand_types: tuple[ValueType, ...] = ("bool", "float32", "float32")
        converted = map(self.builder.convert, operands, operand_types, strict=True)
        return self.builder.append("where", "float32", *(operand.index for operand in converted))

    def __bool__(self) -> bool:
        raise UntraceableError("an elementwise function cannot branch on an array; use numpy.where")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise UntraceableError(f"ndarray.{name} has no vectorized implementation")

    def view(self, dtype: type) -> Tracer:
        """Reinterpret the bits as np.float32 or np.uint32."""
        return self.builder.append("view", "float32" if dtype is np.float32 else "uint32", self.index)


def _get_value_type(value: Any) -> ValueType | None:
    """Return None for an integer, which is weakly typed: it takes the type of the other operand."""
    if isinstance(value, Tracer):
        return value.value_type
    return None if isinstance(value, int | np.integer) else "float32"


def _promote_types(ufunc_name: str, operands: Sequence[Any]) -> ValueType:
    value_types = {_get_value_type(operand) for operand in operands} - {None}
    if value_types == {"bool"} and ufunc_name in _BITWISE_UFUNCS:
        return "bool"
    if value_types == {"uint32"} and ufunc_name not in _FLOAT_UFUNCS:
        return "uint32"
    return "float32"


class _ProgramBuilder:
    def __init__(self) -> None:
        self.instructions: list[Instruction] = []
        self.constants: list[float] = []

    def append(self, operation: str, value_type: ValueType, *operands: int) -> Tracer:
        self.instructions.append(Instruction(operation, value_type, operands))
        return Tracer(self, len(self.instructions) - 1)

    def convert(self, value: Any, value_type: ValueType) -> Tracer:
        """Return `value`, a tracer or a scalar, as a tracer of `value_type`."""
        if isinstance(value, Tracer):
            return value if value.value_type == value_type else self.append("convert", value_type, value.index)
        if np.ndim(value):
            raise UntraceableError("an elementwise function must receive its arrays as operands")
        if value_type == "uint32" or (isinstance(value, int) and value in (0, 1)):
            return self.append("literal", value_type, int(value))
        self.constants.append(float(value))
        return self.append("constant", "float32", len(self.constants) - 1)
