"""The supervisor's worker processes: starting them, receiving their messages, detecting failures and stopping them."""

import os
import queue
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence

from mlcli.distributed.channel import HEARTBEAT_INTERVAL, Channel
from mlcli.distributed.config import STALL_TIMEOUT_FACTOR
from mlcli.distributed.hosts import WATCHDOG_MODULE, WorkerSpec
from mlcli.distributed.job import find_version_mismatch
from mlcli.distributed.protocol import ChannelClosed, ErrorReport, Heartbeat, Hello, Message, Ready, WorkerLost
from mlcli.errors import InputError

_SHUTDOWN_TIMEOUT = 2.0  # seconds
_SSH_ERROR_STATUS = 255
_SIGKILL = 9  # `signal.SIGKILL` is undefined on Windows
_KILLED_STATUSES = (-_SIGKILL, 128 + _SIGKILL)  # of the watchdog itself, and of its worker


class WorkerError(InputError):
    """Raised when workers fail the startup checks or disconnect.

    Attributes:
        reasons: The error text by worker name. Each completes a sentence that begins with that name.
    """

    def __init__(self, reasons: Mapping[str, str]) -> None:
        super().__init__("\n".join(f"{name} {reason}" for name, reason in reasons.items()))
        self.reasons = reasons


class WorkerHandle:
    """The supervisor's handle of one worker process. The constructor starts the process.

    Attributes:
        has_started: Whether the worker has sent its `Hello`.
        silence_time: The seconds since the worker last sent anything.
        pending_call_index: The MPI call in which the worker is blocked, if any.
        blocked_time: The seconds for which it has been blocked in that call.
    """

    def __init__(
        self, spec: WorkerSpec, command: list[str], inbox: queue.SimpleQueue[tuple[WorkerHandle, Message]]
    ) -> None:
        self.spec = spec
        self.has_started = False
        self.silence_time = 0.0
        self.pending_call_index: int | None = None
        self.blocked_time = 0.0
        self._stderr_file = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._stderr_file,
            env=spec.build_environment(),
            start_new_session=True,  # Ctrl-C must reach only the supervisor, which decides when workers stop
        )
        assert self._process.stdin and self._process.stdout
        self.channel = Channel(self._process.stdout, self._process.stdin, lambda message: inbox.put((self, message)))

    @property
    def name(self) -> str:
        return self.spec.name

    def send(self, message: Message) -> None:
        self.channel.send(message)

    def update_state(self, message: Message) -> None:
        """Record what a received message says about the worker. Only a heartbeat is sent during an MPI call."""
        if isinstance(message, Hello):
            self.has_started = True
        call_index = message.pending_call_index if isinstance(message, Heartbeat) else None
        if call_index != self.pending_call_index:
            self.pending_call_index = call_index
            self.blocked_time = 0.0

    def advance_timers(self) -> None:
        """Account for one heartbeat interval."""
        if self.channel.has_received_data:
            self.silence_time = 0.0
        else:
            self.silence_time += HEARTBEAT_INTERVAL
        self.channel.has_received_data = False
        if self.pending_call_index is not None:
            self.blocked_time += HEARTBEAT_INTERVAL

    def terminate(self, deadline: float) -> tuple[int, str]:
        """Close the channel, and kill the process if it is still running at the `time.monotonic()` value `deadline`.

        Returns:
            The exit status, and the last line of stderr.
        """
        self.channel.close()
        try:
            self._process.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            if sys.platform == "win32":  # Windows has no process groups
                self._process.kill()
            else:
                os.killpg(self._process.pid, signal.SIGKILL)
        exit_status = self._process.wait()
        with self._stderr_file as stderr_file:
            stderr_file.seek(0)
            stderr_text = stderr_file.read().decode(errors="replace").strip()
        return exit_status, stderr_text.rpartition("\n")[2].strip()


