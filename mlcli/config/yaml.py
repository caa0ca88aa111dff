"""Parsing and writing the YAML of configs.

Unlike `yaml.safe_load`, the parser reads `1e-4` as a number and `no` as a string, rejects duplicate keys, records
the line of every entry, and limits the size and depth of a document.
"""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from mlcli.config.source_locations import LocatedDict, LocatedList, get_entry_location, get_node_size
from mlcli.errors import InputError, Location
from mlcli.utils.encoding import read_text

MAX_BYTES = 1_000_000
MAX_DEPTH = 270  # enough for the deepest allowed nesting of container layers
MAX_VALUES = 500_000  # with aliases expanded

_INTEGER_PATTERN = re.compile(r"[-+]?[0-9]{1,18}(_[0-9]{3}){0,5}")
_FLOAT_PATTERN = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")
_KEYWORD_VALUES = {"": None, "~": None, "null": None, "true": True, "false": False}
_STRING_VALUED_KEYS = ("name", "path", "from", "extends")  # `name: 007` keeps its zeros
_STRING_TAG = "tag:yaml.org,2002:str"
_MAPPING_TAG = "tag:yaml.org,2002:map"
_MERGE_KEY = "<<"
_DEPTH_LIMIT_MESSAGE = f"The config nests more than {MAX_DEPTH} levels deep, which is the limit."


class FlowMapping(dict[str, Any]):
    """A mapping that `dump_yaml` always writes in flow style, `{key: value}`."""


def read_yaml_file(path: Path, referenced_at: Location | None = None) -> Any:
    """Parse a YAML file. If it cannot be opened, the error has the location `referenced_at`."""
    return parse_yaml(read_text(path, MAX_BYTES, referenced_at), str(path))


def parse_yaml(text: str, source: str, with_line_numbers: bool = True) -> Any:
    """Parse one YAML document into `LocatedDict`s, `LocatedList`s and scalars.

    Args:
        text: The document.
        source: The origin of the text in error messages, such as a file name.
        with_line_numbers: If False, locations name only `source`.

    Returns:
        The root value, or None for an empty document.

    Raises:
        InputError: If the text is not valid YAML or exceeds a limit.
    """
    lines = text.splitlines()

    def get_mark_location(mark: Any) -> Location:
        if not with_line_numbers or not lines:
            return Location(source)
        line_index = min(mark.line, len(lines) - 1)
        return Location(source, line_index + 1, lines[line_index])

    builder = _TreeBuilder()
    loader_class: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    try:
        for event in yaml.parse(text, loader_class):
            builder.handle_event(event, get_mark_location(event.start_mark))
    except yaml.MarkedYAMLError as error:
        message = _describe_syntax_error(error, with_line_numbers)
        raise InputError(message, get_mark_location(error.problem_mark)) from None
    except (yaml.YAMLError, UnicodeError) as error:
        reason = str(error).splitlines()[0]
        raise InputError(f"Cannot parse the text as YAML: {reason}.", Location(source)) from None
    return builder.documents[0] if builder.documents else None


def dump_yaml(value: Any) -> str:
    """Serialize plain values to YAML that `parse_yaml` reads back unchanged."""
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True, default_flow_style=None, width=120)


def _describe_syntax_error(error: yaml.MarkedYAMLError, with_line_numbers: bool) -> str:
    if "nesting depth" in str(error.problem):  # the scanner looks ahead, so it can reach its own limit before ours
        return _DEPTH_LIMIT_MESSAGE
    context = ""
    if error.context_mark and with_line_numbers:
        context = f" ({error.context}, from line {error.context_mark.line + 1})"
    hint = "Check the indentation (spaces, not tabs), the brackets, and the space after each colon."
    return f"Invalid YAML: {error.problem}{context}. {hint}"


def _parse_plain_scalar(text: str) -> Any:
    """Convert an unquoted scalar to an int, float, bool, None or str."""
    if _INTEGER_PATTERN.fullmatch(text):
        return int(text)
    if _FLOAT_PATTERN.fullmatch(text):
        return float(text)
    return _KEYWORD_VALUES.get(text.lower(), text)


class _Subtree(NamedTuple):
    """A completely parsed value, with the size and depth that it has once aliases are expanded."""

    value: Any
    size: int
    depth: int


@dataclass
class _OpenCollection:
    """A mapping or list whose end event has not arrived yet."""

    value: LocatedDict | LocatedList
    anchor: str | None = None
    location: Location | None = None
    size: int = 1
    max_child_depth: int = 0
    pending_key: str | None = None  # the key whose value comes next
    pending_key_location: Location | None = None


