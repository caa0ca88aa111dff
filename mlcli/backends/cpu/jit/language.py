"""The types and intrinsics that kernels are written with. `numba_types.py` teaches them to Numba."""

from collections.abc import Callable
from typing import Any, ClassVar, Concatenate, Protocol, cast

from llvmlite import ir


class Pointer(Protocol):
    """The type of an array inside a kernel: a raw pointer to its first element. Offsets are in elements."""

    def __getitem__(self, index: int) -> Any: ...
    def __setitem__(self, index: int, value: float) -> None: ...
    def __add__(self, offset: int) -> Pointer: ...


class Int64Pointer(Pointer, Protocol):
    """The return type of an intrinsic whose `Pointer` is to int64."""


class Vector(Protocol):
    """The type of a SIMD register of `LANES` floats inside a kernel."""


class Specialization:
    """Base class of frozen dataclasses that hold a kernel's compile-time parameters, like C++ template arguments.

    Each distinct value compiles to separate machine code, and is identified in the cache by its `repr`. A kernel can
    read the int and bool fields as constants. An intrinsic receives the object itself, and can read any field.
    """

    unroll_loops: ClassVar[bool] = True  # whether LLVM may unroll the kernel's loops


class Intrinsic:
    """A function that kernels call, and that emits LLVM IR inline at each call site."""

    def __init__(self, emit: Callable[..., Any]) -> None:
        self.emit = emit
        self.__name__ = emit.__name__

    def __call__(self, *_: object) -> None:
        raise TypeError(f"Intrinsic {self.__name__} can be called only inside a kernel.")


def intrinsic[**Arguments, Result](
    emit: Callable[Concatenate[ir.IRBuilder, Arguments], Result],
) -> Callable[Arguments, Result]:
    """Decorator that defines an `Intrinsic`.

    Args:
        emit: Runs at compile time. It receives an IR builder and then the call's arguments as LLVM values, except
            that a `Specialization` is passed unchanged. Its return annotation declares the result type, and must be
            None, bool, int, float, `Pointer` (to float32), `Int64Pointer` or `Vector`.
    """
    return cast(Callable[Arguments, Result], Intrinsic(emit))
