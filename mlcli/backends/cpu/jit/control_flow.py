"""Mutable variables and loops for intrinsics, which llvmlite's IR builder lacks."""

import contextlib
from collections.abc import Callable, Iterator

from llvmlite import ir

from mlcli.backends.codegen.llvm_emitter import Value


class Variable:
    """A stack slot, which LLVM promotes to a register."""

    def __init__(self, builder: ir.IRBuilder, initial_value: Value) -> None:
        self._builder = builder
        with builder.goto_block(builder.function.entry_basic_block):
            builder.position_at_start(builder.function.entry_basic_block)
            self._slot = builder.alloca(initial_value.type)
        self.set(initial_value)

    def get(self) -> Value:
        return self._builder.load(self._slot)

    def set(self, value: Value) -> None:
        self._builder.store(value, self._slot)


@contextlib.contextmanager
def loop_while(builder: ir.IRBuilder, emit_condition: Callable[[], Value], is_nonempty: bool = False) -> Iterator[None]:
    """Emit a loop around the body of the `with` statement. If `is_nonempty`, the first test is omitted."""
    body_block = builder.append_basic_block()
    exit_block = builder.append_basic_block()
    if is_nonempty:
        builder.branch(body_block)
    else:
        builder.cbranch(emit_condition(), body_block, exit_block)
    builder.position_at_end(body_block)
    yield
    builder.cbranch(emit_condition(), body_block, exit_block)
    builder.position_at_end(exit_block)


def loop_until(
    builder: ir.IRBuilder, cursor: Variable, end: Value, is_nonempty: bool = False
) -> contextlib.AbstractContextManager[None]:
    """Emit a loop that runs until its body has advanced `cursor` to exactly `end`."""
    return loop_while(builder, lambda: builder.icmp_unsigned("!=", cursor.get(), end), is_nonempty)
