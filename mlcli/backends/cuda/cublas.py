"""Matrix multiplication by cuBLAS, through nvmath's bindings: CuPy's own refuse to run during graph capture."""

import functools
import itertools
import threading
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mlcli.backends.base import Backend
from mlcli.utils.shapes import Array, get_element_strides

# c = alpha · a b + beta · c. cuBLAS takes both by address.
_ALPHA = np.ones(1, np.float32)
_BETA = np.zeros(1, np.float32)
_CUDA_R_32F = 0
_WORKSPACE_BYTES = 32 << 20
_handle_lock = threading.Lock()


class _MatrixArguments(NamedTuple):
    """One operand of cublasGemmStridedBatchedEx."""

    address: int
    data_type: int
    leading_dimension: int
    batch_stride: int | None


class CublasGemm:
    def __init__(self, ops: Backend) -> None:
        from nvmath.bindings import cublas

        self._ops = ops
        self._cublas = cublas
        self._workspace = ops.xp.get_default_memory_pool().malloc(_WORKSPACE_BYTES)
        self.use_bf16 = False  # whether cuBLAS may round the operands

    def multiply(self, a: Array, b: Array, out: Array) -> None:
        """out = a @ b. An array whose strides cuBLAS cannot express is copied."""
        if not _is_row_major(out) and _is_row_major(out.mT):
            self.multiply(b.mT, a.mT, out.mT)
            return
        a = self._prepare_operand(a, out)
        b = self._prepare_operand(b, out)
        if _is_row_major(out) and _get_batch_stride(out) is not None:
            self._call_gemm(a, b, out)
        else:
            contiguous_out = self._ops.empty(out.shape)
            self._call_gemm(a, b, contiguous_out)
            self._ops.copy(contiguous_out, out)

    def _prepare_operand(self, matrices: Array, out: Array) -> Array:
        matrices = np.broadcast_to(matrices, (*out.shape[:-2], *matrices.shape[-2:]))
        if (_is_row_major(matrices) or _is_row_major(matrices.mT)) and _get_batch_stride(matrices) is not None:
            return matrices
        return self._ops.copy(matrices, self._ops.empty(matrices.shape))

    def _call_gemm(self, a: Array, b: Array, c: Array) -> None:
        """cuBLAS is column-major, so it sees each row-major matrix transposed. It therefore computes cᵀ = bᵀ aᵀ."""
        cublas = self._cublas
        m, n = c.shape[-2:]
        k = a.shape[-1]
        transpose_flags = [cublas.Operation.N if _is_row_major(matrices) else cublas.Operation.T for matrices in (b, a)]
        compute_type = cublas.ComputeType.COMPUTE_32F_FAST_16BF if self.use_bf16 else cublas.ComputeType.COMPUTE_32F
        with _handle_lock:
            handle = _get_handle(cublas.create)
            cublas.set_stream(handle, self._ops.xp.cuda.get_current_stream().ptr)
            cublas.set_workspace(handle, self._workspace.ptr, _WORKSPACE_BYTES)  # set_stream resets the workspace
            cublas.gemm_strided_batched_ex(
                handle,
                *transpose_flags,
                *(n, m, k),
                _ALPHA.ctypes.data,
                *_describe_matrices(b),
                *_describe_matrices(a),
                _BETA.ctypes.data,
                *_describe_matrices(c),
                c.size // (m * n),
                compute_type,
                cublas.GemmAlgo.DEFAULT,
            )


@functools.cache
def _get_handle(create_handle: Callable[[], int]) -> int:
    return create_handle()


def _describe_matrices(matrices: Array) -> _MatrixArguments:
    row_major = matrices if _is_row_major(matrices) else matrices.mT
    leading_dimension = max(get_element_strides(row_major)[-2], row_major.shape[-1])
    return _MatrixArguments(matrices.data.ptr, _CUDA_R_32F, leading_dimension, _get_batch_stride(matrices))


def _is_row_major(matrices: Array) -> bool:
    """Return whether each row is contiguous and overlaps no other."""
    row_count, column_count = matrices.shape[-2:]
    row_stride, column_stride = get_element_strides(matrices)[-2:]
    return (column_count == 1 or column_stride == 1) and (row_count == 1 or row_stride >= column_count)


def _get_batch_stride(matrices: Array) -> int | None:
    """Return the stride between consecutive matrices, or None if the batch axes have no single non-negative one."""
    batch_axes = zip(matrices.shape[:-2], get_element_strides(matrices)[:-2], strict=True)
    axes = [(size, stride) for size, stride in batch_axes if size > 1]
    if not axes:
        return 0
    is_uniform = all(outer_stride == size * stride for (_, outer_stride), (size, stride) in itertools.pairwise(axes))
    _, batch_stride = axes[-1]
    return batch_stride if is_uniform and batch_stride >= 0 else None
