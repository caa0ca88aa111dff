"""Registries of the classes that a config selects by name, and the spec syntax that they share.

A spec names a registered class and sets its fields:

    relu                   a bare name uses the defaults
    dense: {units: 10}     a mapping sets fields by name
    dense: 10              the short form: any other value sets the main field
"""

import logging
from typing import Any, ClassVar, Self

from mlcli.config.base import Settings
from mlcli.config.source_locations import LocatedDict, get_entry_location
from mlcli.config.validation import format_value
from mlcli.errors import InputError, Location, suggest_names

logger = logging.getLogger(__name__)


class Registered(Settings):
    """Base of the classes that a config selects by name.

    Each direct subclass, such as `Layer` or `Optimizer`, is a family with its own registry. Defining a class that
    sets `kind` adds it to the registry of its family.

    If the name is taken, the new class replaces the old one and a warning is logged. Redefining the same class, as
    re-running a notebook cell does, logs nothing. A user's class always takes precedence over a built-in one, so that
    adding a built-in name breaks no program.

    Attributes:
        kind: The name of the class in configs, matched case-insensitively.
        aliases: Alternative names. Subclasses do not register inherited aliases.
        registry: The classes of the family, by lowercase name and alias.
        family: The name of the family in error messages and in the JSON Schema. Unless the direct subclass sets it,
            it is the lowercase name of that class.
    """

    kind: ClassVar[str] = ""
    aliases: ClassVar[tuple[str, ...]] = ()
    registry: ClassVar[dict[str, Any]]
    family: ClassVar[str]

    @classmethod
    def __pydantic_init_subclass__(cls, **_: Any) -> None:
        if Registered in cls.__bases__:
            cls.registry = {}
            cls.family = cls.__dict__.get("family") or cls.__name__.lower()
        if cls.__dict__.get("kind"):
            for name in (cls.kind, *cls.__dict__.get("aliases", ())):
                _register_class(cls, name.lower())

    @classmethod
    def get_display_name(cls) -> str:
        return cls.kind or cls.__name__.lower()

    @classmethod
    def get_class(cls, name: str, location: Location | None = None, extra_names: tuple[str, ...] = ()) -> type[Self]:
        """Look up a class of this family.

        Args:
            name: Its kind or an alias, in any letter case.
            location: Where `name` was written.
            extra_names: Other valid names, such as those of blocks, for the error message to suggest.

        Raises:
            InputError: If `name` is not registered.
        """
        if name.lower() not in cls.registry:
            raise InputError(
                f"Unknown {cls.family} '{name}'. {suggest_names(name, [*cls.registry, *extra_names])}", location
            )
        registered_class: type[Self] = cls.registry[name.lower()]
        return registered_class

    @classmethod
    def from_spec(cls, spec: Any, location: Location | None = None) -> Self:
        """Instantiate the class that `spec` names. An instance of this family is returned as is.

        Raises:
            InputError: If the spec is malformed, or has an unknown name or an invalid field.
        """
        if isinstance(spec, cls):
            return spec
        name, value, location = split_spec(spec, cls.family, location)
        registered_class = cls.get_class(name, location)
        fields = expand_short_form(name, value, registered_class.positional, location)
        return registered_class.from_mapping(fields, location)

    def to_config(self, include_defaults: bool = False) -> Any:
        """Serialize to a spec that `from_spec` accepts."""
        fields = super().to_config(include_defaults)
        if not fields:
            return self.get_display_name()
        return {self.get_display_name(): fields}


def is_built_in(cls: type) -> bool:
    return cls.__module__.startswith("mlcli.")


def _register_class(new_class: type[Registered], name: str) -> None:
    old_class = new_class.registry.get(name, new_class)
    if is_built_in(new_class) and not is_built_in(old_class):
        return
    new_path = _get_import_path(new_class)
    old_path = _get_import_path(old_class)
    if new_path != old_path:
        logger.warning("%s replaces %s as the %s '%s'.", new_path, old_path, new_class.family, name)
    new_class.registry[name] = new_class


def _get_import_path(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def split_spec(spec: Any, family: str, location: Location | None) -> tuple[str, Any, Location | None]:
    """Split a spec into its name, its value (None for a bare name) and its location.

    Args:
        spec: A name, or a mapping with one key.
        family: What the spec selects, such as "layer", for the error message.
        location: Used if the spec has no location of its own.

    Raises:
        InputError: If the spec is malformed.
    """
    if isinstance(spec, str):
        if ":" in spec or "：" in spec:
            raise InputError(f"Write '{spec}' with an ASCII colon and a space after it.", location)
        return spec, None, location
    if not isinstance(spec, dict) or not spec:
        raise InputError(
            f"Expected the {family}'s name, or name: {{field: value}}, not {format_value(spec)}.", location
        )
    name, *extra_keys = spec
    if extra_keys:
        extra_key = extra_keys[0]
        raise InputError(
            f"'{extra_key}' is at the same level as '{name}'. Nest it, as in {name}: {{{extra_key}: …}}, "
            "or start a new list item with '-'.",
            get_entry_location(spec, extra_key, location),
        )
    return str(name), spec[name], get_entry_location(spec, name, location)


def expand_short_form(name: str, value: Any, positional: tuple[str, ...], location: Location | None) -> dict[str, Any]:
    """Convert the value of the spec `name: value` to a mapping of fields. `positional[0]` is the main field.

    Raises:
        InputError: If `value` is in short form but `positional` is empty.
    """
    if isinstance(value, dict):
        return value
    fields = LocatedDict()
    if value is None:
        return fields
    if not positional:
        raise InputError(f"{name} has no short form. Name the field, as in {name}: {{field: value}}.", location)
    fields.set_entry(positional[0], value, location)
    return fields
