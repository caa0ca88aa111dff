"""Compilation of a kernel to object code: Numba infers the types and emits LLVM IR, and LLVM optimizes it.

This calls the stages of Numba's compiler directly, because `numba.cfunc` takes twice as long. It repeats the type
inference for every specialization, optimizes in several rounds, and generates the machine code a second time.
"""

import functools
from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm
import numba
from llvmlite import ir
from numba.core import bytecode, compiler, funcdesc, typed_passes, types, untyped_passes
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.core.targetconfig import ConfigStack

from mlcli.backends.cpu.jit import target
from mlcli.backends.cpu.jit.language import Specialization
from mlcli.backends.cpu.jit.lowerer import KernelLowerer
from mlcli.backends.cpu.jit.numba_types import to_numba_type

if numba.config.DISABLE_JIT:
    raise ImportError("NUMBA_DISABLE_JIT is set")

# From bytecode to typed Numba IR. The other passes of Numba's pipeline serve arrays and reference counts.
_FRONT_END_PASSES = (
    untyped_passes.ExtractByteCode,
    untyped_passes.TranslateByteCode,
    untyped_passes.FixupArgs,
    untyped_passes.IRProcessing,
    untyped_passes.InlineClosureLikes,
    untyped_passes.ReconstructSSA,
    typed_passes.NopythonTypeInference,
    typed_passes.PreLowerStripPhis,
)
_OPTIMIZATION_LEVEL = 2  # kernels are vectorized explicitly, so level 3 only compiles longer

_get_target_machine = functools.cache(target.create_target_machine)


def compile_to_object(function: Callable[..., None], signature: tuple[Any, ...], symbol: str) -> bytes:
    """Compile `function` to an object file that exports it as `symbol`, with the C calling convention."""
    return bytes(_get_target_machine().emit_object(compile_to_llvm(function, signature, symbol)))


def compile_to_llvm(function: Callable[..., None], signature: tuple[Any, ...], symbol: str) -> llvm.ModuleRef:
    """Compile `function` to optimized LLVM IR, in which `symbol` is the only external definition."""
    argument_types = tuple(to_numba_type(index, entry) for index, entry in enumerate(signature))
    with global_compiler_lock:
        module = _lower_kernel(_infer_types(function, argument_types), signature, symbol)
    for definition in (*module.functions, *module.global_variables):
        if definition.name != symbol and not definition.is_declaration:
            definition.linkage = "internal"
    options = llvm.create_pipeline_tuning_options(speed_level=_OPTIMIZATION_LEVEL)
    options.loop_unrolling = all(entry.unroll_loops for entry in signature if isinstance(entry, Specialization))
    pass_builder = llvm.create_pass_builder(_get_target_machine(), options)
    pass_builder.getModulePassManager().run(module, pass_builder)
    return module


@functools.cache
def _infer_types(function: Callable[..., None], argument_types: tuple[types.Type, ...]) -> compiler.StateDict:
    """Return Numba's compiler state after type inference, from which any specialization can be lowered."""
    flags = compiler.Flags()
    flags.error_model = "numpy"  # a division by zero does not raise
    contexts = cpu_target.typing_context, cpu_target.target_context
    state = compiler.Compiler(*contexts, None, argument_types, types.void, flags, locals={}).state
    state.func_id = bytecode.FunctionIdentity.from_function(function)
    with ConfigStack().enter(flags):
        for pass_class in _FRONT_END_PASSES:
            pass_class().run_pass(state)
    cpu_target.target_context.refresh()  # type inference has registered the lowering of the kernel's intrinsics
    return state


def _lower_kernel(state: compiler.StateDict, signature: tuple[Any, ...], symbol: str) -> llvm.ModuleRef:
    """Return the unoptimized LLVM IR for the specializations in `signature`."""
    context = state.targetctx
    context.kernel_signature = signature  # for `SpecializationType.get_value`
    descriptor = funcdesc.PythonFunctionDescriptor.from_specialized_function(
        state.func_ir,
        state.typemap,
        types.void,
        state.calltypes,
        context.mangler,
        inline=True,
        noalias=False,
        abi_tags=(),
    )
    library = _UnoptimizedLibrary()
    with ConfigStack().enter(state.flags), context.push_code_library(library):
        lowerer = KernelLowerer(context, library, descriptor, state.func_ir, state.metadata)
        lowerer.lower()

    # Numba's calling convention has extra arguments and an error status. The entry point is a plain C function.
    entry_type = ir.FunctionType(ir.VoidType(), [context.get_value_type(numba_type) for numba_type in state.args])
    entry_point = ir.Function(lowerer.module, entry_type, symbol)
    builder = ir.IRBuilder(entry_point.append_basic_block())
    context.call_conv.call_function(builder, lowerer.function, types.void, state.args, entry_point.args)
    builder.ret_void()

    module = llvm.parse_assembly(str(lowerer.module))
    module.verify()
    for dependency in library.dependencies:
        module.link_in(llvm.parse_assembly(dependency.get_llvm_str()))
    return module


class _UnoptimizedLibrary:
    """The part of Numba's `CodeLibrary` that lowering calls, without its optimization and its code generation.

    Attributes:
        dependencies: The libraries of the functions that Numba compiles separately, such as `min`.
    """

    def __init__(self) -> None:
        self.dependencies: list[Any] = []

    def create_ir_module(self, name: str) -> ir.Module:
        return cpu_target.target_context.create_module(name)

    def add_ir_module(self, module: ir.Module) -> None:
        pass

    def add_linking_library(self, library: Any) -> None:
        if library not in self.dependencies:
            self.dependencies.append(library)
