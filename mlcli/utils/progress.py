"""Progress of long-running tasks. The library only records it; a display polls it from another thread."""

import contextlib
import threading
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field


@dataclass(eq=False)
class ProgressTask:
    title: str
    total: int | None = None
    completed: int = 0
    start_time: float = field(default_factory=time.monotonic)


_active_tasks: list[ProgressTask] = []
_lock = threading.Lock()
_muted = threading.Event()


@contextlib.contextmanager
def track_task(title: str, total: int | None = None) -> Iterator[ProgressTask]:
    """Register a task for the duration of the block."""
    task = ProgressTask(title, total)
    with _lock:
        _active_tasks.append(task)
    try:
        yield task
    finally:
        with _lock:
            _active_tasks.remove(task)


def track_items[Item](title: str, items: Collection[Item]) -> Iterator[Item]:
    """Iterate over `items` as a task that counts them."""
    with track_task(title, len(items)) as task:
        for item in items:
            yield item
            task.completed += 1


def get_active_tasks() -> list[ProgressTask]:
    """Return the tasks to display, outermost first."""
    with _lock:
        return [] if _muted.is_set() else list(_active_tasks)


def mute_progress() -> None:
    """Hide this process's tasks. Under an MPI launcher, only rank 0 displays progress."""
    _muted.set()
