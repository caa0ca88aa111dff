"""Memory planning for the temporaries of a captured function.

During capture, a range is released as soon as Python drops the last view of it, and a later temporary reuses it.
A replay accesses memory in the same order, so it allocates nothing and has the same peak.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple


class Allocation[Block](NamedTuple):
    block: Block
    offset: int  # bytes
    release: Callable[[], None]


class _Range(NamedTuple):
    block_index: int
    start: int
    stop: int


class FirstFitAllocator[Block]:
    """Sub-allocates from large blocks, which it never frees.

    Args:
        allocate_block: Returns a new block of the given number of bytes.
        min_block_size: The minimum size of a block, in bytes.
        growth: The minimum size of a new block, as a fraction of the total size of the existing ones.
    """

    def __init__(self, allocate_block: Callable[[int], Block], min_block_size: int, growth: float) -> None:
        self._allocate_block = allocate_block
        self._min_block_size = min_block_size
        self._growth = growth
        self._blocks: list[Block] = []
        self._block_sizes: list[int] = []
        self._free_list: list[_Range] = []  # finalizers append to it at any time, so it is mutated only in place

    def allocate(self, size: int) -> Allocation[Block]:
        """Take `size` bytes from the first free range that is large enough."""
        free_ranges = self._pop_coalesced_ranges()
        chosen = next((free for free in free_ranges if free.stop - free.start >= size), None)
        self._free_list.extend(free for free in free_ranges if free is not chosen)
        if chosen is None:
            chosen = self._add_block(size)
        allocated = chosen._replace(stop=chosen.start + size)
        self._free_list.append(chosen._replace(start=allocated.stop))
        release = functools.partial(self._free_list.append, allocated)
        return Allocation(self._blocks[allocated.block_index], allocated.start, release)

    def release_all(self) -> None:
        """Mark every block as free. Outstanding allocations then release into the discarded free list."""
        self._free_list = [_Range(index, 0, size) for index, size in enumerate(self._block_sizes)]

    def _add_block(self, min_size: int) -> _Range:
        size = max(self._min_block_size, min_size, int(self._growth * sum(self._block_sizes)))
        self._blocks.append(self._allocate_block(size))
        self._block_sizes.append(size)
        return _Range(len(self._blocks) - 1, 0, size)

    def _pop_coalesced_ranges(self) -> list[_Range]:
        """Empty the free list, and return its non-empty ranges in address order with adjacent ones merged."""
        free_ranges = [self._free_list.pop() for _ in range(len(self._free_list))]
        coalesced: list[_Range] = []
        for free in sorted(free_ranges):
            if coalesced and (coalesced[-1].block_index, coalesced[-1].stop) == (free.block_index, free.start):
                coalesced[-1] = coalesced[-1]._replace(stop=free.stop)
            elif free.start < free.stop:
                coalesced.append(free)
        return coalesced


class Lease[Memory]:
    """The owner of an array's memory: calls `release` when the last view of the array is garbage collected."""

    def __init__(self, memory: Memory, release: Callable[[], None]) -> None:
        self.memory = memory
        self._release = release

    def __del__(self) -> None:
        self._release()
