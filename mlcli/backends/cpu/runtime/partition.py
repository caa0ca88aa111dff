"""Partitioning of index ranges among threads and into cache blocks. A range is a slice with explicit bounds."""

import itertools
import math


def partition_range(count: int, max_chunk_count: int, alignment: int = 1) -> list[slice]:
    """Split `range(count)` into at most `max_chunk_count` balanced chunks that start at multiples of `alignment`."""
    unit_count = math.ceil(count / alignment)
    chunk_count = max(1, min(max_chunk_count, unit_count))
    bounds = [min(count, math.ceil(unit_count * index / chunk_count) * alignment) for index in range(chunk_count + 1)]
    return [slice(start, stop) for start, stop in itertools.pairwise(bounds)]


def split_into_blocks(span: slice, block_size: int, alignment: int = 1) -> list[slice]:
    """Split `span` into the fewest balanced blocks of at most `block_size`, which `alignment` may round up."""
    count = get_length(span)
    block_count = math.ceil(count / max(block_size, 1))
    return [
        slice(span.start + block.start, span.start + block.stop)
        for block in partition_range(count, block_count, alignment)
    ]


def get_length(span: slice) -> int:
    return int(span.stop - span.start)
