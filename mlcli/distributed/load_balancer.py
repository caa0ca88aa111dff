"""Dividing a batch among workers. A worker's *share* is its fraction of the rows of each batch."""

import functools
import itertools
from collections.abc import Sequence

# New shares must predict this speedup: each worker has to capture its step again, and the rounding changes.
_MIN_SPEEDUP = 1.1
_MIN_SHARE = 1e-4


def normalize_shares(weights: Sequence[float]) -> tuple[float, ...]:
    """Scale `weights` to sum to 1, rounded to four decimals so that they are readable in run.json."""
    total = sum(weights)
    return tuple(max(round(weight / total, 4), _MIN_SHARE) for weight in weights)


@functools.lru_cache(maxsize=256)
def partition_rows(row_count: int, shares: tuple[float, ...], min_rows: int = 1) -> list[slice]:
    """Split `range(row_count)` into one contiguous slice per rank, in proportion to `shares`.

    Each rank gets at least `min_rows` rows. If there are too few for that, the ranks with the smallest shares get an
    empty slice. Rounding uses the largest remainder method.
    """
    all_ranks = range(len(shares))
    max_active_count = max(1, row_count // min_rows)
    active_ranks = sorted(all_ranks, key=lambda rank: -shares[rank])[:max_active_count]
    active_share = sum(shares[rank] for rank in active_ranks)
    exact_counts = {rank: row_count * shares[rank] / active_share for rank in active_ranks}

    counts = [0] * len(shares)
    for rank in active_ranks:
        counts[rank] = max(min_rows, int(exact_counts[rank]))
    while sum(counts) < row_count:
        rank_with_largest_remainder = max(active_ranks, key=lambda rank: exact_counts[rank] - counts[rank])
        counts[rank_with_largest_remainder] += 1
    while sum(counts) > row_count:  # rounding up to `min_rows` can overshoot
        rank_with_most_rows = max(active_ranks, key=lambda rank: counts[rank])
        counts[rank_with_most_rows] -= 1

    offsets = itertools.accumulate(counts, initial=0)
    return [slice(start, stop) for start, stop in itertools.pairwise(offsets)]


class LoadBalancer:
    """Makes the shares proportional to the workers' measured throughput.

    A step also has fixed costs that do not depend on the share, but repeated rebalancing still converges to equal step
    times.
    """

    def __init__(self, batch_size: int, min_rows: int = 1) -> None:
        self._batch_size = batch_size
        self._min_rows = min_rows
        self._previous_throughputs: Sequence[float] | None = None

    def rebalance(self, shares: tuple[float, ...], throughputs: Sequence[float]) -> tuple[float, ...]:
        """Return new shares if two consecutive measurements both predict a speedup, and otherwise `shares`.

        Args:
            shares: The current share of each rank.
            throughputs: The rows per second of each rank since the previous call.
        """
        previous_throughputs = self._previous_throughputs
        self._previous_throughputs = throughputs
        if previous_throughputs is None or 0 in previous_throughputs or 0 in throughputs:
            return shares

        summed_throughputs = [old + new for old, new in zip(previous_throughputs, throughputs, strict=True)]
        new_shares = normalize_shares(summed_throughputs)
        for measurement in (previous_throughputs, throughputs):
            current_time = self._estimate_step_time(shares, measurement)
            new_time = self._estimate_step_time(new_shares, measurement)
            if current_time < _MIN_SPEEDUP * new_time:
                return shares
        self._previous_throughputs = None
        return new_shares

    def _estimate_step_time(self, shares: tuple[float, ...], throughputs: Sequence[float]) -> float:
        row_slices = partition_rows(self._batch_size, shares, self._min_rows)
        row_counts = [row_slice.stop - row_slice.start for row_slice in row_slices]
        return max(row_count / throughput for row_count, throughput in zip(row_counts, throughputs, strict=True))
