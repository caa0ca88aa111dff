"""docs/training-step.md matches a trace of its config."""

import inspect
import pkgutil
import re
import sys
from pathlib import Path

import pytest

import mlcli
from mlcli.backends.cpu.runtime.capture import CommandBuffer
from mlcli.backends.cpu.runtime.thread_pool import Job
from tests.docs.helpers import DOCS_DIRECTORY, find_code_blocks, read_page

PAGE = DOCS_DIRECTORY / "training-step.md"


@pytest.fixture
def config_path(workspace):
    (config_block,) = find_code_blocks(PAGE)
    path = Path("step.yaml")
    path.write_text(config_block.code)
    return path


def trace_training(config_path):
    """Train on one thread, and return the (caller, callee) code objects of every Python call."""
    calls = []

    def record_call(frame, event, _argument):
        if event == "call":
            calls.append((frame.f_back.f_code, frame.f_code))

    mlcli.train(config_path, threads=1)  # compiles the kernels, which would make the trace very long
    previous_profiler = sys.getprofile()
    sys.setprofile(record_call)
    try:
        mlcli.train(config_path, threads=1)
    finally:
        sys.setprofile(previous_profiler)
    return calls


def get_code(dotted_name):
    """Return the code object of a function, or of a class's constructor."""
    definition = pkgutil.resolve_name(dotted_name)
    return (definition.__init__ if inspect.isclass(definition) else definition).__code__


def test_functions_are_called_in_the_listed_order(config_path):
    listed_names = re.findall(r"^\| `(mlcli\.[\w.]+)` \|", read_page(PAGE), re.MULTILINE)
    assert listed_names
    remaining_callees = (callee for _, callee in trace_training(config_path))
    for name in listed_names:
        assert get_code(name) in remaining_callees, f"{name} is not called after the function listed before it."


def test_seven_replays_make_three_native_calls_each(config_path):
    calls = trace_training(config_path)
    step_end = get_code("mlcli.training.loop._finish_epoch")
    callees = [callee for _, callee in calls]
    training_calls = calls[: callees.index(step_end)]
    replay = CommandBuffer.replay.__code__
    assert sum(callee is replay for _, callee in training_calls) == 7
    assert training_calls.count((replay, Job.run.__code__)) == 7 * 3


def test_listed_shapes_match_the_model(config_path):
    model = mlcli.load(mlcli.train(config_path).run)
    weights = model.state_dict()
    expected_rows = []
    for node in model.graph.nodes:
        shape = model.graph.shapes[node.outputs[0]]
        parameters = ", ".join(f"{key} {weights[name].shape}" for key, name in node.parameters.items())
        expected_rows.append((node.path, str(shape), parameters))
    assert re.findall(r"^\| ([\w.]+) \| (\(N.*?\)) \| ?(.*?) \|$", read_page(PAGE), re.MULTILINE) == expected_rows
