"""A fake of CuPy and cuBLAS that computes on the host, and fails where they would.

It offers only the listed calls with the listed keywords, and a test compares those lists with the real CuPy. It rejects
mixing host and device arrays, executes captured work only when its graph is launched, and counts synchronizations.
"""

from types import SimpleNamespace

import numpy as np

from tests.fake_cupy import arrays, device, kernels
from tests.fake_cupy.device import CUDARuntimeError, Device


def create_cupy_module():
    Device.reset()
    runtime = SimpleNamespace(
        CUDARuntimeError=CUDARuntimeError,
        getDevice=lambda: 0,
        getDeviceCount=lambda: 1,
        getDeviceProperties=lambda _: {"name": b"fake", "major": Device.compute_capability},
        memGetInfo=lambda: (Device.free_bytes, Device.free_bytes),
    )
    cuda = SimpleNamespace(
        MemoryPointer=lambda memory, offset: memory,
        Module=kernels.Module,
        Stream=device.Stream,
        UnownedMemory=device.create_unowned_memory,
        alloc_pinned_memory=bytearray,
        get_current_stream=lambda: Device.stream,
        memory=SimpleNamespace(OutOfMemoryError=device.OutOfMemoryError),
        runtime=runtime,
        using_allocator=device.using_allocator,
    )
    as_strided = arrays.wrap_function(np.lib.stride_tricks.as_strided)
    return SimpleNamespace(
        add=SimpleNamespace(at=arrays.add_at),
        array=lambda values, dtype: arrays.asarray(values, dtype).copy(),
        asarray=arrays.asarray,
        asnumpy=arrays.ndarray.download,
        cuda=cuda,
        empty=arrays.empty,
        get_default_memory_pool=device.MemoryPool,
        lib=SimpleNamespace(stride_tricks=SimpleNamespace(as_strided=as_strided)),
        ndarray=arrays.ndarray,
        zeros=arrays.wrap_function(np.zeros),
    )


def create_cublas_module():
    return SimpleNamespace(
        ComputeType=SimpleNamespace(COMPUTE_32F=68, COMPUTE_32F_FAST_16BF=kernels.COMPUTE_32F_FAST_16BF),
        GemmAlgo=SimpleNamespace(DEFAULT=-1),
        Operation=SimpleNamespace(N=0, T=1),
        create=object,
        gemm_strided_batched_ex=kernels.gemm_strided_batched_ex,
        set_stream=lambda handle, stream: None,
        set_workspace=lambda handle, address, size: None,
    )
