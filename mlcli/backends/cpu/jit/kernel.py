"""The `@Kernel` decorator, and the calls that it creates. It does not import Numba, so cached kernels load quickly."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from mlcli.backends.cpu.jit import cache
from mlcli.backends.cpu.jit.language import Specialization

# A command is an encoded kernel call: the kernel's address and up to 21 arguments, as int64 values.
COMMAND_LENGTH = 22


class KernelCall(NamedTuple):
    """A kernel with bound arguments, ready for `CpuRuntime.run`.

    Attributes:
        command: The kernel's address and its packed arguments, zero-padded to `COMMAND_LENGTH`.
        arrays: The arrays that `command` points into, which must stay alive until it has run.
        pointer_indices: The indices in `command` of the pointer arguments.
        address_tables: Each int64 argument that holds operands' addresses, with the indices of those addresses.
        prefetch_cycles: The estimated duration over which the call can issue prefetches; 0 if its kernel cannot.
    """

    command: list[int]
    arrays: list[np.ndarray]
    pointer_indices: list[int]
    address_tables: list[tuple[np.ndarray, range]]
    prefetch_cycles: int = 0

    def declare_indirect_arrays(self, arrays: Sequence[np.ndarray], table_index: int, address_indices: range) -> None:
        """Declare that the table `self.arrays[table_index]` points into `arrays`, so that a loop can advance it."""
        self.arrays.extend(arrays)
        self.address_tables.append((self.arrays[table_index], address_indices))

    def advance_pointer(self, argument_index: int, byte_offset: int) -> None:
        """Add `byte_offset` to the pointer argument at `argument_index`."""
        self.command[1 + argument_index] += byte_offset

    def set_prefetch_addresses(self, addresses: np.ndarray) -> None:
        """Bind the last two arguments of a kernel that prefetches: an int64 table of addresses, and its length."""
        table_index = self.pointer_indices[-1]
        self.command[table_index : table_index + 2] = addresses.ctypes.data, len(addresses)
        self.arrays.append(addresses)


class Kernel:
    """Decorator for a function that Numba compiles. Calling the kernel does not run it, but returns a `KernelCall`.

    Each argument is an array (passed as a `Pointer`), an integer or a `Specialization`. Pass floats in an array.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = function
        self._addresses: dict[tuple[Any, ...], int] = {}

    def __call__(self, *arguments: Any) -> KernelCall:
        packed_arguments = []
        arrays = []
        pointer_indices = []
        signature: list[Any] = []
        for argument in arguments:
            if isinstance(argument, np.ndarray):
                arrays.append(argument)
                packed_arguments.append(argument.ctypes.data)
                pointer_indices.append(len(packed_arguments))
                signature.append(argument.dtype)
            elif isinstance(argument, Specialization):
                packed_arguments.append(0)  # a placeholder: the value is compiled in
                signature.append(argument)
            else:
                packed_arguments.append(argument)
                signature.append(None)
        padding = [0] * (COMMAND_LENGTH - 1 - len(packed_arguments))
        command = [self.get_address(*signature), *packed_arguments, *padding]
        return KernelCall(command, arrays, pointer_indices, address_tables=[])

    def get_address(self, *signature: np.dtype | Specialization | None) -> int:
        """Return the address of the machine code. In `signature`, a dtype denotes a pointer and None an int64."""
        address = self._addresses.get(signature)
        if address is None:
            address = cache.load_kernel(self.function, signature)
            self._addresses[signature] = address
        return address
