"""Counter-based random numbers: a pure function of (seed, step, layer, sample, position).

Without a generator state, a dropout mask need not be stored for the backward pass, and it is the same on every backend
and for any number of threads or workers.
"""

import math
import zlib

import numpy as np

from mlcli.backends import Backend
from mlcli.utils.shapes import Array, get_memory_order, view_in_order


def hash32(value: Array) -> Array:
    """Apply MurmurHash3's finalizer: a bijection on uint32 in which each input bit flips about half the output bits."""
    value = (value ^ (value >> 16)) * 0x85EBCA6B
    value = (value ^ (value >> 13)) * 0xC2B2AE35
    return value ^ (value >> 16)


def draw_uniform(sample_key: Array, position_hash: Array) -> Array:
    """Compute uniform numbers in [0, 1) with 24 random bits, elementwise from `CounterRng.get_operands`."""
    return (hash32(sample_key ^ position_hash) >> 8) * 2.0**-24


def _compute_sample_key(step_key: Array, first_sample_index: Array, row_counter: Array) -> Array:
    return hash32(step_key ^ hash32(first_sample_index + row_counter))


class CounterRng:
    """The counters from which all layers of a network derive their random numbers.

    They are stored in persistent arrays, so that a captured function reads the current values when it is replayed.

    Attributes:
        step: The number of `advance_step` calls so far. Resuming a run sets it.
    """

    def __init__(self, ops: Backend, seed: int) -> None:
        self._ops = ops
        self._seed = seed
        self._step_key = ops.persistent((1,), np.uint32)
        self._first_sample_index = ops.persistent((1,), np.uint32)
        self.step = 0

    @property
    def seed_and_step(self) -> tuple[int, int]:
        """The seed for the other random numbers of the next step, such as those of data augmentation."""
        return self._seed, self.step

    def advance_step(self) -> None:
        self.step += 1
        step_key = zlib.crc32(b"%d %d" % (self._seed, self.step))
        self._ops.write(self._step_key, np.uint32(step_key))

    def set_first_sample_index(self, sample_index: int) -> None:
        """Set the index, within the full batch, of the first row of this worker's shard."""
        self._first_sample_index[0] = sample_index

    def get_operands(self, layer_path: str, like: Array) -> tuple[Array, Array]:
        """Return a key for each sample and a hash of each position in a sample. Both broadcast to `like.shape`."""
        ops = self._ops
        batch_size, *sample_shape = like.shape or (1,)

        layer_offset = np.uint32(zlib.crc32(layer_path.encode()))
        row_counters = ops.constant(np.arange(batch_size, dtype=np.uint32) + layer_offset)
        sample_keys = ops.map(_compute_sample_key, self._step_key, self._first_sample_index, row_counters)
        sample_keys = sample_keys.reshape(like.shape[:1] + (1,) * (like.ndim - 1))

        # The hashes depend on the logical position, but are stored in the memory order of `like`.
        shape = (1, *sample_shape)
        position_count = math.prod(shape)
        position_hashes = view_in_order(np.empty(position_count, np.uint32), shape, get_memory_order(like) or None)
        position_hashes[...] = hash32(np.arange(position_count, dtype=np.uint32)).reshape(shape)
        if like.ndim == 0:
            position_hashes = position_hashes.reshape(())
        return sample_keys, ops.constant(position_hashes)
