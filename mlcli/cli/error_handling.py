"""Conversion of expected exceptions into one error message and an exit status, without a traceback."""

import contextlib
import enum
import signal
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NoReturn

import typer
from typer.core import TyperGroup

from mlcli.errors import InputError, TrainingError

if TYPE_CHECKING:
    from pydantic_core import ErrorDetails


class ExitStatus(enum.IntEnum):
    FAILURE = 1
    BAD_INPUT = 2
    INTERRUPTED = 130  # 128 + SIGINT
    BROKEN_PIPE = 141  # 128 + SIGPIPE


class ErrorHandlingGroup(TyperGroup):
    """The root command group. Every command is parsed in `make_context` or `invoke`, and runs in `invoke`."""

    def make_context(self, *args: Any, **kwargs: Any) -> Any:
        with _interrupt_on_termination(), _exit_on_error():
            return super().make_context(*args, **kwargs)

    def invoke(self, ctx: Any) -> None:
        with _interrupt_on_termination(), _exit_on_error():
            super().invoke(ctx)


@contextlib.contextmanager
def _interrupt_on_termination() -> Iterator[None]:
    """Raise KeyboardInterrupt on SIGTERM, and on SIGHUP unless it is ignored, as under `nohup`."""
    signal_numbers = [signal.SIGTERM]
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal_numbers.append(signal.SIGHUP)
    with contextlib.ExitStack() as stack:
        for signal_number in signal_numbers:
            previous_handler = signal.signal(signal_number, signal.default_int_handler)
            stack.callback(signal.signal, signal_number, previous_handler)
        yield


@contextlib.contextmanager
def _exit_on_error() -> Iterator[None]:
    try:
        try:
            yield
        finally:
            _flush_stdout()
    except typer.TyperException as error:
        _exit_with_usage_error(error)
    except InputError as error:
        _exit_with_error(ExitStatus.BAD_INPUT, str(error))
    except TrainingError as error:
        _exit_with_error(ExitStatus.FAILURE, str(error))
    except MemoryError:
        _exit_with_error(ExitStatus.FAILURE, "Out of memory. Reduce the batch size or the model size.")
    except BrokenPipeError:
        sys.exit(ExitStatus.BROKEN_PIPE)
    except OSError as error:
        if error.filename:
            _exit_with_error(ExitStatus.BAD_INPUT, f"{error.filename}: {error.strerror}.")
        _exit_with_error(ExitStatus.FAILURE, f"{error.strerror or error}.")
    except KeyboardInterrupt as interrupt:
        from mlcli.cli.ui.console import stderr_console

        stderr_console.print(f"Interrupted. {interrupt}".rstrip(), style="yellow")
        sys.exit(ExitStatus.INTERRUPTED)


def _flush_stdout() -> None:
    """Raise for a closed pipe or a full disk here, where it can be handled, instead of at interpreter exit."""
    try:
        print(end="", flush=True)  # unlike sys.stdout.flush(), this works if sys.stdout is None
    except OSError:
        from mlcli.cli.ui.console import redirect_to_devnull

        redirect_to_devnull(sys.stdout)
        raise


def _exit_with_usage_error(error: typer.TyperException) -> NoReturn:
    """Report a parsing error together with the command's example."""
    from pydantic import ValidationError

    message = error.format_message()
    ctx = getattr(error, "ctx", None)
    if ctx is None:
        _exit_with_error(ExitStatus.BAD_INPUT, message)
    if message == ctx.get_help():  # a group was called without a subcommand, and Typer prints its help
        raise error
    if isinstance(error, typer.BadParameter) and error.param and isinstance(error.__cause__, ValidationError):
        message = _format_validation_error(error.param.opts[0], error.__cause__.errors()[0])
    _exit_with_error(ExitStatus.BAD_INPUT, message, ctx.command.epilog, f"See `{ctx.command_path} --help` for usage.")


def _format_validation_error(option_name: str, details: ErrorDetails) -> str:
    """Describe an invalid option value in the same style as an invalid config field."""
    from mlcli.config.validation import describe_constraint, get_validator_exception

    if get_validator_exception(details):
        return f"{option_name}: {describe_constraint(details)}"
    return f"{option_name} {describe_constraint(details)}, not '{details['input']}'."


def _exit_with_error(status: ExitStatus, message: str, *hints: str) -> NoReturn:
    from mlcli.cli.ui.console import print_error

    print_error(message, *hints)
    sys.exit(status)
