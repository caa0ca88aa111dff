"""The consoles for results (stdout) and for progress and errors (stderr), and the messages that commands share."""

import contextlib
import errno
import json
import logging
import math
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TextIO

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.text import Text

from mlcli.cli.ui.formatting import escape_multiline_text, escape_text
from mlcli.utils.formatting import format_quantity

_PIPE_WIDTH = 200  # in a file or a pipe, each table row should stay on one line


def redirect_to_devnull(stream: TextIO) -> None:
    """Discard all further writes to a stream that has failed, including Python's flush at exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


class _EscapingConsole(Console):
    """A console that prints strings literally: markup such as [red] and control characters have no effect."""

    def __init__(self, stderr: bool = False, width: int | None = None) -> None:
        super().__init__(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=stderr, width=width)

    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(escape_multiline_text(text), **options)

    def __exit__(self, *exception_info: Any) -> None:
        """Every write happens here. A closed terminal must not raise, so that training can still save on SIGHUP."""
        try:
            super().__exit__(*exception_info)
        except OSError as error:
            if error.errno != errno.EIO or not self.stderr:
                raise
            redirect_to_devnull(sys.stderr)

    def on_broken_pipe(self) -> None:
        """End the command if stdout is closed, but continue without progress output if stderr is."""
        if not self.stderr:
            raise BrokenPipeError
        redirect_to_devnull(sys.stderr)


stdout_console = _EscapingConsole(width=None if os.isatty(1) or "COLUMNS" in os.environ else _PIPE_WIDTH)
stderr_console = _EscapingConsole(stderr=True)


class _ConsoleLogHandler(logging.Handler):
    """Prints each record. A notice about the data is printed once, although a command may read the data again."""

    def __init__(self) -> None:
        super().__init__()
        self._data_notices: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if record.name.startswith("mlcli.data"):
            if record.getMessage() in self._data_notices:
                return
            self._data_notices.add(record.getMessage())
        stderr_console.print(record.getMessage(), style="yellow" if record.levelno > logging.INFO else "dim")


@contextlib.contextmanager
def redirect_logging() -> Iterator[None]:
    """Print the library's log records on stderr, above any live display, and restore the logger on exit."""
    logger = logging.getLogger("mlcli")
    previous_level = logger.level
    previous_propagate = logger.propagate
    handler = _ConsoleLogHandler()
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False  # a handler on the root logger would print each record again
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)
        logger.propagate = previous_propagate


@contextlib.contextmanager
def reword_log_messages(reword: Callable[[str], str]) -> Iterator[None]:
    """Within the block, pass each of the library's log messages through `reword` before it is printed."""

    def reword_record(record: logging.LogRecord) -> logging.LogRecord:
        return logging.makeLogRecord(vars(record) | {"msg": reword(record.getMessage()), "args": ()})

    handlers = logging.getLogger("mlcli").handlers
    for handler in handlers:
        handler.addFilter(reword_record)
    try:
        yield
    finally:
        for handler in handlers:
            handler.removeFilter(reword_record)


def print_error(message: str, *hints: str) -> None:
    stderr_console.print(Text.assemble(("Error: ", "bold red"), escape_multiline_text(message)))
    for hint in hints:
        stderr_console.print(hint, style="dim")


def print_output_path(path: Path, byte_count: int) -> None:
    stdout_console.print(f"Wrote {path}: {format_quantity(byte_count, 'B')}")


@contextlib.contextmanager
def warn_on_overwrite(path: Path | None) -> Iterator[None]:
    """Print a warning after the block succeeds, if `path` existed before it."""
    existed = path is not None and path.exists()
    yield
    if existed:
        stderr_console.print(f"Overwrote the existing {path}.", style="yellow")


def print_scores(title: str, scores: Mapping[str, float], baseline: Mapping[str, float], style: str) -> None:
    """Print the scores on one line, and on the next each one's baseline, directly below it."""
    from mlcli.training.metrics import format_scores

    rows = [[escape_text(title)], ["baseline"]]
    for name, value in scores.items():
        rows[0].append(format_scores({name: value}))
        rows[1].append(format_scores({name: baseline[name]}) if name in baseline else "")
    if not baseline:
        del rows[1]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for row, row_style in zip(rows, (style, ""), strict=False):
        stdout_console.print("  ".join(map(set_cell_size, row, widths, strict=True)).rstrip(), style=row_style)


def print_json(document: Mapping[str, object]) -> None:
    print(encode_json(document))


def encode_json(value: object) -> str:
    """Encode a value as strict JSON, with null in place of NaN and infinity."""
    try:
        return json.dumps(value, allow_nan=False)
    except ValueError:  # visiting every number is slow, so it is done only when needed
        return json.dumps(_replace_non_finite(value))


def _replace_non_finite(value: object) -> object:
    if isinstance(value, dict):
        return {key: _replace_non_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_replace_non_finite(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value
