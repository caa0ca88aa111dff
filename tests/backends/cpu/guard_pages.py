"""Buffers next to an inaccessible page, so that a kernel's out-of-bounds access crashes the process.

Only one end of a buffer can be aligned with a page boundary, so tests run once for each of `GUARD_SIDES`.
"""

import contextlib
import ctypes
import functools
import math
import mmap
import sys

import numpy as np
import pytest

from mlcli.backends.cpu import backend
from mlcli.backends.cpu.jit.kernel import Kernel
from mlcli.backends.cpu.kernels.loop import run_loop_steps
from mlcli.backends.cpu.runtime import arena, runtime

GUARD_SIDES = ("after", "before")

_PAGE_NOACCESS = 1  # Windows
_PROT_NONE = 0  # POSIX


@contextlib.contextmanager
def use_guard_pages(side):
    """Give each array, scratch buffer and offset table of the CPU backend its own guard page on `side`."""
    allocate = functools.partial(_allocate_guarded, side=side)
    bind_arguments = Kernel.__call__

    @functools.cache
    def copy_to_guarded_buffer(content):
        buffer = allocate(len(content))
        buffer[:] = np.frombuffer(content, np.uint8)
        return buffer

    def guard_offset_table(argument):
        if not (isinstance(argument, np.ndarray) and argument.dtype == np.int64):
            return argument
        allocation = arena.get_memory_owner(argument)  # includes the padding entries that the kernel may read
        byte_offset = argument.ctypes.data - allocation.ctypes.data
        return copy_to_guarded_buffer(allocation.tobytes())[byte_offset:].view(np.int64)

    def bind_guarded_arguments(kernel, *arguments):
        if kernel is run_loop_steps:  # its tables refer to each other by address, so they cannot be copied
            return bind_arguments(kernel, *arguments)
        return bind_arguments(kernel, *map(guard_offset_table, arguments))

    with pytest.MonkeyPatch.context() as patch:
        for module in (arena, runtime, backend):
            patch.setattr(module, "allocate_aligned", allocate)
        patch.setattr(arena.Arena, "allocate", staticmethod(allocate))
        patch.setattr(Kernel, "__call__", bind_guarded_arguments)
        yield


def _allocate_guarded(byte_count, side):
    """The buffer is filled with float NaNs, which propagate to any result that reads uninitialized memory."""
    usable_bytes = math.ceil(byte_count / mmap.PAGESIZE) * mmap.PAGESIZE
    mapping = np.frombuffer(mmap.mmap(-1, usable_bytes + mmap.PAGESIZE), np.uint8)
    mapping[:] = 0xFF
    if side == "after":
        guard_offset = usable_bytes
        start = usable_bytes - byte_count
    else:
        guard_offset = 0
        start = mmap.PAGESIZE
    _protect_page(mapping.ctypes.data + guard_offset)
    return mapping[start : start + byte_count]


def _protect_page(address):
    page = ctypes.c_void_p(address)
    size = ctypes.c_size_t(mmap.PAGESIZE)
    if sys.platform == "win32":
        assert ctypes.windll.kernel32.VirtualProtect(page, size, _PAGE_NOACCESS, ctypes.byref(ctypes.c_ulong()))
    else:
        assert ctypes.CDLL(None).mprotect(page, size, _PROT_NONE) == 0