class WorkerPool:
    """A set of running workers, whose messages arrive in one queue.

    Args:
        specs: The workers to start.
        module: The module that each runs with `python -m`.
        timeout: The seconds without a heartbeat after which a worker counts as lost.

    Attributes:
        workers: The workers that have not been lost, in the order of `specs`.
    """

    def __init__(self, specs: Sequence[WorkerSpec], module: str, timeout: float) -> None:
        self._timeout = timeout
        self._inbox = queue.SimpleQueue[tuple[WorkerHandle, Message]]()
        self._next_tick_time = time.monotonic() + HEARTBEAT_INTERVAL
        self.workers = [WorkerHandle(spec, spec.build_command(module, timeout), self._inbox) for spec in specs]

    def get_local_world_size(self, worker: WorkerHandle) -> int:
        """Return the number of workers on `worker`'s host, including itself."""
        return [other.spec.ssh_login for other in self.workers].count(worker.spec.ssh_login)

    def receive(self, include_heartbeats: bool = False) -> tuple[WorkerHandle, Message]:
        """Block until any worker sends a message. One that exits or times out is removed and yields `WorkerLost`."""
        while True:
            if time.monotonic() >= self._next_tick_time:
                self._advance_timers()
            if timed_out := self._find_timed_out_worker():
                worker, reason = timed_out
                self.remove_worker(worker)
                return worker, WorkerLost(reason)
            try:
                worker, message = self._inbox.get(timeout=max(0, self._next_tick_time - time.monotonic()))
            except queue.Empty:
                continue
            if worker not in self.workers:
                continue
            if isinstance(message, ChannelClosed):
                exit_status, stderr_tail = self.remove_worker(worker)
                return worker, WorkerLost(_describe_exit(worker, exit_status, stderr_tail))
            worker.update_state(message)
            if include_heartbeats or not isinstance(message, Heartbeat):
                return worker, message

    def wait_for_hellos(self, expected_versions: Mapping[str, str]) -> dict[str, Hello]:
        """Return each worker's `Hello` by name, or raise `WorkerError` for all that fail or have other versions."""
        return self._collect_replies(Hello, lambda hello: find_version_mismatch(expected_versions, hello.versions))

    def wait_until_ready(self) -> dict[str, Ready]:
        """Return each worker's `Ready` by name, or raise `WorkerError` for all that cannot load the job."""
        return self._collect_replies(Ready, lambda _: None)

    def remove_worker(self, worker: WorkerHandle) -> tuple[int, str]:
        """Remove and terminate a worker. Return its exit status and the last line of its stderr."""
        self.workers.remove(worker)
        for remaining_worker in self.workers:
            remaining_worker.blocked_time = 0.0
        return worker.terminate(time.monotonic() + _SHUTDOWN_TIMEOUT)

    def close(self) -> None:
        """Stop all workers. Calling it again has no effect."""
        workers = self.workers
        self.workers = []
        deadline = time.monotonic() + _SHUTDOWN_TIMEOUT
        for worker in workers:  # all channels close first, so that the workers exit in parallel
            worker.channel.close()
        for worker in workers:
            worker.terminate(deadline)

    def _collect_replies[Reply: Message](
        self, reply_type: type[Reply], find_error: Callable[[Reply], str | None]
    ) -> dict[str, Reply]:
        """Wait for one message from every worker, so that a single `WorkerError` can name all that fail."""
        names = [worker.name for worker in self.workers]
        messages: dict[str, Message] = {}
        while len(messages) < len(names):
            worker, message = self.receive()
            messages[worker.name] = message

        replies = {}
        reasons = {}
        for name in names:
            match messages[name]:
                case WorkerLost(reason) | ErrorReport(reason):
                    reasons[name] = reason
                case reply if isinstance(reply, reply_type):
                    replies[name] = reply
                    if error_text := find_error(reply):
                        reasons[name] = error_text
                case unexpected:
                    reasons[name] = f"sent {type(unexpected).__name__}; expected {reply_type.__name__}."
        if reasons:
            raise WorkerError(reasons)
        return replies

    def _advance_timers(self) -> None:
        """Timeouts count ticks, not wall-clock time, so they do not expire while this process is busy or suspended."""
        self._next_tick_time = time.monotonic() + HEARTBEAT_INTERVAL
        for worker in self.workers:
            worker.advance_timers()

    def _find_timed_out_worker(self) -> tuple[WorkerHandle, str] | None:
        """Return the worker that is responsible for an expired timeout, if any, and the reason."""
        timeout = self._timeout
        for worker in self.workers:
            if worker.silence_time >= timeout:
                return worker, f"has not responded for {timeout:g} s."

        all_alive = all(worker.silence_time < timeout / 2 for worker in self.workers)
        all_blocked = all(worker.blocked_time >= timeout for worker in self.workers)
        if self.workers and all_alive and all_blocked:
            # The failed link is between two of the workers in the earliest MPI call. Ties go to the highest rank.
            slowest = min(reversed(self.workers), key=lambda worker: worker.pending_call_index or 0)
            return slowest, f"has had no MPI traffic with the others for {timeout:g} s. A firewall may be blocking it."

        stall_timeout = STALL_TIMEOUT_FACTOR * timeout
        if any(worker.blocked_time >= stall_timeout for worker in self.workers):
            straggler = min(self.workers, key=lambda worker: worker.blocked_time)
            return straggler, f"has blocked the other workers for {stall_timeout:g} s."
        return None


def _describe_exit(worker: WorkerHandle, exit_status: int, stderr_tail: str) -> str:
    spec = worker.spec
    detail = f" ({stderr_tail.rstrip('.')})" if stderr_tail else ""
    if worker.has_started:
        return "was killed." if exit_status in _KILLED_STATUSES else f"has exited{detail}."
    if exit_status == _SSH_ERROR_STATUS:
        return f"cannot be reached{detail}. `ssh {spec.ssh_login}` must succeed without a prompt."
    if not spec.is_remote:
        return f"cannot start mlcli{detail}."
    hint = f"Install this version there, and if its Python is not {spec.python}, write {spec.ssh_login}=PYTHON."
    if stderr_tail.endswith(f"No module named {WATCHDOG_MODULE}"):  # mlcli is installed, with another module layout
        return f"has another version of mlcli than this host. {hint}"
    return f"cannot start mlcli{detail}. {hint}"
