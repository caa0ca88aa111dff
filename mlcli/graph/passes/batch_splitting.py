"""Splitting a batch of large images in evaluation mode, so that each layer's output is still in cache for the next."""

import math
from collections.abc import Sequence

from mlcli.graph.ir import Graph
from mlcli.layers.base import ValueId
from mlcli.utils.shapes import Array

_MIN_BATCH_SIZE = 8  # in smaller batches, reading the weights dominates
_CACHE_FLOATS = 8 << 20  # 32 MiB, the size of a typical last-level cache


def compute_max_batch_size(graph: Graph) -> int:
    """Return the largest power of two for which the largest batch of images in `graph` fits the cache."""
    image_floats = max((math.prod(shape[1:]) for shape in graph.shapes if len(shape) == 4), default=1)
    sample_count = max(_CACHE_FLOATS // image_floats, _MIN_BATCH_SIZE)
    return 1 << (sample_count.bit_length() - 1)


def split_batch(
    graph: Graph, targets: Sequence[ValueId], arrays: Sequence[Array], max_batch_size: int
) -> list[Sequence[Array]]:
    """Return the `arrays` of each micro-batch. The batch stays whole if splitting it would change `targets`."""
    sample_counts = {len(array) if array.ndim else 0 for array in arrays}
    sample_count = max(sample_counts, default=0)
    if sample_count <= max_batch_size or len(sample_counts) > 1 or not graph.has_independent_samples(targets):
        return [arrays]
    starts = range(0, sample_count, max_batch_size)
    return [[array[start : start + max_batch_size] for array in arrays] for start in starts]
