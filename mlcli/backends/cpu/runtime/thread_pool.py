"""The process-wide thread pool. Its threads are Python threads that run the native loop of `kernels/scheduler.py`."""

import atexit
import ctypes
import functools
import itertools
import os
import sys
import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mlcli.backends.cpu.jit.kernel import KernelCall
from mlcli.backends.cpu.kernels import scheduler
from mlcli.backends.cpu.runtime.arena import allocate_aligned
from mlcli.backends.threads import MAX_THREADS

Phase = Sequence[Sequence[KernelCall]]  # independent chunks, each of which is a list of calls that run in order
PhaseCommands = list[list[list[int]]]  # the `KernelCall.command` of each of them


class PhaseBlock(NamedTuple):
    """Consecutive phases, which run `repeat_count` times."""

    phases: list[PhaseCommands]
    repeat_count: int = 1


def extract_commands(phase: Phase) -> PhaseCommands:
    """Strip the calls of their array references, which would prevent the arena from reusing that memory."""
    return [[call.command for call in chunk] for chunk in phase]


class Job:
    """Phases in the tables that `scheduler.run_scheduler` reads. It keeps no operand alive."""

    def __init__(self, blocks: Sequence[PhaseBlock], max_thread_count: int) -> None:
        chunks: PhaseCommands = [[]]
        phase_table: list[int] = []
        for phases, repeat_count in blocks:
            rows: list[int] = []
            for phase in phases:
                if len(phase) == 1 and rows and rows[-1] == 1:  # serial phases need no barrier between them
                    chunks[-1] += phase[0]
                else:
                    rows += [len(chunks), len(phase)]
                    chunks += map(list, phase)
            phase_table += rows * repeat_count
        self.thread_count = min(max_thread_count, max(phase_table[1::2]))
        chunk_offsets = itertools.accumulate(map(len, chunks), initial=0)
        commands = [command for chunk in chunks for command in chunk]
        self._tables = [np.array(table, np.int64) for table in (phase_table, list(chunk_offsets), commands)]
        table_addresses = [table.ctypes.data for table in self._tables]
        self._header = np.array([self.thread_count, len(phase_table) // 2, *table_addresses], np.int64)
        self.address = self._header.ctypes.data

    def run(self) -> None:
        get_thread_pool().run(self)


class _Worker(NamedTuple):
    thread: threading.Thread
    wake_event: threading.Event


class ThreadPool:
    """Runs jobs on the calling thread, which has index 0, and on worker threads that are started on demand."""

    def __init__(self) -> None:
        int64 = np.dtype(np.int64)
        scheduler_address = scheduler.run_scheduler.get_address(int64, None)
        # ctypes releases the GIL for the duration of a call.
        self._run_scheduler = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)(scheduler_address)

        field_count = (1 + MAX_THREADS) * scheduler.QUEUE_LENGTH
        self._control_block = allocate_aligned(field_count * int64.itemsize).view(int64)
        self._control_block[:] = 0
        self._control_block[scheduler.YIELD_FUNCTION] = _get_yield_function_address()
        self._control_block_address = self._control_block.ctypes.data

        self._workers: list[_Worker] = []
        self._lock = threading.Lock()
        atexit.register(self._shut_down)

    def run(self, job: Job) -> None:
        """Run `job` to completion. Concurrent calls are serialized."""
        with self._lock:
            if job.thread_count > 1:
                self._wake_workers(job.thread_count - 1)
            self._control_block[scheduler.JOB_ADDRESS] = job.address
            self._run_scheduler(self._control_block_address, 0)

    def _wake_workers(self, worker_count: int) -> None:
        while len(self._workers) < worker_count:
            self._start_worker()
        for worker in self._workers[:worker_count]:
            if not worker.wake_event.is_set():
                worker.wake_event.set()

    def _start_worker(self) -> None:
        thread_index = len(self._workers) + 1
        wake_event = threading.Event()
        thread = threading.Thread(
            target=self._run_worker_loop, args=(thread_index, wake_event), name=f"mlcli-{thread_index}", daemon=True
        )
        self._workers.append(_Worker(thread, wake_event))
        thread.start()

    def _run_worker_loop(self, thread_index: int, wake_event: threading.Event) -> None:
        """Alternate between sleeping on `wake_event` and spinning in native code, which returns when it is idle."""
        while not self._control_block[scheduler.SHUTDOWN_FLAG]:
            wake_event.wait()
            wake_event.clear()  # first, so that a job that starts while this thread leaves native code wakes it again
            self._run_scheduler(self._control_block_address, thread_index)

    def _shut_down(self) -> None:
        """Join the workers before the interpreter frees the machine code that they run."""
        self._control_block[scheduler.SHUTDOWN_FLAG] = 1
        for worker in self._workers:
            if worker.thread.is_alive():
                worker.wake_event.set()
                worker.thread.join()


def _get_yield_function_address() -> int:
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0


@functools.cache
def get_thread_pool() -> ThreadPool:
    return ThreadPool()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=get_thread_pool.cache_clear)  # threads do not survive a fork
