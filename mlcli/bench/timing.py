"""Measuring the wall-clock time of a function."""

import statistics
import time
from collections.abc import Callable

from mlcli.backends import Backend

# The pause between two methods, in which the worker threads of the first stop spinning.
COOLDOWN_SECONDS = 0.2


def measure_median_seconds(function: Callable[[], object], budget_seconds: float) -> float:
    """Return the median time of as many calls as fit in `budget_seconds`, and at least one. There is no warmup."""
    durations: list[float] = []
    deadline = time.perf_counter() + budget_seconds
    while not durations or time.perf_counter() + durations[-1] < deadline:
        start = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start)
    return statistics.median(durations)


def measure_after_warmup(function: Callable[[], object], budget_seconds: float) -> float:
    """Like `measure_median_seconds`, but after one untimed call, which may compile kernels and plan memory."""
    function()
    return measure_median_seconds(function, budget_seconds)


def make_synchronous[Result](function: Callable[[], Result], ops: Backend) -> Callable[[], Result]:
    """Wrap `function` so that it waits for the backend. On a GPU it would otherwise only enqueue its kernels."""

    def run_and_wait() -> Result:
        result = function()
        ops.synchronize()
        return result

    return run_and_wait
