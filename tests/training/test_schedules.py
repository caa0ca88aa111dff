import math

import pytest

from mlcli.training.schedules import Schedule


@pytest.mark.parametrize("kind", Schedule.registry)
@pytest.mark.parametrize("total_steps", [1, 2, 3, 10])
def test_factor_stays_between_zero_and_one_on_short_runs(kind, total_steps):
    schedule = Schedule.from_spec(kind)
    assert all(0 <= schedule.compute_factor(step, total_steps, 1) <= 1 for step in range(total_steps))


def test_growing_schedule_does_not_overflow():
    assert math.isfinite(Schedule.from_spec({"exponential": {"gamma": 10}}).compute_factor(999, 1000, 1))
