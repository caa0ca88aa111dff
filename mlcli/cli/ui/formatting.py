"""Formatting that only the terminal needs. `mlcli.utils.formatting` has what the HTML report shares."""

import math
from collections.abc import Mapping

from mlcli.training.metrics import format_score, get_main_score_name
from mlcli.utils.formatting import MISSING_VALUE, format_duration

RUN_STATUS_COLORS = {
    "finished": "green",
    "running": "cyan",
    "interrupted": "yellow",
    "killed": "yellow",
    "failed": "red",
    "damaged": "red",
}

_IDEOGRAPHIC_SPACE = "\u3000"  # harmless and common in Chinese text, but rejected by str.isprintable


def escape_text(value: object) -> str:
    """Convert a value to one line of text in which control characters, which a terminal would execute, are escaped."""
    text = str(value)
    if text.isprintable():
        return text
    return "".join(map(_escape_character, text))


def escape_multiline_text(text: str) -> str:
    """Like `escape_text`, but keep line breaks and expand tabs."""
    return "\n".join(map(escape_text, text.expandtabs(4).split("\n")))


def _escape_character(character: str) -> str:
    if character.isprintable() or character == _IDEOGRAPHIC_SPACE:
        return character
    return character.encode("unicode_escape").decode("ascii")


def format_time_left(seconds: float) -> str:
    """Format an estimate of the remaining time, in whole seconds."""
    if seconds >= 60:
        return f"{format_duration(seconds)} left"
    return f"{math.ceil(seconds)} s left"


def format_main_score(scores: Mapping[str, float]) -> str:
    """Format the one score that represents a run in a listing."""
    name = get_main_score_name(scores)
    return MISSING_VALUE if name is None else f"{name} {format_score(name, scores[name])}"
