"""The MPI collectives that training uses. They carry numeric buffers and JSON, never pickles, and have a timeout."""

import json
import math
import os
import socket
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from mlcli.errors import TrainingError

# Elements per MPI call. Chunks let a slow link show progress within the timeout, and keep MPI's buffers in cache.
_CHUNK_SIZE = 1 << 18

# A wait busy-polls at first, then yields the core between polls, and finally sleeps between them. In seconds:
_YIELD_AFTER = 1e-4
_SLEEP_AFTER = 0.05
_SLEEP_DURATION = 2e-4

_ERROR_TAG = 1  # the MPI tag of `send_error`
_RESUME_HINT = "`mlcli resume` continues from the last checkpoint."


class CommunicationError(TrainingError):
    """An MPI call failed or timed out."""


class MpiCommunicator:
    """A wrapper of `MPI.COMM_WORLD`. The constructor initializes MPI, which a process can do only once.

    Attributes:
        rank: This process's rank.
        world_size: The number of ranks.
        hostnames: The host of each rank.
        timeout: The maximum duration of one MPI call, in seconds.
        total_wait_time: The time spent in all completed calls, in seconds.
        pending_call_index: The sequence number of the call in progress, counted from 1, or None between calls.
        is_broken: Whether this rank has abandoned a sequence of collectives, so that no further one can match.
    """

    def __init__(self) -> None:
        import mpi4py

        mpi4py.rc.thread_level = "funneled"
        from mpi4py import MPI

        self._mpi = MPI
        self._comm = MPI.COMM_WORLD
        self._call_count = 0
        self.rank: int = self._comm.rank
        self.world_size: int = self._comm.size
        self.timeout = math.inf
        self.total_wait_time = 0.0
        self.pending_call_index: int | None = None
        self.is_broken = False
        self.hostnames: list[str] = self.all_gather_object(socket.gethostname())  # this also opens the connections
        _unlink_shared_memory()

    def all_reduce(self, buffer: np.ndarray) -> None:
        """Sum a 1-D array over all ranks, in place. Every rank gets a bit-identical result."""
        for chunk in _split_into_chunks(buffer):
            self._call_and_wait(self._comm.Iallreduce, self._mpi.IN_PLACE, chunk)

    def broadcast(self, buffer: np.ndarray) -> None:
        """Overwrite a 1-D array with rank 0's."""
        for chunk in _split_into_chunks(buffer):
            self._call_and_wait(self._comm.Ibcast, chunk)

    def all_gather_object(self, value: Any) -> list[Any]:
        """Return the JSON-serializable `value` of every rank, in rank order."""
        send_buffer = np.frombuffer(json.dumps(value).encode(), np.uint8)
        byte_counts = np.zeros(self.world_size, np.int64)
        byte_counts[self.rank] = len(send_buffer)
        self.all_reduce(byte_counts)
        receive_buffer = np.empty(byte_counts.sum(), np.uint8)
        self._call_and_wait(self._comm.Iallgatherv, send_buffer, [receive_buffer, byte_counts.tolist()])
        payloads = np.split(receive_buffer, np.cumsum(byte_counts)[:-1])
        return [json.loads(payload.tobytes()) for payload in payloads]

    def broadcast_object(self, value: Any) -> Any:
        """Return rank 0's JSON-serializable `value`. The argument of the other ranks is ignored."""
        return self.all_gather_object(value if self.rank == 0 else None)[0]

    def send_error(self, text: str) -> None:
        """Make rank 0 raise `TrainingError(text)` when it next waits for this rank."""
        self._call_and_wait(self._comm.Isend, np.frombuffer(text.encode(), np.uint8), 0, _ERROR_TAG)

    def _call_and_wait(self, nonblocking_call: Callable[..., Any], *arguments: Any) -> None:
        """Poll a nonblocking call to completion. `MPI_Wait` spins forever, which starves a rank on the same core."""
        start_time = time.perf_counter()
        self._call_count += 1
        self.pending_call_index = self._call_count
        try:
            request = nonblocking_call(*arguments)
            while not request.Test():
                elapsed = time.perf_counter() - start_time
                if elapsed > _SLEEP_AFTER:
                    self._check_timeout(elapsed)
                    self._check_for_remote_error()
                    time.sleep(_SLEEP_DURATION)
                elif elapsed > _YIELD_AFTER:
                    os.sched_yield()
        except self._mpi.Exception as error:
            raise CommunicationError(f"The MPI connection to a worker failed. {_RESUME_HINT}") from error
        self.pending_call_index = None
        self.total_wait_time += time.perf_counter() - start_time

    def _check_timeout(self, elapsed: float) -> None:
        if elapsed > self.timeout:
            raise CommunicationError(f"A worker has not responded for {self.timeout:g} s. {_RESUME_HINT}")

    def _check_for_remote_error(self) -> None:
        status = self._mpi.Status()
        if self._comm.Iprobe(tag=_ERROR_TAG, status=status):
            buffer = np.empty(status.Get_count(), np.uint8)
            self._comm.Recv(buffer, status.source, _ERROR_TAG)
            raise TrainingError(buffer.tobytes().decode())


def _unlink_shared_memory() -> None:
    """Unlink MPICH's shared memory files, which it removes only on a clean exit. All ranks must have mapped them."""
    if not psutil.LINUX:
        return
    for region in psutil.Process().memory_maps():
        if region.path.startswith("/dev/shm/mpich_shm_"):
            Path(region.path).unlink(missing_ok=True)


def _split_into_chunks(buffer: np.ndarray) -> list[np.ndarray]:
    if len(buffer) <= _CHUNK_SIZE:
        return [buffer]
    return np.array_split(buffer, math.ceil(len(buffer) / _CHUNK_SIZE))
