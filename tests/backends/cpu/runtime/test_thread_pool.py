import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlcli import Model
from mlcli.backends.codegen.tracer import trace_function
from mlcli.backends.cpu.ops.elementwise import plan_map
from mlcli.backends.cpu.runtime import thread_pool
from mlcli.backends.cpu.runtime.capture import CapturedFunction
from mlcli.backends.cpu.runtime.partition import partition_range
from mlcli.backends.cpu.runtime.runtime import CpuRuntime
from mlcli.backends.cpu.runtime.thread_pool import ThreadPool
from tests.backends.cpu.helpers import run_python

FORK_SCRIPT = """
import os, numpy as np, mlcli
model = mlcli.Sequential([{"dense": 300}], threads=2).compile()
x = np.ones((200, 300))
model.train_step(x, np.zeros(200))
child_pid = os.fork()
os.write(1, b"%r\\n" % model.train_step(x, np.zeros(200)))
if child_pid:
    os.wait()
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="requires fork")
def test_forked_child_computes_same_loss_as_parent():
    first_loss, second_loss = run_python("-c", FORK_SCRIPT).stdout.split()
    assert first_loss == second_loss


def capture_counting_phases(runtime, chunk_counts):
    """Capture phases that each reverse and increment the rows of a matrix, and count the visits of each row.

    A chunk that runs twice, never, or before the previous phase has ended changes the result.
    """
    row_count = max(chunk_counts)
    matrices = np.zeros((2, row_count, 64), np.float32)
    visit_counts = np.zeros((row_count, 1), np.float32)
    increment = trace_function(lambda value: value + 1, ["float32"])

    def run_phases():
        for phase_index, chunk_count in enumerate(chunk_counts):
            source = matrices[phase_index % 2, ::-1]
            target = matrices[1 - phase_index % 2]
            runtime.run(
                *(
                    plan_map(increment, [source[rows]], [target[rows]])
                    + plan_map(increment, [visit_counts[rows]], [visit_counts[rows]])
                    for rows in partition_range(row_count, chunk_count)
                )
            )

    return CapturedFunction(runtime, run_phases), matrices[0], visit_counts


@given(st.integers(1, 16), st.lists(st.integers(1, 40), min_size=1, max_size=6))
def test_every_chunk_runs_once_and_after_the_previous_phase(thread_count, chunk_counts):
    chunk_counts = 2 * chunk_counts  # an even number of phases ends in the matrix where it began
    replay, matrix, visit_counts = capture_counting_phases(CpuRuntime(thread_count), chunk_counts)
    for _ in range(50):
        replay()
    assert (matrix == 50 * len(chunk_counts)).all()
    assert (visit_counts == 50 * len(chunk_counts)).all()


def train_model(thread_count):
    """Return the weights after a few steps of a model with split reductions, convolutions and a recurrent loop."""
    layers = [{"conv2d": 16}, "batchnorm", {"reshape": [-1, 56]}, {"lstm": 48}, "flatten", {"dense": 10}]
    model = Model.from_config({"input": [3, 16, 16], "layers": layers}, threads=thread_count).compile()
    rng = np.random.default_rng(0)
    for _ in range(10):
        model.train_step(rng.standard_normal((48, 3, 16, 16)), rng.integers(0, 10, 48))
    return model.state_dict()


@pytest.mark.parametrize("thread_count", [2, 7])
def test_weights_are_bit_identical_if_the_workers_never_run(thread_count, monkeypatch):
    monkeypatch.setattr("mlcli.backends.cpu.runtime.runtime._MIN_CYCLES_PER_EXTRA_CHUNK", 1)
    expected = train_model(thread_count)
    pool = ThreadPool()
    monkeypatch.setattr(pool, "_wake_workers", lambda _worker_count: None)
    monkeypatch.setattr(thread_pool, "get_thread_pool", lambda: pool)
    np.testing.assert_equal(train_model(thread_count), expected)
