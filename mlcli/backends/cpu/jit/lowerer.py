"""The lowering of a kernel's typed Numba IR to LLVM IR, with shortcuts for what makes up most of a kernel."""

import functools
from typing import Any

from numba.core import cgutils, lowering, types

from mlcli.backends.codegen.llvm_emitter import I64, Value


@functools.cache
def _resolve_operator(typing_context: Any, operator: Any, operand_types: tuple[types.Type, ...]) -> tuple[Any, Any]:
    """Return the Numba function type of `operator`, and its signature for `operand_types`."""
    function_type = typing_context.resolve_value_type(operator)
    return function_type, function_type.get_call_type(typing_context, operand_types, {})


class KernelLowerer(lowering.Lower):
    def lower_binop(self, result_type: types.Type, expression: Any, operator: Any) -> Value:
        """Lower a binary operator. Numba would resolve its overloads again at each occurrence, which is slow."""
        context = self.context
        signature = self.fndesc.calltypes[expression]
        operands = [
            context.cast(self.builder, self.loadvar(variable.name), self.typeof(variable.name), operand_type)
            for variable, operand_type in zip((expression.lhs, expression.rhs), signature.args, strict=True)
        ]
        implementation = context.get_function(*_resolve_operator(context.typing_context, operator, signature.args))
        return context.cast(self.builder, implementation(self.builder, operands), signature.return_type, result_type)

    def lower_expr(self, result_type: types.Type, expression: Any) -> Value:
        """Lower a `range` loop as in C. Numba computes a trip count, which is half of a small kernel's IR."""
        if expression.op == "getiter" and result_type == types.range_iter64_type:
            return self._create_range_iterator(self.loadvar(expression.value.name))
        if expression.op == "iternext" and self.typeof(expression.value.name) == types.range_iter64_type:
            return self._advance_range_iterator(self.loadvar(expression.value.name))
        return super().lower_expr(result_type, expression)

    def _create_range_iterator(self, range_value: Value) -> Value:
        """Return Numba's iterator structure (index pointer, stop, step, count pointer). The count is unused."""
        start, stop, step = cgutils.unpack_tuple(self.builder, range_value, 3)
        index_pointer = cgutils.alloca_once_value(self.builder, start)
        return cgutils.make_anonymous_struct(self.builder, [index_pointer, stop, step, index_pointer])

    def _advance_range_iterator(self, iterator: Value) -> Value:
        """Return the pair (index, whether it is within the range)."""
        builder = self.builder
        index_pointer, stop, step = cgutils.unpack_tuple(builder, iterator, 3)
        index = builder.load(index_pointer)
        builder.store(builder.add(index, step, flags=["nsw"]), index_pointer)
        is_ascending = builder.icmp_signed(">", step, I64(0))
        is_below_stop = builder.icmp_signed("<", index, stop)
        is_above_stop = builder.icmp_signed(">", index, stop)
        return cgutils.make_anonymous_struct(
            builder, [index, builder.select(is_ascending, is_below_stop, is_above_stop)]
        )
