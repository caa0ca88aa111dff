"""Loading CuPy, and the CUDA libraries of the major version that it was built for."""

import ctypes
import functools
import importlib.metadata
import re
from typing import Any

from mlcli.errors import InputError

INSTALL_HINT = 'pip install ".[cuda13]", or ".[cuda12]" if nvidia-smi shows a CUDA version below 13'

# In load order: cuBLAS links against cuBLASLt.
_CUDA_12_LIBRARIES = (
    ("nvidia-cuda-nvrtc-cu12", r"libnvrtc\.so\.12|nvrtc64_120_0\.dll"),
    ("nvidia-cublas-cu12", r"libcublasLt\.so\.12|cublasLt64_12\.dll"),
    ("nvidia-cublas-cu12", r"libcublas\.so\.12|cublas64_12\.dll"),
)


def import_cupy() -> Any:
    """Return the module cupy, ready to compute.

    Raises:
        InputError: If CuPy is not installed or finds no GPU.
    """
    try:
        preload_cuda_12_libraries()
        import cupy
    except (ImportError, OSError, TypeError) as error:  # TypeError: cuda-bindings is for another CUDA version
        hint = f"In the mlcli directory, run {INSTALL_HINT}. Or use --device cpu."
        raise InputError(f"Device 'cuda' needs CuPy, which cannot be imported ({error}). {hint}") from None
    try:
        cupy.cuda.runtime.getDeviceCount()
    except cupy.cuda.runtime.CUDARuntimeError as error:
        hint = "Install or update NVIDIA's driver until `nvidia-smi` lists one, or use --device cpu."
        raise InputError(f"CUDA finds no usable GPU ({error}). {hint}") from None
    return cupy


@functools.cache
def preload_cuda_12_libraries() -> None:
    """If CuPy was built for CUDA 12, load NVRTC and cuBLAS from the CUDA 12 wheels.

    CuPy and nvmath locate them with cuda.pathfinder, which takes a library that is already loaded, and otherwise
    prefers CUDA 13. PyTorch installs the CUDA 13 wheels, which fail on the drivers and GPUs that need CUDA 12.
    """
    if not _list_distribution_files("cupy-cuda12x"):
        return
    for distribution, name_pattern in _CUDA_12_LIBRARIES:
        for file in _list_distribution_files(distribution):
            if re.fullmatch(name_pattern, file.name):
                ctypes.CDLL(str(file.locate()))


def _list_distribution_files(distribution: str) -> list[importlib.metadata.PackagePath]:
    try:
        return importlib.metadata.files(distribution) or []
    except importlib.metadata.PackageNotFoundError:
        return []
