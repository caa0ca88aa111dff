import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlcli.cli.ui.training import format_slowdown_warning
from mlcli.distributed.load_balancer import LoadBalancer, normalize_shares, partition_rows
from mlcli.training.state import WorkerStats


def count_rows(row_count, shares):
    return [row_slice.stop - row_slice.start for row_slice in partition_rows(row_count, shares)]


@given(st.integers(1, 700), st.lists(st.floats(0.001, 100), min_size=1, max_size=70), st.integers(1, 2))
def test_every_row_is_assigned_to_exactly_one_rank(row_count, weights, min_rows):
    all_rows = range(row_count)
    shards = [all_rows[row_slice] for row_slice in partition_rows(row_count, normalize_shares(weights), min_rows)]
    assert [row for shard in shards for row in shard] == list(all_rows)
    nonempty_shards = [shard for shard in shards if shard]
    assert all(len(shard) >= min(min_rows, row_count) for shard in nonempty_shards)
    assert len(nonempty_shards) == min(len(weights), max(1, row_count // min_rows))


@pytest.mark.parametrize(
    ("row_count", "weights", "expected_counts"),
    [(64, (3, 1), [48, 16]), (10, (1, 1, 1), [4, 3, 3]), (2, (1, 5, 3), [0, 1, 1]), (5, (100, 1, 1), [3, 1, 1])],
)
def test_row_counts_are_proportional_to_shares(row_count, weights, expected_counts):
    assert count_rows(row_count, normalize_shares(weights)) == expected_counts


def test_rebalancing_converges_to_equal_step_times():
    batch_size = 600

    def simulate_step_times(shares):
        """The second worker is half as fast, and each has a fixed cost of 30 rows per step."""
        first_count, second_count = count_rows(batch_size, shares)
        return [first_count + 30, 2 * (second_count + 30)]

    balancer = LoadBalancer(batch_size)
    history = [(0.5, 0.5)]
    for _ in range(20):
        shares = history[-1]
        step_times = simulate_step_times(shares)
        throughputs = [batch_size * share / step_time for share, step_time in zip(shares, step_times, strict=True)]
        history.append(balancer.rebalance(shares, throughputs))

    optimal_step_time = 440  # with 410 and 190 rows
    assert max(simulate_step_times(history[-1])) < 1.1 * optimal_step_time
    assert len(set(history)) <= 3


def test_jitter_and_a_single_stall_do_not_change_shares():
    balancer = LoadBalancer(600)
    for throughputs in [(100, 104), (103, 97), (100, 20), (100, 100), (98, 102)]:
        assert balancer.rebalance((0.5, 0.5), throughputs) == (0.5, 0.5)


def test_slowdown_warning_names_the_host_that_would_be_faster_alone():
    def create_worker_stats(wait_time):
        return [WorkerStats("a", 0.7, 0.007, wait_time, 0.010), WorkerStats("b", 0.3, 0.007, wait_time, None)]

    warning = format_slowdown_warning(create_worker_stats(wait_time=0.005))
    assert "takes 10 ms on a alone and 12 ms on all workers" in warning
    assert format_slowdown_warning(create_worker_stats(wait_time=0.001)) is None
