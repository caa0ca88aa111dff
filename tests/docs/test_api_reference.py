"""docs/api.md is current and complete. tests/cli/commands/test_reference.py checks docs/layers.md."""

import re

from typer.main import get_command

import mlcli
from mlcli.cli.app import app
from tests.docs.helpers import DOCS_DIRECTORY, is_importable, read_page
from tools.build_api_reference import FUNCTION_BY_COMMAND, PAGE_PATH, SECTIONS, STABLE_OPERATIONS, render_page

DOCUMENTED_PATHS = [entry.path for entries in SECTIONS.values() for entry in entries]


def test_api_page_is_up_to_date():
    assert render_page() == read_page(PAGE_PATH), (
        "docs/api.md is out of date. Regenerate it with `python tools/build_api_reference.py`."
    )


def test_every_public_name_is_documented():
    public_paths = {f"mlcli.{name}" for name in mlcli.__all__} - {"mlcli.layers"}  # docs/layers.md covers the module
    assert public_paths - set(DOCUMENTED_PATHS) == set(), "Add them to SECTIONS in tools/build_api_reference.py."


def test_every_command_has_a_public_function():
    commands = set()
    for name, command in get_command(app).commands.items():
        subcommands = getattr(command, "commands", ())
        commands.update([f"{name} {subcommand}" for subcommand in subcommands] or [name])
    assert FUNCTION_BY_COMMAND.keys() == commands
    assert set(FUNCTION_BY_COMMAND.values()) <= set(mlcli.__all__)


def test_documented_names_are_importable():
    assert [path for path in DOCUMENTED_PATHS if not is_importable(path)] == []


def test_layer_guide_lists_exactly_the_stable_operations():
    table_rows = re.findall(r"^\| `ops\..*", read_page(DOCS_DIRECTORY / "writing-a-layer.md"), re.MULTILINE)
    assert set(re.findall(r"`ops\.(\w+)", "".join(table_rows))) == set(STABLE_OPERATIONS)
