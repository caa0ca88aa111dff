"""Running commands on fuzzed input, and checking that a fuzz test is not vacuous.

A command may accept a mutated input or reject it with a message. Those outcomes would also hold if every input were
rejected at once, so each module also tests its unmutated input and the acceptance rate of its strategies.
"""

import contextlib
import io
import re
import shutil
import sys
from unittest import mock

import pytest
from hypothesis import given, settings

from mlcli import InputError
from mlcli.cli import main

COMMANDS_WITH_DEVICE = {"train", "resume", "eval", "predict", "report"}
STDERR_PATTERNS = {1: "diverged|Cannot write", 2: "Error: "}  # by exit status

# For tests whose examples run several commands.
reduce_example_count = settings(max_examples=settings().max_examples // 3)


def run_command(*arguments):
    """Run `mlcli` in this process. Return True if it succeeds, and False if it exits with an expected error message.

    Any other outcome, such as an uncaught exception or running out of memory, fails the test.
    """
    argv = ["mlcli", *map(str, arguments)]
    if arguments[0] in COMMANDS_WITH_DEVICE:
        argv += ["--device", "numpy", "--threads", "1"]
    # Unlike StringIO, these streams encode their text, as the real ones do.
    stdout = io.TextIOWrapper(io.BytesIO(), "utf-8")
    stderr = io.TextIOWrapper(io.BytesIO(), "utf-8")
    with (
        mock.patch.object(sys, "argv", argv),
        contextlib.redirect_stdout(stdout),
        contextlib.redirect_stderr(stderr),
        pytest.raises(SystemExit) as exit_info,
    ):
        main()
    status = exit_info.value.code
    if not status:
        return True
    stderr.seek(0)
    message = stderr.read()
    print(message)  # shown if the test fails
    assert status in STDERR_PATTERNS, f"{argv} exited with status {status}"
    assert re.search(STDERR_PATTERNS[status], message), f"{argv} exited with status {status}: {message}"
    return False


def assert_acceptance_rate(strategy, read_input, min_rate=0.1, example_count=60):
    """Check that `read_input` accepts at least `min_rate` of the examples, but not all of them."""
    outcomes = []

    @settings(max_examples=example_count)
    @given(strategy)
    def record_outcome(example):
        try:
            read_input(example)
        except InputError:
            outcomes.append(False)
        else:
            outcomes.append(True)

    record_outcome()
    acceptance_rate = sum(outcomes) / len(outcomes)
    assert min_rate <= acceptance_rate < 1


def copy_path(source, destination):
    if source.is_dir():
        shutil.copytree(source, destination)
    else:
        shutil.copy(source, destination)
