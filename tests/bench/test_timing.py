import pytest

from mlcli.bench.timing import measure_after_warmup, measure_median_seconds


@pytest.fixture
def create_timed_function(fake_clock):
    """Return a factory of functions whose successive calls take the given seconds, and which fail on any extra call."""
    fake_clock.tick_seconds = 0

    def create(*durations):
        remaining_durations = iter(durations)

        def advance_clock():
            fake_clock.now += next(remaining_durations)

        return advance_clock

    return create


def test_calls_stop_before_exceeding_the_budget(create_timed_function):
    assert measure_median_seconds(create_timed_function(1, 2, 4), budget_seconds=10) == 2


def test_zero_budget_times_one_call(create_timed_function):
    assert measure_median_seconds(create_timed_function(3), budget_seconds=0) == 3


def test_warmup_call_is_not_timed(create_timed_function):
    assert measure_after_warmup(create_timed_function(100, 3), budget_seconds=0) == 3
