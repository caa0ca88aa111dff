from pathlib import Path
from typing import Annotated, Literal

import pytest
from pydantic import Field, TypeAdapter, ValidationError

from mlcli import InputError
from mlcli.config.base import Settings
from mlcli.config.fields import Fraction, Name, NonNegativeFloat, PositiveFloat, PositiveInt, SizePair
from mlcli.config.validation import describe_constraint


@pytest.mark.parametrize(
    ("field_type", "value", "expected"),
    [
        (int, "x", "must be an integer"),
        (int, 2.5, "must be an integer"),
        (int, [], "must be an integer"),
        (float, "x", "must be a number"),
        (bool, "maybe", "must be true or false"),
        (str, 1, "must be a string"),
        (Path, 1, "must be a path"),
        (tuple[int, ...], 1, "must be a list"),
        (dict[str, int], 1, "must be a mapping"),
        (Literal["a", "b"], "c", "must be 'a' or 'b'"),
        (PositiveInt, 2**31, "must be less than or equal to 2147483647"),
        (PositiveFloat, 0, "must be greater than 0"),
        (NonNegativeFloat, -1, "must be greater than or equal to 0"),
        (Fraction, 1, "must be less than 1"),
        (Annotated[float, Field(le=0.5)], 1, "must be less than or equal to 0.5"),
        (Annotated[float, Field(allow_inf_nan=False)], float("inf"), "must be a finite number"),
        (Annotated[list[int], Field(max_length=1)], [1, 2], "must have a length of at most 1"),
        (Name, "a.b", "must have 1 to 100 characters and no dot"),
        (bytes, 1, "must be valid (Input should be a valid bytes)"),
    ],
)
def test_describe_constraint(field_type, value, expected):
    with pytest.raises(ValidationError) as error:
        TypeAdapter(field_type).validate_python(value)
    assert describe_constraint(error.value.errors()[0]) == expected


class PoolConfig(Settings):
    kernel: SizePair


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ({"kernel": 0}, "pool: 'kernel' must be greater than or equal to 1, not 0."),
        ({"kernel": None}, "pool: 'kernel' must be one number or [height, width], not null."),
        ({"kernel": "3"}, "pool: 'kernel' must be a number, not the string '3'. Remove the quotes."),
        ({"kernel": "(2, 4)"}, "pool: 'kernel' has parentheses, which YAML parses as a string. Write [2, 4]."),
        ({"kernal": 3}, "pool has no field 'kernal'. Did you mean 'kernel'?"),
        ({}, "pool requires the field 'kernel'. Add it."),
    ],
)
def test_settings_error_names_the_field_and_value(fields, expected_message):
    with pytest.raises(InputError) as error:
        PoolConfig(**fields)
    assert error.value.message == expected_message
