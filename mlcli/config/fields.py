"""Constrained field types and validators for `Settings` classes."""

import numbers
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, WithJsonSchema

from mlcli.config.registry import Registered

_INT32_MAX = 2**31 - 1
_MAX_NAME_LENGTH = 100


def ensure_list(value: Any) -> Any:
    """Wrap `value` in a list unless it already is a list or tuple."""
    return value if isinstance(value, list | tuple) else [value]


def _ensure_pair(value: Any) -> Any:
    if isinstance(value, numbers.Number):
        return value, value
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise ValueError("must be one number or [height, width]")
    return value


def _reject_boolean(value: Any) -> Any:
    """Pydantic would otherwise convert `true` to 1."""
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value


def _validate_name(name: str) -> str:
    if not name or "." in name or len(name) > _MAX_NAME_LENGTH:
        raise ValueError(f"must have 1 to {_MAX_NAME_LENGTH} characters and no dot")
    return name


def create_spec_validator(family: type[Registered]) -> PlainValidator:
    """Create the validator for a field that holds a spec of `family`, such as `adam` or `{sgd: {momentum: 0.9}}`."""
    return PlainValidator(family.from_spec, json_schema_input_type=create_schema_reference(family.family))


def create_schema_reference(definition_name: str) -> Any:
    """Create a type that appears in the config's JSON Schema as a `$ref` to `definition_name`."""
    return Annotated[Any, WithJsonSchema({"definition": definition_name})]


Integer = Annotated[int, Field(ge=-_INT32_MAX, le=_INT32_MAX), BeforeValidator(_reject_boolean)]
PositiveInt = Annotated[int, Field(ge=1, le=_INT32_MAX), BeforeValidator(_reject_boolean)]
NonNegativeInt = Annotated[int, Field(ge=0, le=_INT32_MAX), BeforeValidator(_reject_boolean)]

Number = Annotated[float, BeforeValidator(_reject_boolean)]
PositiveFloat = Annotated[float, Field(gt=0), BeforeValidator(_reject_boolean)]
NonNegativeFloat = Annotated[float, Field(ge=0), BeforeValidator(_reject_boolean)]
Fraction = Annotated[float, Field(ge=0, lt=1), BeforeValidator(_reject_boolean)]

Name = Annotated[str, AfterValidator(_validate_name)]

# (height, width). A single number sets both.
SizePair = Annotated[
    tuple[PositiveInt, PositiveInt], BeforeValidator(_ensure_pair, json_schema_input_type=int | tuple[int, int])
]
PaddingPair = Annotated[
    tuple[NonNegativeInt, NonNegativeInt], BeforeValidator(_ensure_pair, json_schema_input_type=int | tuple[int, int])
]

# Tuples of any length. A single value is accepted as a tuple of one.
Dimensions = Annotated[tuple[PositiveInt, ...], BeforeValidator(ensure_list, json_schema_input_type=int | list[int])]
Indices = Annotated[tuple[NonNegativeInt, ...], BeforeValidator(ensure_list, json_schema_input_type=int | list[int])]
Integers = Annotated[tuple[Integer, ...], BeforeValidator(ensure_list, json_schema_input_type=int | list[int])]
Names = Annotated[tuple[str, ...], BeforeValidator(ensure_list, json_schema_input_type=str | list[str])]
