"""`Backend.loop`: the body is planned for the first step only, and a kernel advances its pointers from step to step.

If there are enough rows, each thread takes some of them through all steps, with no barrier. Otherwise each operation of
the body is split among the threads as usual, and its phases are repeated.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from mlcli.backends.base import count_loop_steps
from mlcli.backends.cpu.jit.kernel import COMMAND_LENGTH, KernelCall
from mlcli.backends.cpu.kernels.loop import run_loop_steps
from mlcli.backends.cpu.runtime.partition import get_length, partition_range
from mlcli.backends.cpu.runtime.runtime import CpuRuntime
from mlcli.backends.cpu.runtime.thread_pool import Phase

_MIN_ROWS_PER_THREAD = 4
# Threads that split the rows each read all of the body's weights in every step, which costs too much above this size.
_MAX_OPERAND_BYTES_PER_ROW = 96 << 10


class _StepRange(NamedTuple):
    """The addresses of a sequence's first step, and the distance to the next step, in bytes."""

    start: int
    stop: int
    stride: int


def run_loop(runtime: CpuRuntime, body: Callable[..., None], sequences: Sequence[np.ndarray]) -> None:
    """Implement `Backend.loop`, from the first step to the last."""
    step_count = count_loop_steps(sequences)
    first_steps = [sequence[0] for sequence in sequences]
    step_ranges = [
        _StepRange(*byte_bounds(first_step), stride=sequence.strides[0])
        for sequence, first_step in zip(sequences, first_steps, strict=True)
        if len(sequence) > 1
    ]
    plan_steps = functools.partial(_plan_steps, step_ranges, step_count)

    if row_chunks := _plan_row_chunks(runtime, body, first_steps, step_count):
        runtime.run(*(plan_steps(calls, step_count) for calls in row_chunks))
        return

    phases = runtime.plan_phases(functools.partial(body, *first_steps), runtime.thread_count)
    if all(len(phase) == 1 for phase in phases):
        runtime.run(plan_steps(_concatenate_calls(phases), step_count))
    else:
        runtime.run_phases([[plan_steps(chunk, 1) for chunk in phase] for phase in phases], step_count)


def _plan_row_chunks(
    runtime: CpuRuntime, body: Callable[..., None], first_steps: Sequence[np.ndarray], step_count: int
) -> list[list[KernelCall]] | None:
    """Return the calls of the first step for each thread's rows, or None if splitting the rows does not pay off."""
    row_count = first_steps[0].shape[-2]
    cycles = step_count * sum(first_step.size for first_step in first_steps)  # a low estimate
    thread_count = runtime.choose_thread_count(cycles, row_count // _MIN_ROWS_PER_THREAD)
    if thread_count == 1:
        return None
    row_chunks = []
    for rows in partition_range(row_count, thread_count):
        arguments = [first_step[..., rows, :] for first_step in first_steps]
        calls = _concatenate_calls(runtime.plan_phases(functools.partial(body, *arguments), thread_count=1))
        operand_bytes = sum(array.nbytes for call in calls for array in call.arrays)
        if operand_bytes > get_length(rows) * _MAX_OPERAND_BYTES_PER_ROW:
            return None
        row_chunks.append(calls)
    return row_chunks


def _concatenate_calls(phases: Sequence[Phase]) -> list[KernelCall]:
    return [call for phase in phases for chunk in phase for call in chunk]


def _plan_steps(
    step_ranges: Sequence[_StepRange], step_count: int, calls: Sequence[KernelCall], steps_per_call: int
) -> list[KernelCall]:
    """Plan the next `steps_per_call` repetitions of `calls`, which are bound to the first step."""
    commands = np.array([call.command for call in calls], np.int64).reshape(-1, COMMAND_LENGTH)
    relocations = []
    for call, command in zip(calls, commands, strict=True):
        for table, indices in [(command, call.pointer_indices), *call.address_tables]:
            table_address = table.ctypes.data
            values = table.tolist()
            for index in indices:
                stride = next((stride for start, stop, stride in step_ranges if start <= values[index] < stop), 0)
                if stride:
                    relocations.append((table_address + index * table.itemsize, stride))

    step_index = np.zeros(1, np.int64)
    loop_call = run_loop_steps(
        commands, len(commands), np.array(relocations, np.int64), len(relocations),
        step_index, step_count, steps_per_call,
    )  # fmt: skip
    loop_call.arrays.extend(array for call in calls for array in call.arrays)
    return [loop_call]
