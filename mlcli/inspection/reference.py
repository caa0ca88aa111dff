"""The Markdown reference of layers, initializers, optimizers, schedules and losses, generated from their classes."""

import inspect
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from mlcli.config.registry import Registered, is_built_in
from mlcli.errors import InputError, suggest_names
from mlcli.inspection.schema import FAMILIES, Schema, build_field_schemas, get_description
from mlcli.layers import Layer

FAMILY_TITLES = {
    "layer": "Layers",
    "initializer": "Initializers",
    "optimizer": "Optimizers",
    "schedule": "Schedules",
    "loss": "Losses",
}
_FAMILIES_WITH_INTRODUCTION = ("schedule", "loss")  # the docstring of the base class is written for users
_SCALAR_TYPE_NAMES = ("integer", "number", "boolean", "string")
_INTRODUCTION = """\
# Reference of layers, optimizers, schedules and losses

`mlcli layers --markdown` generates this page from the classes. [Configs](configs.md) explains their syntax, and the
fields `name`, `from`, `outputs` and `repeat`, which every layer takes. A field marked *main* is the one that the short
form sets. `axis` counts the batch axis as 0, and may be negative.
"""


class FieldSummary(NamedTuple):
    name: str
    type_name: str
    default: str  # in config syntax; "required", or empty for None
    description: str


def list_registered_classes(family: type[Registered]) -> list[type[Registered]]:
    """List the classes of `family` once each, sorted by kind."""
    return sorted(set(family.registry.values()), key=lambda cls: cls.kind)


def find_registered_classes(name: str) -> list[type[Registered]]:
    """Return the class that `name` selects in each family that has one. `constant` is in two.

    Raises:
        InputError: If no family has that name.
    """
    classes = [family.registry[name.lower()] for family in FAMILIES if name.lower() in family.registry]
    if not classes:
        registered_names = dict.fromkeys(registered_name for family in FAMILIES for registered_name in family.registry)
        hint = suggest_names(name, registered_names)
        raise InputError(f"Unknown layer, initializer, optimizer, schedule or loss '{name}'. {hint}")
    return classes


def list_layers(kind: str | None = None) -> list[type[Registered]]:
    """Return the registered layer classes. Each has its `kind`, its docstring and its pydantic `model_fields`.

    Args:
        kind: Return only the layer, optimizer, schedule, loss or initializer of this name.

    Raises:
        InputError: If nothing is named `kind`.
    """
    return list_registered_classes(Layer) if kind is None else find_registered_classes(kind)


def summarize_fields(registered_class: type[Registered]) -> list[FieldSummary]:
    """Summarize the positional fields, then the declared ones, then the inherited ones.

    The fields that every layer has are omitted.
    """
    schemas = build_field_schemas(registered_class)
    omitted_names = Layer.get_field_names() if issubclass(registered_class, Layer) else []
    annotated_names = [name for base in registered_class.__mro__ for name in inspect.get_annotations(base)]
    summaries = []
    for name in dict.fromkeys([*registered_class.positional, *annotated_names]):
        if name not in schemas or name in omitted_names:
            continue
        if registered_class.model_fields[name].is_required():
            default = "required"
        elif "default" in schemas[name]:
            default = _format_default(schemas[name]["default"])
        else:
            default = ""
        description = schemas[name].get("description", "")
        summaries.append(FieldSummary(name, _format_type(schemas[name]), default, description))
    return summaries


def get_column_headers(summaries: Sequence[FieldSummary]) -> list[str]:
    """Return the headers of a table of `summaries`. The description column is omitted if it would be empty."""
    headers = ["field", "type", "default"]
    if any(field.description for field in summaries):
        headers.append("description")
    return headers


def render_reference_page() -> str:
    """Render docs/layers.md, which covers the built-in classes."""
    sections = [_INTRODUCTION]
    for family in FAMILIES:
        sections.append(f"## {FAMILY_TITLES[family.family]}\n")
        if family.family in _FAMILIES_WITH_INTRODUCTION:
            sections.append(f"{get_description(family)}\n")
        sections += [_render_class(cls) for cls in list_registered_classes(family) if is_built_in(cls)]
    return "\n".join(sections)


def _render_class(registered_class: type[Registered]) -> str:
    paragraphs = [f"### {registered_class.kind}", _escape_markdown(get_description(registered_class))]

    other_names = []
    if issubclass(registered_class, Layer):
        other_names.append(f"`mlcli.layers.{registered_class.__name__}` in Python.")
    other_names += [f"Alias: `{alias}`." for alias in registered_class.aliases]
    if other_names:
        paragraphs.append(" ".join(other_names))

    summaries = summarize_fields(registered_class)
    if summaries:
        paragraphs.append(_render_field_table(summaries, registered_class.positional))
    return "\n\n".join(paragraphs) + "\n"


def _render_field_table(summaries: Sequence[FieldSummary], positional_names: Sequence[str]) -> str:
    headers = [header.capitalize() for header in get_column_headers(summaries)]
    lines = [f"| {' | '.join(headers)} |", "|---" * len(headers) + "|"]
    for field in summaries:
        main_marker = " *main*" if field.name in positional_names[:1] else ""
        cells = [f"`{field.name}`{main_marker}", field.type_name, field.default, _escape_markdown(field.description)]
        lines.append(f"| {' | '.join(cells[: len(headers)])} |")
    return "\n".join(lines)


def _escape_markdown(text: str) -> str:
    return text.replace("|", r"\|").replace("*", r"\*")


def _format_default(value: Any) -> str:
    """Format as a config would write it. A list of equal items, such as [1, 1], is shortened to one item."""
    if isinstance(value, list) and len(set(map(str, value))) == 1:
        return _format_default(value[0])
    return json.dumps(value).replace('"', "")


def _format_type(schema: Schema) -> str:
    if "$ref" in schema:
        return str(schema["$ref"]).rpartition("/")[2]
    if "anyOf" in schema:
        return ", or ".join(map(_format_type, schema["anyOf"]))
    if "enum" in schema:
        return ", ".join(map(str, schema["enum"]))
    if "const" in schema:
        return str(schema["const"])
    if schema.get("type") == "array":
        return "pair" if schema.get("maxItems") == 2 else "list"
    return schema["type"] if schema.get("type") in _SCALAR_TYPE_NAMES else "any"
