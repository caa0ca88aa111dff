"""The Pingshui rhyme table. `tools/build_rhymes.py` generates `pingshui.json` and documents its fields."""

import functools
import json
from pathlib import Path
from typing import Any

from mlcli.errors import InputError
from mlcli.generation.poetry.prosody import Tone
from mlcli.generation.poetry.script import to_simplified, to_traditional

RHYME_TABLE_PATH = Path(__file__).with_name("pingshui.json")


class RhymeTable:
    """The tones and rhyme groups of characters.

    Attributes:
        level_groups: The characters of each level-tone rhyme group, by group name.
        rhyme_words: For each of these groups, the characters that Tang poets rhymed on in that group.
        standard_forms: The modern standard form of each variant character.
    """

    def __init__(self, content: dict[str, Any]) -> None:
        self.level_groups: dict[str, str] = content["level"]
        self.rhyme_words: dict[str, str] = content["rhyme_words"]
        self.standard_forms: dict[str, str] = content["standard"]

        level_characters = set("".join(content["level"].values()))
        oblique_characters = set("".join(content["oblique"].values()))
        self._tones = dict.fromkeys(level_characters, Tone.LEVEL)
        self._tones |= dict.fromkeys(oblique_characters, Tone.OBLIQUE)
        self._tones |= dict.fromkeys(level_characters & oblique_characters, Tone.EITHER)
        self._dominant_tones = dict.fromkeys(content["usually_level"], Tone.LEVEL)
        self._dominant_tones |= dict.fromkeys(content["usually_oblique"], Tone.OBLIQUE)

    def get_tone(self, character: str) -> Tone | None:
        """Return the tones of all readings of `character`, or None if it is not in the table."""
        return self._tones.get(character)

    def get_usual_tone(self, character: str) -> Tone | None:
        """Like `get_tone`, but ignore a reading that poets rarely used."""
        return self._dominant_tones.get(character) or self._tones.get(character)

    def get_groups(self, character: str) -> list[str]:
        """Return the level-tone groups that contain `character`, starting with those in which it is a rhyme word."""
        names = [name for name, members in self.level_groups.items() if character in members]
        return sorted(names, key=lambda name: character not in self.rhyme_words[name])

    def find_group(self, rhyme: str) -> str:
        """Resolve a group name such as 十一尤 or 尤, or any level-tone character, to the group's full name.

        Raises:
            InputError: If no level-tone group matches.
        """
        text = rhyme.strip()
        query = to_simplified(text)
        if len(query) > 1:
            query = query.replace("声", "")  # 下平声十一尤 is 下平十一尤
        matching_names = [name for name in self.level_groups if to_simplified(name).endswith(query)]
        if query and matching_names:
            return min(matching_names, key=len)
        if len(text) == 1:
            # 征 is a rhyme word itself, and not short for 徵. 听 is rare, and stands for the rhyme word 聽.
            forms = text + to_traditional(text)
            names = [name for form in forms for name in self.level_groups if form in self.rhyme_words[name]]
            names += [name for form in forms for name in self.get_groups(form)]
            if names:
                return names[0]
        choices = " ".join(to_simplified(name[-1]) for name in self.level_groups)
        raise InputError(f"'{rhyme}' is not a level-tone rhyme. Give a character such as 秋, or a group: {choices}.")


@functools.cache
def load_rhyme_table() -> RhymeTable:
    return RhymeTable(json.loads(RHYME_TABLE_PATH.read_text(encoding="utf-8")))
