"""The four forms of regulated Tang verse, and their patterns of level (平) and oblique (仄) tones.

Line indices and positions within a line count from 0.
"""

from enum import IntFlag
from typing import NamedTuple

from mlcli.errors import InputError


class Tone(IntFlag):
    """A set of tones, so `a & b` is nonzero if they are compatible."""

    LEVEL = 1
    OBLIQUE = 2
    EITHER = 3

    @property
    def opposite(self) -> Tone:
        return Tone(Tone.EITHER - self)


class PoemForm(NamedTuple):
    name: str  # in pinyin
    title: str  # in simplified characters
    line_count: int
    line_length: int  # in characters

    @property
    def character_count(self) -> int:
        return self.line_count * self.line_length


FORMS = (
    PoemForm("wujue", "五绝", line_count=4, line_length=5),
    PoemForm("qijue", "七绝", line_count=4, line_length=7),
    PoemForm("wulv", "五律", line_count=8, line_length=5),
    PoemForm("qilv", "七律", line_count=8, line_length=7),
)


def get_poem_form(name: str) -> PoemForm:
    """Look up a form by its pinyin name or its title in either script, or raise `InputError`."""
    normalized_name = name.lower().replace("絕", "绝").replace("ü", "v")
    for form in FORMS:
        if normalized_name in (form.name, form.title):
            return form
    choices = ", ".join(f"{form.name} ({form.title})" for form in FORMS)
    raise InputError(f"Unknown form '{name}'. Choose from: {choices}.")


class TonePattern(NamedTuple):
    """The two choices that determine every required tone of a regulated poem."""

    opening_tone: Tone  # of the second character of the first line
    first_line_rhymes: bool

    def is_rhyming_line(self, line_index: int) -> bool:
        if line_index == 0:
            return self.first_line_rhymes
        return line_index % 2 == 1

    def get_line_tones(self, line_index: int, line_length: int) -> list[Tone]:
        """Return the required tone at each position of a line."""
        # The lines of a couplet have opposite tones (对), and a couplet starts with the tones of the line before (粘).
        tone = self.opening_tone
        if line_index % 4 in (1, 2):
            tone = tone.opposite

        tones = [Tone.EITHER] * line_length
        for position in range(1, line_length, 2):  # the second, fourth and sixth characters alternate
            tones[position] = tone
            tone = tone.opposite
        tones[-1] = Tone.LEVEL if self.is_rhyming_line(line_index) else Tone.OBLIQUE
        if tones[-2] == tones[-1]:  # a line must not end in three equal tones (三平调, 三仄尾)
            tones[-3] = tones[-1].opposite
        return tones


TONE_PATTERNS = (
    TonePattern(Tone.LEVEL, first_line_rhymes=False),
    TonePattern(Tone.LEVEL, first_line_rhymes=True),
    TonePattern(Tone.OBLIQUE, first_line_rhymes=False),
    TonePattern(Tone.OBLIQUE, first_line_rhymes=True),
)


def can_isolate_level_tone(line_tones: list[Tone]) -> bool:
    """Return whether a line with these required tones is subject to the rule against an isolated level tone (孤平).

    In a line that ends ⊙平⊙仄平, at least one of the two free positions ⊙ must be level.
    """
    return line_tones[-2:] == [Tone.OBLIQUE, Tone.LEVEL]
