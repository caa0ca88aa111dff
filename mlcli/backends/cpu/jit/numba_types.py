"""Extensions of Numba: pointer arithmetic, and the typing and lowering of the types in `language.py`."""

import functools
import operator
from typing import Any

import numba
from numba import types
from numba.core.imputils import lower_getattr_generic
from numba.core.typing.templates import AbstractTemplate, AttributeTemplate, infer_getattr, infer_global
from numba.extending import lower_builtin, models, register_model, typeof_impl

from mlcli.backends.codegen.llvm_emitter import I64
from mlcli.backends.cpu.jit.language import Int64Pointer, Intrinsic, Pointer, Specialization, Vector
from mlcli.backends.cpu.jit.vectors import FLOAT_VECTOR


def to_numba_type(argument_index: int, signature_entry: Any) -> types.Type:
    """Return the type of a kernel's argument. See `Kernel.get_address` for the entries of a signature."""
    if signature_entry is None:
        return types.int64
    if isinstance(signature_entry, Specialization):
        return SpecializationType(argument_index)
    return types.CPointer(numba.from_dtype(signature_entry))


# Vectors


class VectorType(types.Type):
    """The Numba type of `Vector`."""


@register_model(VectorType)
def _create_vector_model(manager: Any, numba_type: VectorType) -> Any:
    return models.PrimitiveModel(manager, numba_type, FLOAT_VECTOR)


# Specializations


class SpecializationType(types.Type):
    """The type of a `Specialization` argument. It omits the value, so that type inference runs once for all values."""

    def __init__(self, argument_index: int) -> None:
        self.argument_index = argument_index
        super().__init__(f"Specialization{argument_index}")

    def get_value(self, context: Any) -> Any:
        """Return the value for which `context` is lowering the kernel."""
        return context.kernel_signature[self.argument_index]


@register_model(SpecializationType)
def _create_specialization_model(manager: Any, numba_type: SpecializationType) -> Any:
    return models.PrimitiveModel(manager, numba_type, I64)


@infer_getattr
class _SpecializationFieldTemplate(AttributeTemplate):
    """Types every field of a specialization as int64."""

    key = SpecializationType

    def generic_resolve(self, _numba_type: SpecializationType, _field: str) -> types.Type:
        return types.int64


@lower_getattr_generic(SpecializationType)
def _lower_field(context: Any, _builder: Any, numba_type: SpecializationType, _value: Any, field: str) -> Any:
    return I64(int(getattr(numba_type.get_value(context), field)))


# Intrinsics

_RETURN_TYPES = {
    None: types.void,
    bool: types.boolean,
    int: types.int64,
    float: types.float32,
    Pointer: types.CPointer(types.float32),
    Int64Pointer: types.CPointer(types.int64),
    Vector: VectorType("Vector"),
}


@functools.cache
def _register_intrinsic(intrinsic: Intrinsic) -> types.Type:
    """Register the typing and the lowering of `intrinsic`, and return its Numba function type."""
    return_type = _RETURN_TYPES[intrinsic.emit.__annotations__["return"]]

    class IntrinsicTemplate(AbstractTemplate):
        key = intrinsic

        def generic(self, argument_types: tuple[types.Type, ...], _keywords: Any) -> Any:
            return return_type(*map(types.unliteral, argument_types))

    @lower_builtin(intrinsic, types.VarArg(types.Any))
    def lower_call(context: Any, builder: Any, signature: Any, values: list[Any]) -> Any:
        arguments = [
            numba_type.get_value(context) if isinstance(numba_type, SpecializationType) else value
            for numba_type, value in zip(signature.args, values, strict=True)
        ]
        result = intrinsic.emit(builder, *arguments)
        return context.get_dummy_value() if return_type is types.void else result

    return types.Function(IntrinsicTemplate)


@typeof_impl.register(Intrinsic)
def _infer_intrinsic_type(intrinsic: Intrinsic, _context: Any) -> types.Type:
    return _register_intrinsic(intrinsic)


# Pointer arithmetic


@infer_global(operator.add)
class _PointerAddTemplate(AbstractTemplate):
    def generic(self, argument_types: tuple[types.Type, ...], _keywords: Any) -> Any:
        pointer_type = argument_types[0]
        if isinstance(pointer_type, types.CPointer):
            return pointer_type(pointer_type, types.int64)
        return None


@lower_builtin(operator.add, types.CPointer, types.int64)
def _lower_pointer_add(_context: Any, builder: Any, _signature: Any, values: list[Any]) -> Any:
    pointer, offset = values
    return builder.gep(pointer, [offset])
