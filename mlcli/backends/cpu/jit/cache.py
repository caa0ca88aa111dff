"""The on-disk cache of object code. A kernel is compiled once; later processes load it without importing Numba.

Numba's own cache is not used because it requires importing Numba, relies on pickle, and is not invalidated by edits
to a callee in another file.

Layout: `<cache home>/kernels/<cache key>/<symbol>`. Each file holds a SHA-256 checksum of the symbol and the object
file, followed by the object file.
"""

import functools
import hashlib
import importlib.util
import logging
import os
import threading
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from mlcli.backends import codegen
from mlcli.backends.cpu import jit, kernels
from mlcli.backends.cpu.jit import target
from mlcli.utils.filesystem import get_cache_directory, write_atomically

logger = logging.getLogger(__name__)

# The packages whose source determines the machine code. They are imported rather than located by path, so that a
# renamed package raises an ImportError instead of dropping out of the cache key.
SOURCE_PACKAGES = (jit, kernels, codegen)

_NUMBA_CONFIG_FILE = Path(".numba_config.yaml")  # Numba reads it from the working directory
_CHECKSUM_SIZE = hashlib.sha256().digest_size
_load_lock = threading.Lock()
_log_once = functools.cache(logger.log)


def load_kernel(function: Callable[..., None], signature: tuple[Any, ...]) -> int:
    """Return the address of `function` compiled for `signature`, compiling it on a cache miss.

    Raises:
        RuntimeError: If `function` is defined outside `SOURCE_PACKAGES`, where edits would not invalidate the cache.
    """
    if not any(function.__module__.startswith(f"{package.__name__}.") for package in SOURCE_PACKAGES):
        raise RuntimeError(
            f"Kernel {function.__name__} is defined in module {function.__module__}, which the kernel cache key does "
            f"not cover. Move it into {kernels.__name__}."
        )
    digest = hashlib.sha256(repr((function.__module__, signature)).encode()).hexdigest()
    symbol = f"{function.__name__}_{digest[:20]}"
    with _load_lock:
        object_code = _read_object_code(get_kernel_cache_directory() / symbol)
        if not object_code:
            object_code = _compile_and_store(function, signature, symbol)
        engine = _get_execution_engine()
        engine.add_object_file(llvm.ObjectFileRef.from_data(object_code))
        engine.finalize_object()
        return int(engine.get_function_address(symbol))


@functools.cache
def get_kernel_cache_directory() -> Path:
    """Return the directory of this process's cache key."""
    return get_cache_directory() / "kernels" / compute_cache_key()


def compute_cache_key() -> str:
    """Hash the inputs of code generation: the target CPU, the compiler and its settings, and `SOURCE_PACKAGES`."""
    source_files = _find_numba_version_files()
    if _NUMBA_CONFIG_FILE.is_file():
        source_files.append(_NUMBA_CONFIG_FILE)
    for package in SOURCE_PACKAGES:
        source_files += _find_source_files(package)
    cpu = target.TRIPLE, target.CPU_NAME, target.CPU_FEATURES
    numba_settings = sorted((name, value) for name, value in os.environ.items() if name.startswith("NUMBA_"))
    key = hashlib.sha256(repr((cpu, llvmlite.__version__, numba_settings)).encode())
    for source_file in source_files:
        key.update(source_file.read_bytes())
    return key.hexdigest()[:16]


def _find_source_files(package: ModuleType) -> list[Path]:
    source_files = sorted(path for directory in package.__path__ for path in Path(directory).rglob("*.py"))
    if not source_files:
        raise RuntimeError(
            f"Cannot compute the kernel cache key: package {package.__name__} has no .py files in "
            f"{list(package.__path__)}. Reinstall mlcli with its source files."
        )
    return source_files


def _find_numba_version_files() -> list[Path]:
    """Return the files that identify the installed Numba. Importing it or `importlib.metadata` would be slow."""
    spec = importlib.util.find_spec("numba")
    if spec is None or spec.origin is None:
        raise ImportError("Numba is not installed")
    init_file = Path(spec.origin)
    version_file = init_file.with_name("_version.py")
    return [init_file, version_file] if version_file.exists() else [init_file]


@functools.cache
def _get_execution_engine() -> llvm.ExecutionEngine:
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), target.create_target_machine())


def _read_object_code(path: Path) -> bytes | None:
    """Return the cached object file, or None if it is missing or corrupt."""
    try:
        content = path.read_bytes()
    except OSError:
        return None
    checksum = content[:_CHECKSUM_SIZE]
    object_code = content[_CHECKSUM_SIZE:]
    return object_code if _compute_checksum(path.name, object_code) == checksum else None


def _compute_checksum(symbol: str, object_code: bytes) -> bytes:
    """Hash the symbol too, so that another kernel's file under this name is rejected."""
    return hashlib.sha256(symbol.encode() + object_code).digest()


def _compile_and_store(function: Callable[..., None], signature: tuple[Any, ...], symbol: str) -> bytes:
    from mlcli.backends.cpu.jit.compiler import compile_to_object  # imports Numba

    directory = get_kernel_cache_directory()
    _log_once(logging.INFO, f"Compiling kernels for this CPU. Later runs load them from {directory.parent}")
    object_code = compile_to_object(function, signature, symbol)
    try:
        directory.mkdir(parents=True, exist_ok=True)
        write_atomically(directory / symbol, _compute_checksum(symbol, object_code) + object_code)
    except OSError as error:
        hint = "Set MLCLI_CACHE to a writable directory."
        _log_once(logging.WARNING, f"Kernels cannot be cached in {directory.parent} ({error.strerror}). {hint}")
    return object_code
