"""The options of a poem request, and the form and fixed characters that follow from them."""

import re
from typing import Annotated, Literal, NamedTuple

import numpy as np
from pydantic import Field

from mlcli.config.fields import PositiveInt
from mlcli.data.sources.poems import HAN_RANGES, get_line_punctuation
from mlcli.errors import InputError
from mlcli.generation.poetry.prosody import FORMS, PoemForm, get_poem_form
from mlcli.generation.sampling import SamplingOptions

MAX_POEM_COUNT = 10_000

_LINE_SEPARATORS = "，。？！、；：,.?!;:"
_IGNORED_CHARACTERS = r"\s「」『』“”‘’\"'"
_REGULAR_LINE_LENGTHS = frozenset(form.line_length for form in FORMS)


class PoemRequest(SamplingOptions):
    """The options of `write_poems`, which documents them."""

    start: str = ""
    acrostic: str = ""
    form: str | None = None
    rhyme: str | None = None
    n: Annotated[PositiveInt, Field(le=MAX_POEM_COUNT)] = 1
    script: Literal["simplified", "traditional"] | None = None
    free: bool = False


class PoemTemplate(NamedTuple):
    form: PoemForm
    fixed_characters: dict[int, str]  # as the user typed them, by offset: line_index * line_length + position
    prompt: str  # the start, punctuated at the form's line ends
    acrostic: str  # without punctuation


def create_template(request: PoemRequest, rng: np.random.Generator) -> PoemTemplate:
    """Choose a form that fits the request, and assign offsets to the characters of `start` and `acrostic`.

    Raises:
        InputError: If they fit no form, or conflict with each other.
    """
    start_lines = _split_start(request.start)
    acrostic = _extract_han_characters(request.acrostic, "acrostic")
    start = "".join(start_lines)
    forms = _find_compatible_forms(start_lines, acrostic, request.form)
    form = _choose_form(forms, len(start), rng)

    fixed_characters = dict(enumerate(start))
    for line_index, acrostic_character in enumerate(acrostic):
        first_character = fixed_characters.setdefault(line_index * form.line_length, acrostic_character)
        if first_character != acrostic_character:
            raise InputError(
                f"Line {line_index + 1} begins with {first_character} in 'start', but with {acrostic_character} in "
                "'acrostic'. Change one of them."
            )
    lines = [start[offset : offset + form.line_length] for offset in range(0, len(start), form.line_length)]
    return PoemTemplate(form, fixed_characters, normalize_punctuation("，".join(lines)), acrostic)


def normalize_punctuation(start: str) -> str:
    """Punctuate the complete lines of `start` as the training corpus does."""
    *complete_lines, last_line = _split_start(start)
    nonempty_lines = [line for line in complete_lines if line]
    return "".join(line + get_line_punctuation(index) for index, line in enumerate(nonempty_lines)) + last_line


def _split_start(start: str) -> list[str]:
    """Split at punctuation. The last item is the unterminated line, which may be empty."""
    return [_extract_han_characters(line, "start") for line in re.split(f"[{_LINE_SEPARATORS}]", start)]


def _extract_han_characters(text: str, option_name: str) -> str:
    """Remove punctuation and whitespace, and raise `InputError` for any other character that is not Chinese."""
    characters = re.sub(f"[{_LINE_SEPARATORS}{_IGNORED_CHARACTERS}]", "", text)
    if invalid := re.search(f"[^{HAN_RANGES}]", characters):
        raise InputError(f"'{option_name}' may contain only Chinese characters and punctuation, not {invalid[0]!r}.")
    return characters


def _find_compatible_forms(start_lines: list[str], acrostic: str, form_name: str | None) -> list[PoemForm]:
    """Return the forms that match the complete lines of the start, and are long enough for it and the acrostic."""
    forms = list(FORMS) if form_name is None else [get_poem_form(form_name)]
    line_lengths = {len(line) for line in start_lines[:-1]} & _REGULAR_LINE_LENGTHS
    forms = [form for form in forms if line_lengths <= {form.line_length}]
    if not forms:
        lengths = " and ".join(map(str, sorted(line_lengths)))
        raise InputError(f"'start' has lines of {lengths} characters, which do not fit {form_name or 'one form'}.")

    largest_form = forms[-1]
    start_length = sum(map(len, start_lines))
    forms = [form for form in forms if start_length <= form.character_count and len(acrostic) <= form.line_count]
    if not forms:
        capacity = f"{largest_form.line_count} lines of {largest_form.line_length} characters"
        if len(acrostic) > largest_form.line_count:
            raise InputError(f"'acrostic' has {len(acrostic)} characters, which is too long for {capacity}.")
        raise InputError(f"'start' has {start_length} characters, which is too long for {capacity}.")
    return forms


def _choose_form(forms: list[PoemForm], start_length: int, rng: np.random.Generator) -> PoemForm:
    """Choose the form with the lowest cost, breaking ties at random."""

    def get_cost(form: PoemForm) -> tuple[bool, bool, bool, int]:
        ends_within_line = start_length % form.line_length > 0
        exceeds_first_line = start_length > form.line_length
        fills_poem = start_length >= form.character_count
        return ends_within_line, exceeds_first_line, fills_poem, form.line_count

    min_cost = min(map(get_cost, forms))
    best_forms = [form for form in forms if get_cost(form) == min_cost]
    return best_forms[rng.integers(len(best_forms))]
