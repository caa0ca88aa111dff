"""Progress of long-running tasks: a bar at the bottom of a terminal, and log lines in a file or a pipe."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table

from mlcli.cli.ui.console import stderr_console, stdout_console
from mlcli.cli.ui.formatting import format_time_left
from mlcli.utils import progress
from mlcli.utils.formatting import format_duration
from mlcli.utils.progress import ProgressTask

LOG_INTERVAL_SECONDS = 10.0

_POLL_INTERVAL_SECONDS = 0.2
# A task is shown only after it has run this long.
_BAR_DELAY_SECONDS = 0.6
_LOG_DELAY_SECONDS = 1.0
_BAR_WIDTH = 24


class StatusArea:
    """The last lines of the terminal: the training panel above the task bar. They are redrawn in place, then erased."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._panel: RenderableType | None = None
        self._bar: RenderableType | None = None
        self._live: Live | None = None

    def set_panel(self, panel: RenderableType | None) -> None:
        with self.lock:
            if panel is not self._panel:
                self._panel = panel
                self._redraw()

    def set_bar(self, bar: RenderableType | None) -> None:
        with self.lock:
            if bar is not self._bar:
                self._bar = bar
                self._redraw()

    def _redraw(self) -> None:
        renderables = [renderable for renderable in (self._panel, self._bar) if renderable is not None]
        if self._live is None:
            self._live = Live(
                console=stderr_console, auto_refresh=False, transient=True, redirect_stdout=False, redirect_stderr=False
            )
            self._live.start()
        self._live.update(Group(*renderables), refresh=True)
        if not renderables:
            self._live.stop()
            self._live = None


status_area = StatusArea()


def supports_live_display() -> bool:
    return stderr_console.is_terminal and not stderr_console.is_dumb_terminal


@contextlib.contextmanager
def show_progress(title: str = "", total: int | None = None) -> Iterator[ProgressTask]:
    """Start a task, and show it or the library's innermost subtask while the block runs.

    A task with an empty title is not shown. Print results after the block, or inside `suspend_progress`.
    """
    stop_event = threading.Event()
    poll_tasks = _poll_and_draw_bar if supports_live_display() else _poll_and_print_lines
    display_thread = threading.Thread(target=poll_tasks, args=(stop_event,), daemon=True)
    with progress.track_task(title, total) as task:
        display_thread.start()
        try:
            yield task
        finally:
            stop_event.set()
            display_thread.join()
            status_area.set_bar(None)


def start_stage(title: str) -> None:
    """Retitle the task of the enclosing `show_progress` block, and restart its timer."""
    tasks = progress.get_active_tasks()
    if tasks:
        task = tasks[0]
        task.title = title
        task.start_time = time.monotonic()


@contextlib.contextmanager
def suspend_progress() -> Iterator[None]:
    """Hide the progress bar while the block prints to stdout."""
    with status_area.lock:
        if stdout_console.is_terminal:
            status_area.set_bar(None)
        yield


def _poll_and_draw_bar(stop_event: threading.Event) -> None:
    while not stop_event.wait(_POLL_INTERVAL_SECONDS):
        task = _find_innermost_task(_BAR_DELAY_SECONDS)
        if task is None:
            status_area.set_bar(None)
        else:
            _draw_bar(task)


def _draw_bar(task: ProgressTask) -> None:
    from tqdm import tqdm

    bar = ProgressBar(task.total, task.completed, _BAR_WIDTH, complete_style="cyan", pulse_style="cyan")
    row = Table.grid(padding=(0, 2))
    row.add_row(task.title, bar, _format_task_status(task))
    with tqdm.external_write_mode(sys.stderr):  # a download draws its own tqdm bar on the last line
        status_area.set_bar(Group(row, ""))


def _poll_and_print_lines(stop_event: threading.Event) -> None:
    last_print_times: dict[str, float] = {}  # by task title
    while not stop_event.wait(_POLL_INTERVAL_SECONDS):
        task = _find_innermost_task(_LOG_DELAY_SECONDS)
        if task is None:
            continue
        now = time.monotonic()
        last_print_time = last_print_times.get(task.title)
        if last_print_time is None or now - last_print_time >= LOG_INTERVAL_SECONDS:
            last_print_times[task.title] = now
            stderr_console.print(f"{task.title}  {_format_task_status(task)}")


def _find_innermost_task(min_elapsed_seconds: float) -> ProgressTask | None:
    tasks = progress.get_active_tasks()
    for task in reversed(tasks):
        if task.title and time.monotonic() - task.start_time >= min_elapsed_seconds:
            return task
    return None


def _format_task_status(task: ProgressTask) -> str:
    elapsed_seconds = time.monotonic() - task.start_time
    if task.total and task.completed:
        remaining_seconds = elapsed_seconds * (task.total / task.completed - 1)
        return f"{task.completed / task.total:.0%}  {format_time_left(remaining_seconds)}"
    if elapsed_seconds < 60:
        return f"{elapsed_seconds:.1f} s"
    return format_duration(elapsed_seconds)
