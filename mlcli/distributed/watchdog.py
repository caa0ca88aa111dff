"""The parent process of each worker: `python -m mlcli.distributed.watchdog TIMEOUT MODULE`.

It runs `python -m MODULE` and forwards stdin and stdout. When either stream closes, or stdin is idle for TIMEOUT
seconds, it kills the worker and removes the worker's temporary files. sshd does neither, and a hung worker cannot exit
by itself. To start quickly, it imports only the standard library.
"""

import os
import subprocess
import sys
import tempfile
import threading
import time
from typing import IO

_READ_SIZE = 1 << 16  # bytes
_POLL_INTERVAL = 0.5  # seconds


class _StreamForwarder(threading.Thread):
    """Copies `source` to `destination`, and sets the event `closed` when either closes."""

    def __init__(self, source: IO[bytes], destination: IO[bytes], closed: threading.Event) -> None:
        super().__init__(daemon=True)
        self._source_fd = source.fileno()
        self._destination_fd = destination.fileno()
        self._closed = closed
        self.last_read_time = time.monotonic()

    def run(self) -> None:
        try:
            while chunk := os.read(self._source_fd, _READ_SIZE):
                self.last_read_time = time.monotonic()
                while chunk:
                    written_count = os.write(self._destination_fd, chunk)
                    chunk = chunk[written_count:]
        except OSError:  # the peer has closed its end
            pass
        finally:
            self._closed.set()


def run_watchdog(timeout: float, module: str) -> int:
    """Run the worker `module`, and return its exit status. As in a shell, death by signal N gives 128 + N."""
    with tempfile.TemporaryDirectory(prefix="mlcli-worker-") as temporary_directory:
        worker = subprocess.Popen(
            [sys.executable, "-P", "-m", module],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"TMPDIR": temporary_directory},
        )
        assert worker.stdin and worker.stdout
        closed = threading.Event()
        stdin_forwarder = _StreamForwarder(sys.stdin.buffer, worker.stdin, closed)
        stdout_forwarder = _StreamForwarder(worker.stdout, sys.stdout.buffer, closed)
        stdin_forwarder.start()
        stdout_forwarder.start()
        while not closed.wait(_POLL_INTERVAL):
            if time.monotonic() - stdin_forwarder.last_read_time >= timeout:
                break
        worker.kill()
        exit_status = worker.wait()
        return exit_status if exit_status >= 0 else 128 - exit_status


if __name__ == "__main__":
    sys.exit(run_watchdog(timeout=float(sys.argv[1]), module=sys.argv[2]))
