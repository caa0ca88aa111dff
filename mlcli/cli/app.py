"""The entry point, and the options that precede a command's name."""

import io
import sys
from typing import Annotated

import typer

from mlcli import __version__
from mlcli.cli.command_tree import LazyCommandGroup

app = typer.Typer(
    cls=LazyCommandGroup,
    help="Train small neural networks fast on an ordinary CPU.",
    epilog="Example: mlcli train mnist",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version_and_exit(is_requested: bool) -> None:
    if is_requested:
        print(f"mlcli {__version__}")
        raise typer.Exit


@app.callback()
def _set_up_command(
    ctx: typer.Context,
    _version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version_and_exit, is_eager=True, description="Show the version."),
    ] = False,
) -> None:
    from mlcli.cli.ui.console import redirect_logging

    ctx.with_resource(redirect_logging())


def main() -> None:
    """Run the command in `sys.argv`, and exit with its status."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # A file or a pipe receives UTF-8. A terminal keeps its encoding, which may lack some characters.
            stream.reconfigure(encoding=stream.encoding if stream.isatty() else "utf-8", errors="replace")
    app(prog_name="mlcli")
