"""Properties that hold for every command of the tree."""

import collections
import importlib
import logging
import pkgutil
import re
import shlex
import subprocess
import sys

import pytest
from typer.main import get_command

from mlcli.cli import commands
from mlcli.cli.app import app
from mlcli.cli.command_tree import COMMAND_MODULES
from tests.cli.helpers import DOCS_DIRECTORY


def walk_commands(command, name="mlcli"):
    yield name, command
    for child_name, child in getattr(command, "commands", {}).items():
        yield from walk_commands(child, f"{name} {child_name}")


ALL_COMMANDS = dict(walk_commands(get_command(app)))
LEAF_COMMANDS = {name: command for name, command in ALL_COMMANDS.items() if not hasattr(command, "commands")}


def get_options_by_flag(command):
    return {flag: option for option in command.params for flag in option.opts if flag.startswith("-")}


@pytest.mark.parametrize("name", ALL_COMMANDS)
def test_help_ends_with_an_example_that_parses(name, run_cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    help_text = run_cli(*name.split()[1:], "--help").out
    assert not re.search(r"[a-z,]\.\.\.$", help_text, re.MULTILINE), "a command's summary is truncated"

    example = help_text.splitlines()[-1].strip().removeprefix("Example: ").partition(" > ")[0]
    assert example.startswith(name)
    (leaf_name,) = (leaf_name for leaf_name in LEAF_COMMANDS if f"{example} ".startswith(f"{leaf_name} "))
    ctx = LEAF_COMMANDS[leaf_name].make_context(leaf_name, shlex.split(example.removeprefix(leaf_name)))
    assert ctx.args == []


@pytest.mark.parametrize("name", LEAF_COMMANDS)
def test_command_has_the_shared_options_and_is_documented(name):
    options = get_options_by_flag(LEAF_COMMANDS[name])
    assert "--json" in options
    assert ("--device" in options) == ("--threads" in options)
    assert all(parameter.help for parameter in LEAF_COMMANDS[name].params)
    documentation = (DOCS_DIRECTORY / "commands.md").read_text(encoding="utf-8")
    assert [term for term in (f"`{name}", *options) if term not in documentation] == []


@pytest.mark.parametrize(
    "flag", ["--device", "--threads", "--json", "--checkpoint", "--workers", "--hosts", "--timeout", "--top-p"]
)
def test_shared_option_is_identical_in_every_command(flag):
    commands_by_variant = collections.defaultdict(list)
    for name, command in LEAF_COMMANDS.items():
        if option := get_options_by_flag(command).get(flag):
            description = option.help.partition("  [default")[0]
            commands_by_variant[option.metavar, description, option.min, option.max].append(name)
    assert len(commands_by_variant) == 1, commands_by_variant


def test_every_defined_command_is_in_the_tree():
    modules_by_command = {}
    for module_info in pkgutil.iter_modules(commands.__path__):
        module_app = importlib.import_module(f"{commands.__name__}.{module_info.name}").app
        is_group = isinstance(module_app.info.name, str)
        for definition in [module_app.info] if is_group else module_app.registered_commands:
            modules_by_command[definition.name] = module_info.name
    assert modules_by_command == COMMAND_MODULES


def test_root_help_lists_each_command_with_its_summary(run_cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    rows = run_cli("--help").out.partition("Commands:\n")[2].partition("\n\n")[0].splitlines()
    expected = [[name, ALL_COMMANDS[f"mlcli {name}"].help.splitlines()[0]] for name in COMMAND_MODULES]
    assert [row.split(maxsplit=1) for row in rows] == expected


def list_imported_modules(*arguments):
    script = "import sys; from mlcli.cli.app import app; app(standalone_mode=False); print(*sys.modules)"
    return subprocess.check_output([sys.executable, "-c", script, *arguments], text=True).split()


def test_help_imports_no_heavy_module():
    modules = list_imported_modules("--help")
    assert "typer" in modules
    assert not {"matplotlib", "mlcli.training", "numba", "numpy", "polars", "pydantic", "rich"}.intersection(modules)


def test_command_imports_no_other_command():
    modules = list_imported_modules("train", "--help")
    assert [name for name in modules if name.startswith("mlcli.cli.commands.")] == ["mlcli.cli.commands.train"]


@pytest.mark.parametrize(("directory", "status"), [(".", 0), ("nowhere", 2)])
def test_command_leaves_the_logger_unchanged(directory, status, run_mlcli, monkeypatch):
    logger = logging.getLogger("mlcli")
    user_handler = logging.NullHandler()
    monkeypatch.setattr(logger, "handlers", [user_handler])
    monkeypatch.setattr(logger, "propagate", True)
    monkeypatch.setattr(logger, "level", logging.ERROR)
    run_mlcli("runs", directory, status=status)
    assert logger.handlers == [user_handler]
    assert logger.propagate
    assert logger.level == logging.ERROR


def test_log_records_go_to_stderr_only_during_a_command(run_mlcli, monkeypatch, capsys):
    logger = logging.getLogger("mlcli.example")
    monkeypatch.setattr("mlcli.cli.commands.runs._print_runs", lambda *_: logger.info("during the command"))
    assert run_mlcli("runs").err == "during the command\n"
    logger.info("after the command")
    assert capsys.readouterr().err == ""
