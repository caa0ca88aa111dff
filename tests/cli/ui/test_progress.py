import io
import queue

import pytest
from rich.console import Console

from mlcli.cli.ui.progress import show_progress
from mlcli.utils import progress

ERASE_LINE = "\x1b[2K"


class ObservableStream(io.StringIO):
    def __init__(self):
        super().__init__()
        self._writes = queue.Queue()

    def write(self, text):
        self._writes.put(text)
        return super().write(text)

    def wait_for_write(self, substring):
        while True:
            text = self._writes.get(timeout=60)
            if substring in text:
                return text


@pytest.mark.parametrize("is_terminal", [False, True])
def test_innermost_slow_task_is_shown_and_erased_only_in_a_terminal(is_terminal, monkeypatch):
    stream = ObservableStream()
    monkeypatch.setattr("mlcli.cli.ui.progress.stderr_console", Console(file=stream, force_terminal=is_terminal))
    monkeypatch.setattr("mlcli.cli.ui.progress._POLL_INTERVAL_SECONDS", 0.001)
    monkeypatch.setenv("TERM", "xterm")
    with show_progress("Evaluating"), progress.track_task("Scoring", 4) as task:
        task.completed = 1
        task.start_time -= 30
        status_line = stream.wait_for_write("Scoring")
    assert "25%  1 min 3" in status_line
    output_after_status = stream.getvalue().rpartition("left")[2]
    assert (ERASE_LINE in output_after_status) == is_terminal
