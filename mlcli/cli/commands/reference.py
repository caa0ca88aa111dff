"""`mlcli layers` and `mlcli schema`: the reference of what a config can contain."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, TypedDict

from typer import Argument, Option, Typer

from mlcli.cli.completion import complete_kind
from mlcli.cli.options import JsonOption
from mlcli.cli.startup import suspend_garbage_collection
from mlcli.errors import InputError

if TYPE_CHECKING:
    from mlcli.config.registry import Registered

app = Typer()


class KindEntry(TypedDict):
    kind: str
    description: str
    fields: dict[str, dict[str, Any]]  # the JSON Schema of each field


class LayersDocument(TypedDict):
    layers: list[KindEntry]


@app.command("layers", epilog="Example: mlcli layers conv2d")
def run_layers_command(
    kind_name: Annotated[
        str | None,
        Argument(
            metavar="KIND",
            description="A layer, optimizer, schedule, loss or initializer.",
            autocompletion=complete_kind,
        ),
    ] = None,
    as_markdown: Annotated[bool, Option("--markdown", description="Print the full reference as Markdown.")] = False,
    as_json: JsonOption = False,
) -> None:
    """List the layers, or describe one."""
    with suspend_garbage_collection():
        from mlcli import list_layers
        from mlcli.cli.ui.console import print_json
        from mlcli.inspection.reference import render_reference_page

    if as_markdown:
        if kind_name or as_json:
            raise InputError("--markdown prints the full reference, and cannot be combined with KIND or --json.")
        print(render_reference_page(), end="")
        return
    classes = list_layers(kind_name)
    if as_json:
        print_json(LayersDocument(layers=[_build_kind_entry(cls) for cls in classes]))
    elif kind_name is None:
        _print_overview(classes)
    else:
        _print_descriptions(classes)


@app.command("schema", epilog="Example: mlcli schema > mlcli.schema.json")
def run_schema_command(_as_json: JsonOption = False) -> None:
    """Print the JSON Schema of configs, for editor completion.

    The output is JSON with or without --json.
    """
    with suspend_garbage_collection():
        from mlcli.cli.ui.console import print_json
        from mlcli.inspection.schema import build_config_schema

    print_json(build_config_schema())


def _build_kind_entry(cls: type[Registered]) -> KindEntry:
    from mlcli.inspection.schema import build_field_schemas, get_description

    return {"kind": cls.kind, "description": get_description(cls), "fields": build_field_schemas(cls)}


def _print_overview(layer_classes: Sequence[type[Registered]]) -> None:
    from rich.text import Text

    from mlcli.cli.ui.console import stdout_console
    from mlcli.cli.ui.tables import create_table
    from mlcli.inspection.reference import FAMILY_TITLES, list_registered_classes, summarize_fields
    from mlcli.inspection.schema import FAMILIES
    from mlcli.layers import Layer

    table = create_table("kind", "fields", text_column_count=2)
    table.columns[0].no_wrap = True
    for cls in layer_classes:
        table.add_row(Text(cls.kind, "bold"), ", ".join(field.name for field in summarize_fields(cls)))
    stdout_console.print(table, "", sep="\n")
    for base_class in FAMILIES:
        if base_class is not Layer:
            kind_names = ", ".join(cls.kind for cls in list_registered_classes(base_class))
            stdout_console.print(f"{FAMILY_TITLES[base_class.family]}: {kind_names}")
    stdout_console.print("\nEvery layer also accepts name, from, outputs and repeat.", style="dim")
    stdout_console.print("Run `mlcli layers KIND` for details.", style="dim")


def _print_descriptions(classes: Sequence[type[Registered]]) -> None:
    from rich.text import Text

    from mlcli.cli.ui.console import stdout_console
    from mlcli.cli.ui.tables import create_table
    from mlcli.inspection.reference import get_column_headers, summarize_fields
    from mlcli.inspection.schema import get_description

    for index, cls in enumerate(classes):
        if index > 0:
            stdout_console.print()
        stdout_console.print(Text.assemble((cls.kind, "bold"), (f"  {cls.family}", "dim")))
        for paragraph in get_description(cls).split("\n\n"):
            stdout_console.print(f"\n{' '.join(paragraph.splitlines())}", soft_wrap=False)
        rows = summarize_fields(cls)
        if rows:
            headers = get_column_headers(rows)
            table = create_table(*headers, text_column_count=len(headers))
            table.columns[0].no_wrap = True
            for row in rows:
                table.add_row(*row[: len(headers)])
            stdout_console.print("", table, sep="\n")
        if cls.positional:
            stdout_console.print(f"\n`{cls.kind}: VALUE` sets {cls.positional[0]}.", style="dim")