class _TreeBuilder:
    """Builds values from parser events without recursion, so that limits apply before a deep or large tree exists."""

    def __init__(self) -> None:
        self.documents = LocatedList()
        self._stack = [_OpenCollection(self.documents)]
        self._anchors: dict[str | None, _Subtree] = {}

    def handle_event(self, event: yaml.Event, location: Location) -> None:
        if getattr(event, "tag", None) not in (None, "!", _STRING_TAG):
            raise InputError("YAML tags are not allowed in a config. Write a plain value.", location)
        match event:
            case yaml.ScalarEvent():
                self._add_scalar(event, location)
            case yaml.AliasEvent():
                self._add_alias(event.anchor, location)
            case yaml.CollectionStartEvent():
                self._open_collection(event, location)
            case yaml.CollectionEndEvent():
                self._close_collection()
            case yaml.DocumentEndEvent() if len(self.documents) > 1 and self.documents[-1] is not None:
                raise InputError("A config must be one YAML document. Remove the second '---'.", location)

    def _add_scalar(self, event: yaml.ScalarEvent, location: Location) -> None:
        if "\0" in event.value:
            raise InputError("No name or path can contain the null character \\0. Write paths with /.", location)
        is_unquoted = event.implicit[0]
        value = _parse_plain_scalar(event.value) if is_unquoted else event.value
        if value is not None and self._stack[-1].pending_key in _STRING_VALUED_KEYS:
            value = event.value
        self._add_subtree(_Subtree(value, get_node_size(value), depth=0), event.anchor, location)

    def _add_alias(self, anchor: str | None, location: Location) -> None:
        if anchor not in self._anchors:
            raise InputError(f"The alias *{anchor} requires a complete value marked &{anchor} above it.", location)
        self._add_subtree(self._anchors[anchor], None, location)

    def _open_collection(self, event: yaml.CollectionStartEvent, location: Location) -> None:
        self._check_depth(1, location)
        value = LocatedDict() if isinstance(event, yaml.MappingStartEvent) else LocatedList()
        self._stack.append(_OpenCollection(value, event.anchor, location))

    def _close_collection(self) -> None:
        collection = self._stack.pop()
        if isinstance(collection.value, LocatedDict) and _MERGE_KEY in collection.value:
            _expand_merge_key(collection.value)
        subtree = _Subtree(collection.value, collection.size, collection.max_child_depth + 1)
        self._add_subtree(subtree, collection.anchor, collection.location)

    def _check_depth(self, added_depth: int, location: Location | None) -> None:
        if len(self._stack) + added_depth > MAX_DEPTH:
            raise InputError(_DEPTH_LIMIT_MESSAGE, location)

    def _add_subtree(self, subtree: _Subtree, anchor: str | None, location: Location | None) -> None:
        """Add `subtree` to the innermost open collection as its next item, key or value."""
        if anchor is not None:
            self._anchors[anchor] = subtree
        self._check_depth(subtree.depth, location)
        parent = self._stack[-1]
        parent.size += subtree.size
        parent.max_child_depth = max(parent.max_child_depth, subtree.depth)
        if parent.size > MAX_VALUES:
            raise InputError(f"The config has more than {MAX_VALUES:,} values, which is the limit.", location)

        if isinstance(parent.value, LocatedList):
            parent.value.locations[len(parent.value)] = location
            parent.value.append(subtree.value)
        elif parent.pending_key is None:
            parent.pending_key = _validate_key(subtree.value, parent.value, location)
            parent.pending_key_location = location
        else:
            parent.value.set_entry(parent.pending_key, subtree.value, parent.pending_key_location)
            parent.pending_key = None


def _validate_key(value: Any, mapping: LocatedDict, location: Location | None) -> str:
    """Convert `value` to a string key that `mapping` does not have yet."""
    if isinstance(value, dict | list):
        raise InputError("A key must be a name, not a list or a mapping.", location)
    key = str(value)
    if key in mapping:
        first_location = mapping.locations[key]
        both_lines = f", here and on line {first_location.line}" if first_location and first_location.line else ""
        raise InputError(f"The key '{key}' is given twice{both_lines}. Remove one.", location)
    return key


def _expand_merge_key(mapping: LocatedDict) -> None:
    """Replace `<<: source` with the entries of `source`, a mapping or a list of them, that `mapping` lacks."""
    sources = mapping.pop(_MERGE_KEY)
    if not isinstance(sources, list):
        sources = [sources]
    for source in sources:
        if not isinstance(source, dict):
            raise InputError("'<<' can only merge mappings.", get_entry_location(mapping, _MERGE_KEY))
        for key, value in source.items():
            if key not in mapping:
                mapping.set_entry(key, value, get_entry_location(source, key))


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_str(self, data: str) -> yaml.ScalarNode:
        # Only double quotes preserve every kind of line break.
        needs_quotes = _parse_plain_scalar(data) != data or not data.isprintable()
        return self.represent_scalar(_STRING_TAG, data, style='"' if needs_quotes else None)

    def represent_flow_mapping(self, data: FlowMapping) -> yaml.MappingNode:
        return self.represent_mapping(_MAPPING_TAG, data, flow_style=True)


_Dumper.add_representer(str, _Dumper.represent_str)
_Dumper.add_representer(FlowMapping, _Dumper.represent_flow_mapping)
_Dumper.add_representer(LocatedDict, _Dumper.represent_dict)
_Dumper.add_representer(LocatedList, _Dumper.represent_list)
