"""The weight gradient of a convolution that max pooling follows, from the argmax pixels alone:

    dweight[f, :] += Σ_w dy[w, f] · patches[w, argmax_indices[w, f], :]

for each pooling window w and filter f. The other pixels of a window have no gradient, so 2 × 2 pooling leaves a quarter
of the multiplications. Filters select different patches, so the loops are vectorized along the patch.
"""

from dataclasses import dataclass

from mlcli.backends.cpu.jit.kernel import Kernel
from mlcli.backends.cpu.jit.language import Pointer, Specialization
from mlcli.backends.cpu.jit.target import LANES
from mlcli.backends.cpu.kernels.prefetcher import create_prefetcher, run_prefetch_point
from mlcli.backends.cpu.kernels.simd import add, allocate_zeros, load, load_invariant, multiply_add, splat, store

L1_BLOCK_FLOATS = 5 * 1024  # the patches of one block of pooling windows, which every filter reads


@dataclass(frozen=True)
class SparseGradientSpec(Specialization):
    """Registers hold `filter_count` × `vector_count` vectors of dweight."""

    filter_count: int
    vector_count: int
    patch_length: int  # padded to a multiple of vector_count · LANES
    pool_size: int  # pixels per pooling window
    run_count: int = 1  # in x, a patch consists of `run_count` contiguous runs of `run_length` elements
    run_length: int = 1

    @property
    def accumulator_count(self) -> int:
        return self.filter_count * self.vector_count

    @property
    def block_window_count(self) -> int:
        return L1_BLOCK_FLOATS // (self.pool_size * self.patch_length)


@Kernel
def accumulate_sparse_gradient(
    spec: SparseGradientSpec,
    x: Pointer, pixel_offsets: Pointer, run_offsets: Pointer, patches: Pointer,
    dy: Pointer, argmax_indices: Pointer, dweight: Pointer,
    window_count: int, channels: int,
    prefetch_addresses: Pointer, prefetch_count: int,
) -> None:  # fmt: skip
    """Add to `dweight` (channels, patch_length), one block of windows at a time.

    `pixel_offsets` (window_count, pool_size) locates the patches in `x`. `dy` and `argmax_indices` are
    (window_count, channels). `patches` is scratch memory of `L1_BLOCK_FLOATS` and one more vector.
    """
    block_count = (window_count + spec.block_window_count - 1) // spec.block_window_count
    tile_count = channels * spec.patch_length // (spec.accumulator_count * LANES)
    prefetcher = create_prefetcher(prefetch_addresses, prefetch_count, block_count * tile_count)
    for block in range(block_count):
        start = window_count * block // block_count
        block_length = window_count * (block + 1) // block_count - start

        # im2col. A full store is faster than a masked one, and the next run overwrites its excess.
        for pixel in range(block_length * spec.pool_size):
            source = x + load_invariant(pixel_offsets, start * spec.pool_size + pixel)
            for run in range(spec.run_count):
                for j in range(0, spec.run_length, LANES):
                    vector = load(source + (load_invariant(run_offsets, run) + j), spec.run_length - j)
                    store(patches + (pixel * spec.patch_length + run * spec.run_length + j), vector, LANES)

        for first_filter in range(0, channels, spec.filter_count):
            for column in range(0, spec.patch_length, spec.vector_count * LANES):
                run_prefetch_point(prefetcher)
                accumulators = allocate_zeros(spec)  # (filter_count, vector_count, LANES)
                for window in range(block_length):
                    window_patches = patches + (window * spec.pool_size * spec.patch_length + column)
                    for f in range(spec.filter_count):
                        index = (start + window) * channels + first_filter + f
                        patch = window_patches + argmax_indices[index] * spec.patch_length
                        gradient = splat(dy[index])
                        for j in range(spec.vector_count):
                            accumulator = accumulators + (f * spec.vector_count + j) * LANES
                            updated = multiply_add(gradient, load(patch + j * LANES, LANES), load(accumulator, LANES))
                            store(accumulator, updated, LANES)
                for f in range(spec.filter_count):
                    for j in range(spec.vector_count):
                        total = dweight + ((first_filter + f) * spec.patch_length + column + j * LANES)
                        accumulator = accumulators + (f * spec.vector_count + j) * LANES
                        store(total, add(load(total, LANES), load(accumulator, LANES)), LANES)
