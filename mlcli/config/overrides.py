"""Applying `KEY=VALUE` arguments to a config, such as `train.lr=3e-3` or `model.layers.head.units=5`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mlcli.config.layer_names import assign_layer_names
from mlcli.config.registry import Registered, expand_short_form, split_spec
from mlcli.config.source_locations import LocatedDict, LocatedList, copy_tree
from mlcli.config.yaml import parse_yaml
from mlcli.errors import InputError, Location, suggest_names

_MAX_KEY_SEGMENTS = 200
_STRING_VALUED_KEYS = ("name", "path")  # `name=2e5` is not a number


def apply_override(
    config: LocatedDict, override: str, families: Mapping[str, type[Registered]], default_kinds: Mapping[str, str]
) -> None:
    """Set one value of `config` in place.

    Args:
        config: A loaded, unvalidated config.
        override: `KEY=VALUE`, where KEY is a dotted path and VALUE is YAML. A list item is addressed by its layer name
            or its index.
        families: For each config key that holds a spec or a list of specs, the family that they belong to.
        default_kinds: For such a key, the kind to use if the override sets a field and the config has no spec.

    Raises:
        InputError: If the override is malformed or its path does not exist. The value is not validated.
    """
    location = Location(f"the argument '{override}'")
    key, separator, value_text = override.partition("=")
    key = key.strip()
    segments = key.split(".")
    if not separator or not all(segments) or not key.isprintable() or len(segments) > _MAX_KEY_SEGMENTS:
        raise InputError("An override must have the form KEY=VALUE, as in train.epochs=10.", location)

    value = parse_yaml(value_text, location.source, with_line_numbers=False)
    if segments[-1] in _STRING_VALUED_KEYS and isinstance(value, int | float):
        value = value_text
    setter = _ValueSetter(copy_tree(value), location, families, default_kinds, _get_blocks(config))
    setter.set_value(config, segments)


def _get_blocks(config: LocatedDict) -> dict[str, Any]:
    model = config.get("model")
    if isinstance(model, dict) and isinstance(model.get("blocks"), dict):
        return model["blocks"]
    return {}


@dataclass
class _ValueSetter:
    """Follows the path of one override through a config, expanding the short-form specs on that path."""

    value: Any
    location: Location
    families: Mapping[str, type[Registered]]
    default_kinds: Mapping[str, str]
    blocks: dict[str, Any]

    def set_value(self, container: Any, segments: list[str], family: type[Registered] | None = None) -> None:
        """Set the value at `segments` below `container`. If that is a list of specs, `family` is their family."""
        if _omits_layers_segment(container, segments):
            container = container["layers"]
            family = self.families["layers"]

        segment, *remaining_segments = segments
        key: str | int
        if isinstance(container, LocatedList):
            key = self._find_item_index(container, segment, family)
        elif isinstance(container, LocatedDict):
            key = segment
            family = self.families.get(segment)
        else:
            raise InputError(f"Cannot set '{segment}': its parent is a scalar, not a mapping or list.", self.location)

        if not remaining_segments:
            container[key] = self.value
            container.locations[key] = self.location
            return

        if isinstance(container, LocatedDict) and container.get(segment) is None:
            container.set_entry(segment, self._create_default(segment, family), self.location)
        child = container[key]
        if family and not isinstance(child, list):
            kind, child = self._expand_spec(container, key, family)
            if len(remaining_segments) > 1 and remaining_segments[0] == kind:  # train.optimizer.sgd.momentum
                remaining_segments = remaining_segments[1:]
        self.set_value(child, remaining_segments, family)

    def _create_default(self, key: str, family: type[Registered] | None) -> Any:
        """Create the value of a key that is on the path but not in the config."""
        if family is None:
            return LocatedDict()
        if key not in self.default_kinds:
            raise InputError(f"Set '{key}' before setting one of its fields.", self.location)
        return self.default_kinds[key]

    def _expand_spec(self, container: Any, key: str | int, family: type[Registered]) -> tuple[str, dict[str, Any]]:
        """Rewrite the spec `container[key]` as `{kind: fields}`, and return (kind, fields)."""
        kind, value, location = split_spec(container[key], family.family, container.locations.get(key))
        fields = expand_short_form(kind, value, self._get_positional_fields(kind, family, location), location)
        spec = LocatedDict()
        spec.set_entry(kind, fields, location)
        container[key] = spec
        return kind, fields

    def _get_positional_fields(self, kind: str, family: type[Registered], location: Location | None) -> tuple[str, ...]:
        if kind not in self.blocks:
            return family.get_class(kind, location, tuple(self.blocks)).positional
        block = self.blocks[kind]
        arguments = block.get("args") if isinstance(block, dict) else None  # a block may be a bare list of layers
        return tuple(arguments) if isinstance(arguments, dict) else ()

    def _find_item_index(self, items: LocatedList, segment: str, family: type[Registered] | None) -> int:
        """Resolve `segment` as the name of an item, or else as a zero-based index."""
        names = self._get_item_names(items, family) if family else []
        if segment in names:
            return names.index(segment)
        indices = [str(index) for index in range(len(items))]
        if segment in indices:
            return int(segment)
        raise InputError(f"The list has no item '{segment}'. {suggest_names(segment, names or indices)}", self.location)

    def _get_item_names(self, specs: LocatedList, family: type[Registered]) -> list[str]:
        kinds_and_names = []
        for index, spec in enumerate(specs):
            if isinstance(spec, list):
                spec = "sequential"
            kind, fields, _ = split_spec(spec, family.family, specs.locations.get(index))
            if kind not in self.blocks:  # only the names of blocks are case-sensitive
                kind = kind.lower()
            explicit_name = None
            if isinstance(fields, dict) and fields.get("name"):
                explicit_name = str(fields["name"])
            kinds_and_names.append((kind, explicit_name))
        return assign_layer_names(kinds_and_names)


def _omits_layers_segment(container: Any, segments: list[str]) -> bool:
    """Return whether the path is short for one through `layers`, as `model.head.units` is."""
    if not isinstance(container, LocatedDict) or not isinstance(container.get("layers"), list):
        return False
    segment = segments[0]
    return len(segments) > 1 and segment not in container and segment not in ("blocks", "inputs")
