"""Every layer runs between guard pages, and the guard pages catch an access that is out of bounds by one element."""

import signal
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlcli.backends import open_backend
from mlcli.inspection.gradcheck import check_gradients
from tests.backends.cpu.guard_pages import GUARD_SIDES, use_guard_pages
from tests.strategies import CASES, build_test_graph, nested_models

# Gathers one row of a (3, 5) table into an output of `output_size` elements.
GATHER_SCRIPT = """
import sys
import numpy as np
from mlcli.backends import open_backend
from mlcli.backends.cpu.kernels.gather import gather_rows
from tests.backends.cpu.guard_pages import use_guard_pages

side, row_index, output_size = sys.argv[1:]
with use_guard_pages(side):
    runtime = open_backend("cpu", 1)._runtime
    table = runtime.empty((3, 5))
    output = runtime.empty((int(output_size),))
    runtime.run([gather_rows(table, np.array([row_index], np.float32), output, 1, 5)])
"""


@pytest.mark.parametrize("layer_type", [*CASES, "nested"])
@settings(max_examples=settings.default.max_examples // 5)
@given(data=st.data())
def test_layer_accesses_no_memory_out_of_bounds(layer_type, data):
    graph = build_test_graph(data.draw(CASES.get(layer_type, nested_models())))
    for side in GUARD_SIDES:
        with use_guard_pages(side):
            assert all(check.passed for check in check_gradients(graph, open_backend("cpu", 2), 3))


@pytest.mark.skipif(sys.platform == "win32", reason="requires POSIX signals")
@pytest.mark.parametrize(
    ("side", "row_index", "output_size", "should_crash"),
    [
        pytest.param("after", 2, 5, False, id="last row"),
        pytest.param("before", 0, 5, False, id="first row"),
        pytest.param("after", 2, 4, True, id="write past the end"),
        pytest.param("after", 3, 5, True, id="read past the end"),
        pytest.param("before", -1, 5, True, id="read before the start"),
    ],
)
def test_only_out_of_bounds_access_crashes(side, row_index, output_size, should_crash):
    process = subprocess.run([sys.executable, "-c", GATHER_SCRIPT, side, str(row_index), str(output_size)])
    expected_exit_codes = (-signal.SIGSEGV, -signal.SIGBUS) if should_crash else (0,)
    assert process.returncode in expected_exit_codes
