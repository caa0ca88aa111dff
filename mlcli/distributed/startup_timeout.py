"""A timeout for MPI_Init, which waits forever if a process of the job never calls it.

mpi4py holds the GIL during that call, so the timer is a subprocess. It runs this file, and imports nothing of mlcli.
"""

import contextlib
import os
import select
import signal
import subprocess
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def kill_on_timeout(timeout: float, message: str) -> Iterator[None]:
    """Print `message` to stderr and kill this process, unless the block ends within `timeout` seconds."""
    command = [sys.executable, "-I", __file__, str(os.getpid()), str(timeout), message]
    with subprocess.Popen(command, stdin=subprocess.PIPE):  # closes the pipe on exit, which ends the timer
        yield


def _run_timer(process_id: int, timeout: float, message: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # no traceback on Ctrl+C
    closed_streams, _, _ = select.select([sys.stdin], [], [], timeout)
    if not closed_streams:
        print(message, file=sys.stderr, flush=True)
        os.kill(process_id, signal.SIGKILL)


if __name__ == "__main__":
    _run_timer(process_id=int(sys.argv[1]), timeout=float(sys.argv[2]), message=sys.argv[3])
