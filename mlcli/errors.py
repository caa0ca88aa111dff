"""The exception types, and the source location that an error can point to."""

import difflib
from collections.abc import Iterable
from typing import NamedTuple

_MAX_QUOTED_CHARACTERS = 200
_MAX_LISTED_NAMES = 60


class Location(NamedTuple):
    """A line of a file, or a command-line argument."""

    source: str
    line: int | None = None
    text: str = ""  # the content of that line

    def __str__(self) -> str:
        return self.source if self.line is None else f"{self.source}, line {self.line}"


class InputError(ValueError):
    """A config, file, array or option is invalid. Commands exit with status 2.

    Attributes:
        message: The cause and how to fix it.
        location: The file and line, or the argument, that holds the invalid value, if known.
    """

    def __init__(self, message: str, location: Location | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.location = location

    def __str__(self) -> str:
        if self.location is None:
            return self.message
        text = f"{self.location}: {self.message}"
        if self.location.text:
            text += f"\n    {self.location.text.strip()[:_MAX_QUOTED_CHARACTERS]}"
        return text


class UnreadableFileError(InputError):
    """A file of one sample is corrupt. A caller that has other samples may name it and continue."""


class TrainingError(RuntimeError):
    """Training failed after it started, for example by divergence or a full disk. Commands exit with status 1."""


def suggest_names(unknown_name: object, valid_names: Iterable[str]) -> str:
    """Return a hint that gives the closest of `valid_names`, or lists them if none is close."""
    names = list(valid_names)
    if not names:
        return "There are none."
    closest_names = difflib.get_close_matches(str(unknown_name).lower(), names, n=1)
    if closest_names:
        return f"Did you mean '{closest_names[0]}'?"
    return f"Choose from: {', '.join(names[:_MAX_LISTED_NAMES])}."
