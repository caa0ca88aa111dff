import itertools

from hypothesis import given
from hypothesis import strategies as st

from mlcli.backends.allocator import FirstFitAllocator


@given(st.lists(st.tuples(st.integers(1, 300), st.none() | st.integers(0, 50)), max_size=50))
def test_live_allocations_never_overlap(requests):
    allocator = FirstFitAllocator(bytearray, min_block_size=256, growth=0.5)
    live = []
    for size, release_index in requests:
        allocation = allocator.allocate(size)
        assert allocation.offset + size <= len(allocation.block)
        live.append((allocation, size))
        for (first, first_size), (second, second_size) in itertools.combinations(live, 2):
            is_disjoint = first.offset + first_size <= second.offset or second.offset + second_size <= first.offset
            assert first.block is not second.block or is_disjoint
        if release_index is not None:
            released, _ = live.pop(release_index % len(live))
            released.release()


def test_adjacent_free_ranges_are_coalesced():
    allocator = FirstFitAllocator(bytearray, min_block_size=100, growth=0)
    allocations = [allocator.allocate(size) for size in (30, 30, 40)]
    allocations[1].release()
    allocations[0].release()
    reused = allocator.allocate(60)
    assert reused.block is allocations[0].block
    assert reused.offset == 0


def test_release_after_release_all_is_ignored():
    allocator = FirstFitAllocator(bytearray, min_block_size=100, growth=0)
    stale = allocator.allocate(100)
    allocator.release_all()
    assert allocator.allocate(100).block is stale.block
    stale.release()
    assert allocator.allocate(100).block is not stale.block
