"""Generated kernels and cuBLAS on the host. As on a GPU, they see only raw addresses."""

import ctypes

import numpy as np
from llvmlite import binding

from tests.fake_cupy.device import Device

COMPUTE_32F_FAST_16BF = 75
LLVM_TYPES = {np.uint64: "i64", np.uint32: "i32", np.float32: "float"}
# Runs the kernel for one thread at a time, in descending order, which exposes any reliance on ascending order.
SERIAL_LAUNCHER = """
@thread = global i32 0
define i32 @ctaid.x() {{ ret i32 0 }}
define i32 @tid.x() {{
  %thread = load i32, ptr @thread
  ret i32 %thread
}}
declare void @{name}({parameters})
define void @launch(i32 %thread_count, {parameters}) {{
start:
  br label %loop
loop:
  %remaining = phi i32 [%thread_count, %start], [%thread, %loop]
  %thread = sub i32 %remaining, 1
  store i32 %thread, ptr @thread
  call void @{name}({parameters})
  %continue = icmp ne i32 %thread, 0
  br i1 %continue, label %loop, label %end
end:
  ret void
}}
"""


def retarget_to_host(module):
    """Replaces `ptx.compile_to_ptx`: returns the same LLVM IR for the host."""
    module.triple = binding.get_process_triple()
    return str(module).replace("llvm.nvvm.read.ptx.sreg.", "").replace("ptx_kernel", "")


class Module:
    def load(self, source):
        self.source = source
        self.engine = None

    def get_function(self, name):
        def launch(grid, block, arguments):
            if self.engine is None:
                self.engine = self._compile(name, [LLVM_TYPES[type(argument)] for argument in arguments])
            c_types = [np.ctypeslib.as_ctypes_type(argument.dtype) for argument in arguments]
            run = ctypes.CFUNCTYPE(None, ctypes.c_uint32, *c_types)(self.engine.get_function_address("launch"))
            Device.enqueue(lambda: run(grid[0] * block[0], *(argument.item() for argument in arguments)))

        return launch

    def _compile(self, name, argument_types):
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        module = binding.parse_assembly(self.source)
        assert [str(parameter.type) for parameter in module.get_function(name).arguments] == argument_types
        parameters = ", ".join(f"{llvm_type} %a{index}" for index, llvm_type in enumerate(argument_types))
        module.link_in(binding.parse_assembly(SERIAL_LAUNCHER.format(name=name, parameters=parameters)))
        module.verify()
        target = binding.Target.from_default_triple()
        target_machine = target.create_target_machine(features=binding.get_host_cpu_features().flatten(), opt=1)
        engine = binding.create_mcjit_compiler(module, target_machine)
        engine.finalize_object()
        return engine


def gemm_strided_batched_ex(_handle, transpose_a, transpose_b, m, n, k, alpha, *arguments):
    """c = alpha · a b + beta · c, for column-major matrices."""
    beta = arguments[8]
    batch_count, compute_type, _algorithm = arguments[13:]
    assert ctypes.c_float.from_address(alpha).value == 1
    assert ctypes.c_float.from_address(beta).value == 0

    def view_matrices(matrix_arguments, row_count, column_count, is_transposed):
        if is_transposed:
            return view_matrices(matrix_arguments, column_count, row_count, False).mT
        address, _data_type, leading_dimension, batch_stride = matrix_arguments
        assert leading_dimension >= row_count, "cuBLAS rejects overlapping columns"
        first_element = np.frombuffer(ctypes.c_float.from_address(address), np.float32)
        strides = 4 * batch_stride, 4, 4 * leading_dimension
        return np.lib.stride_tricks.as_strided(first_element, (batch_count, row_count, column_count), strides)

    a = view_matrices(arguments[:4], m, k, transpose_a)
    b = view_matrices(arguments[4:8], k, n, transpose_b)
    c = view_matrices(arguments[9:13], m, n, False)

    @np.errstate(all="ignore")
    def multiply():
        c[...] = round_to_bf16(a) @ round_to_bf16(b) if compute_type == COMPUTE_32F_FAST_16BF else a @ b

    Device.enqueue(multiply)


def round_to_bf16(values):
    """Round float32 values to 8 significant bits, with ties to even."""
    bits = values.view(np.uint32)
    return ((bits + 0x7FFF + ((bits >> 16) & 1)) & 0xFFFF0000).view(np.float32)
