"""Error messages for pydantic's validation errors, built from each error's `type` and `ctx`."""

import re
from collections.abc import Sequence
from typing import Any

from pydantic_core import ErrorDetails

_MAX_VALUE_LENGTH = 60  # characters of a value quoted in a message

# Keyed by pydantic's error type. The placeholders are keys of the error's `ctx`.
_CONSTRAINT_TEMPLATES = {
    "bool_parsing": "must be true or false",
    "bool_type": "must be true or false",
    "dict_type": "must be a mapping",
    "enum": "must be {expected}",
    "finite_number": "must be a finite number",
    "float_parsing": "must be a number",
    "float_type": "must be a number",
    "greater_than": "must be greater than {gt}",
    "greater_than_equal": "must be greater than or equal to {ge}",
    "int_from_float": "must be an integer",
    "int_parsing": "must be an integer",
    "int_parsing_size": "must be an integer with fewer digits",
    "int_type": "must be an integer",
    "is_instance_of": "must be an instance of {class}",
    "less_than": "must be less than {lt}",
    "less_than_equal": "must be less than or equal to {le}",
    "list_type": "must be a list",
    "literal_error": "must be {expected}",
    "missing": "must have a value for every required entry",
    "model_type": "must be a mapping",
    "multiple_of": "must be a multiple of {multiple_of}",
    "path_type": "must be a path",
    "string_type": "must be a string",
    "string_unicode": "must be valid Unicode text",
    "too_long": "must have a length of at most {max_length}",
    "too_short": "must have a length of at least {min_length}",
    "tuple_type": "must be a list",
}


def format_value(value: Any) -> str:
    """Return `repr(value)`, truncated to fit in an error message."""
    text = "null" if value is None else repr(value)
    if len(text) <= _MAX_VALUE_LENGTH:
        return text
    return f"{text[: _MAX_VALUE_LENGTH - 1]}…"


def get_validator_exception(error: ErrorDetails) -> Exception | None:
    """Return the exception that a custom validator raised, or None if a built-in check failed."""
    return error.get("ctx", {}).get("error")


def describe_constraint(error: ErrorDetails) -> str:
    """Describe the violated constraint as a phrase that follows the name of a field or option.

    Args:
        error: One item of `ValidationError.errors()`.

    Returns:
        A phrase such as "must be less than 1". For a custom validator, the text of its exception.
    """
    if exception := get_validator_exception(error):
        return str(exception)
    template = _CONSTRAINT_TEMPLATES.get(error["type"])
    if template is None:
        return f"must be valid ({error['msg']})"
    context = {key: _format_bound(value) for key, value in error.get("ctx", {}).items()}
    return template.format_map(context)


def describe_field_error(error: ErrorDetails) -> str:
    """Like `describe_constraint`, but also quote the value and recognize common YAML syntax mistakes."""
    value = error["input"]
    if _is_parenthesized(value):
        # In a flow mapping the comma of "(3, 3)" ends the value, so only "(3" arrives here.
        items = value.strip("() ") if value.endswith(")") else "3, 3"
        return f"has parentheses, which YAML parses as a string. Write [{items}]."
    if isinstance(value, str):
        if re.fullmatch(r"\d+,\d+", value):
            return f"has a comma in {value!r}. Write decimals with a point, and lists in square brackets."
        if value.isdecimal() and get_validator_exception(error):
            return f"must be a number, not the string {value!r}. Remove the quotes."
    return f"{describe_constraint(error)}, not {format_value(value)}."


def select_root_cause(errors: Sequence[ErrorDetails]) -> ErrorDetails:
    """Pick the error that most likely caused the others.

    `{kernel: (3, 3)}` also creates the unknown key "3)", and a misspelled key also leaves a required field missing.
    """

    def get_rank(error: ErrorDetails) -> tuple[bool, bool]:
        return _is_parenthesized(error["input"]), error["type"] == "extra_forbidden"

    return max(errors, key=get_rank)


def _is_parenthesized(value: Any) -> bool:
    return isinstance(value, str) and value.startswith("(")


def _format_bound(value: Any) -> str:
    if isinstance(value, float):
        return str(value).removesuffix(".0")
    return str(value)
