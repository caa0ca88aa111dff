"""`Settings`, the base class of every config section, layer, optimizer, schedule and loss."""

from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, PrivateAttr, ValidationError
from pydantic_core import ErrorDetails

from mlcli.config import validation
from mlcli.config.source_locations import get_entry_location
from mlcli.errors import InputError, Location, suggest_names


class FieldError(InputError):
    """Raised for an invalid field. `path` holds the keys that lead from the settings to the invalid value."""

    def __init__(self, message: str, path: tuple[Any, ...], location: Location | None = None) -> None:
        super().__init__(message, location)
        self.path = path


class Settings(BaseModel):
    """An immutable pydantic model that raises `InputError` and records where each field was written.

    Attributes:
        positional: The fields that the constructor accepts as positional arguments, in order. The first is the main
            field, which the short form of a spec sets.
    """

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        validate_by_name=True,
        defer_build=True,
    )
    positional: ClassVar[tuple[str, ...]] = ()
    _location: Location | None = PrivateAttr(None)
    _field_locations: dict[str, Location | None] = PrivateAttr(default_factory=dict)

    def __init__(self, /, *arguments: Any, **fields: Any) -> None:
        if len(arguments) > len(self.positional):
            raise TypeError(
                f"{type(self).__name__} takes {len(self.positional)} positional arguments, but got {len(arguments)}. "
                "Pass the others by keyword."
            )
        positional_fields = dict(zip(self.positional, arguments, strict=False))
        try:
            super().__init__(**positional_fields, **fields)
        except ValidationError as error:
            raise self._create_field_error(validation.select_root_cause(error.errors())) from None

    @classmethod
    def from_mapping(cls, mapping: Any, location: Location | None = None) -> Self:
        """Validate a mapping from a config.

        Args:
            mapping: Field values by name. None selects all defaults, and an instance of `cls` is returned as is.
            location: Where the mapping was written. Used for fields that have no location of their own.

        Raises:
            InputError: If a field is unknown, missing or invalid. The error has the line of that field.
        """
        if isinstance(mapping, cls):
            return mapping
        if mapping is None:
            mapping = {}
        if not isinstance(mapping, dict):
            example = f"{{{cls.get_field_names()[0]}: …}}"
            message = (
                f"{cls.get_display_name()} must be a mapping such as {example}, not {validation.format_value(mapping)}."
            )
            raise InputError(message, location)
        try:
            settings = cls(**{str(key): value for key, value in mapping.items()})
        except FieldError as error:
            field_location = error.location or _find_nested_location(mapping, error.path, location)
            raise InputError(error.message, field_location) from None
        settings._location = location
        settings._field_locations = getattr(mapping, "locations", {})
        return settings

    @classmethod
    def get_display_name(cls) -> str:
        """Return the name of these settings in error messages: "train" for `TrainConfig`, unless overridden."""
        return cls.__name__.removesuffix("Config").lower()

    @classmethod
    def get_field_names(cls) -> list[str]:
        """Return the field names as a config writes them: `from`, not `from_`."""
        return [field.alias or name for name, field in cls.model_fields.items()]

    @classmethod
    def suggest_field(cls, unknown_field: Any, /) -> str:
        """Return the sentence that ends the error for an unknown field."""
        return suggest_names(unknown_field, cls.get_field_names())

    def get_location(self, field: str | None = None) -> Location | None:
        """Return where `field` was written, falling back to where the whole mapping was written."""
        return self._field_locations.get(field or "") or self._location

    def to_config(self, include_defaults: bool = False) -> Any:
        """Serialize to plain values that `from_mapping` accepts. Fields that are None are omitted.

        Args:
            include_defaults: If True, also write the fields that were not set explicitly.
        """
        config = {}
        for name, field in type(self).model_fields.items():
            value = getattr(self, name)
            if value is not None and (include_defaults or name in self.model_fields_set):
                config[field.alias or name] = to_plain_value(value, include_defaults)
        return config

    @classmethod
    def _create_field_error(cls, error: ErrorDetails) -> FieldError:
        path = error["loc"]
        exception = validation.get_validator_exception(error)
        if isinstance(exception, InputError):  # raised by nested settings, so the message is complete
            return FieldError(exception.message, path, exception.location)
        if not path:  # raised by a model validator
            return FieldError(f"{cls.get_display_name()}: {exception or error['msg']}.", path)
        field = path[0]
        if error["type"] == "extra_forbidden":
            return FieldError(f"{cls.get_display_name()} has no field '{field}'. {cls.suggest_field(field)}", path)
        if error["type"] == "missing" and len(path) == 1:
            return FieldError(f"{cls.get_display_name()} requires the field '{field}'. Add it.", path)
        return FieldError(f"{cls.get_display_name()}: '{field}' {validation.describe_field_error(error)}", path)


def to_plain_value(value: Any, include_defaults: bool = False) -> Any:
    """Recursively convert settings, tuples and paths to the dicts, lists and strings that YAML can hold."""
    if isinstance(value, Settings):
        return value.to_config(include_defaults)
    if isinstance(value, dict):
        return {key: to_plain_value(item, include_defaults) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_plain_value(item, include_defaults) for item in value]
    if isinstance(value, Path):
        return str(value)
    return value


def _find_nested_location(container: Any, path: tuple[Any, ...], location: Location | None) -> Location | None:
    """Return the location of the innermost entry on `path` that has one, or else `location`."""
    for key in path:
        location = get_entry_location(container, key, location)
        container = container.get(key) if isinstance(container, dict) else None
    return location
