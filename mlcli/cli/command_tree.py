"""The root command group, which imports a command's module and builds its parser only when that command is used."""

import importlib
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from typer import Typer
from typer.core import TyperCommand, TyperGroup
from typer.main import get_group

from mlcli.cli.error_handling import ErrorHandlingGroup

# The module in `mlcli.cli.commands` that defines each command, in the order of `--help`.
COMMAND_MODULES = {
    "init": "init",
    "train": "train",
    "resume": "train",
    "eval": "evaluate",
    "predict": "predict",
    "runs": "runs",
    "compare": "compare",
    "sweep": "sweep",
    "report": "report",
    "pack": "pack",
    "poem": "poem",
    "sample": "sample",
    "summary": "summary",
    "gradcheck": "gradcheck",
    "layers": "reference",
    "schema": "reference",
    "export": "export",
    "import": "import_model",
    "data": "data",
    "bench": "bench",
}


class LazyCommandGroup(ErrorHandlingGroup):
    """A group of the commands in `COMMAND_MODULES`."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.commands = _LazyCommands()  # type: ignore[assignment]  # Typer only reads it

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        """List the commands for `--help`, without building their parameters."""
        commands = [TyperCommand(name, help=_load_help_text(name)) for name in self.commands]
        TyperGroup(commands=commands).format_commands(ctx, formatter)

    def list_commands(self, ctx: Any) -> list[str]:
        return list(self.commands)  # Typer's implementation would build every command


class _LazyCommands(Mapping[str, Any]):
    """A mapping from name to command, which builds the command on each access."""

    def __getitem__(self, name: str) -> Any:
        module_app = _import_module_app(name)
        parent_app = Typer(rich_markup_mode=None, pretty_exceptions_enable=False)
        parent_app.add_typer(module_app)  # adds a group if `module_app` has a name, and otherwise its commands
        return get_group(parent_app).commands[name]

    def __iter__(self) -> Iterator[str]:
        return iter(COMMAND_MODULES)

    def __len__(self) -> int:
        return len(COMMAND_MODULES)


def _import_module_app(command_name: str) -> Typer:
    return importlib.import_module(f"mlcli.cli.commands.{COMMAND_MODULES[command_name]}").app


def _load_help_text(command_name: str) -> str | None:
    module_app = _import_module_app(command_name)
    if module_app.info.name == command_name:  # a group, such as `data`
        return module_app.info.help
    (command,) = (command for command in module_app.registered_commands if command.name == command_name)
    return inspect.getdoc(command.callback)
