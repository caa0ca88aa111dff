"""Backends execute the operations of `base.Backend`: plain NumPy, compiled CPU kernels, or a CUDA GPU."""

import logging

from mlcli.backends.base import Backend
from mlcli.backends.numpy.backend import NumpyBackend
from mlcli.backends.threads import resolve_thread_count
from mlcli.errors import InputError

__all__ = ["DEVICES", "Backend", "NumpyBackend", "open_backend"]

DEVICES = ("cpu", "numpy", "cuda")

logger = logging.getLogger(__name__)


def open_backend(device: str = "cpu", threads: int | None = None) -> Backend:
    """Create the backend for `device`. "cpu" falls back to NumPy, with a warning, if Numba cannot be loaded."""
    if device not in DEVICES:
        raise InputError(f"Unknown device '{device}'. Choose from: {', '.join(DEVICES)}.")
    thread_count = resolve_thread_count(threads)
    if device == "cuda":
        from mlcli.backends.cuda.backend import CudaBackend

        return CudaBackend(thread_count)
    if device == "cpu":
        try:
            from mlcli.backends.cpu.backend import CpuBackend

            return CpuBackend(thread_count)
        except (ImportError, OSError) as error:
            logger.warning("Numba cannot be loaded (%s). Falling back to the slower NumPy backend.", error)
    return NumpyBackend(threads=thread_count)
