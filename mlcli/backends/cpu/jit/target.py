"""The target CPU of the kernels, and the vector and cache sizes derived from it.

The environment variables `NUMBA_CPU_NAME` and `NUMBA_CPU_FEATURES` select a target other than the host.
"""

import os
from pathlib import Path

import llvmlite.binding as llvm

llvm.initialize_native_target()
llvm.initialize_native_asmprinter()
llvm.initialize_native_asmparser()

TRIPLE: str = llvm.get_process_triple()
CPU_NAME: str = os.environ.get("NUMBA_CPU_NAME") or llvm.get_host_cpu_name()
_DEFAULT_FEATURES = "" if CPU_NAME == "generic" else llvm.get_host_cpu_features().flatten()
CPU_FEATURES: str = os.environ.get("NUMBA_CPU_FEATURES", _DEFAULT_FEATURES)  # such as "+avx2,+fma,-avx512f"
_ENABLED_FEATURES = {feature[1:] for feature in CPU_FEATURES.split(",") if feature.startswith("+")}

IS_X86 = TRIPLE.startswith("x86_64")
HAS_AVX512 = "avx512f" in _ENABLED_FEATURES
HAS_BF16 = HAS_AVX512 and "avx512bf16" in _ENABLED_FEATURES
HAS_FMA = not IS_X86 or HAS_AVX512 or "fma" in _ENABLED_FEATURES

# The SIMD width: float32 lanes per vector register.
if HAS_AVX512:
    LANES = 16
elif _ENABLED_FEATURES & {"avx", "avx2"}:
    LANES = 8
else:
    LANES = 4

VECTOR_REGISTER_COUNT = 16 if IS_X86 and not HAS_AVX512 else 32

CACHE_LINE_BYTES = 64


def read_l2_cache_bytes(size_file: Path = Path("/sys/devices/system/cpu/cpu0/cache/index2/size")) -> int:
    """Return the L2 size that Linux reports, such as "1280K", as a power of two from 512 KiB to 2 MiB."""
    try:
        kibibytes = int(size_file.read_text().strip().removesuffix("K"))
    except OSError, ValueError:
        kibibytes = 1024 if HAS_AVX512 else 512
    return max(size for size in (512, 1024, 2048) if size <= max(kibibytes, 512)) * 1024


# The cache block size of one operand, in floats: a quarter of L2, which leaves the rest to the other operands.
L2_BLOCK_FLOATS = read_l2_cache_bytes() // 4 // 4


def create_target_machine() -> llvm.TargetMachine:
    return llvm.Target.from_triple(TRIPLE).create_target_machine(
        cpu=CPU_NAME, features=CPU_FEATURES, opt=3, codemodel="jitdefault", jit=True
    )
