"""An independent checker of the rules of regulated verse. It shares only the rhyme table's groups with the decoder."""

import itertools
import json
from pathlib import Path

import opencc

import mlcli.generation.poetry

RHYME_TABLE = json.loads(Path(mlcli.generation.poetry.__file__).with_name("pingshui.json").read_text(encoding="utf-8"))
LEVEL_GROUPS = RHYME_TABLE["level"]
LEVEL_CHARACTERS = set("".join(LEVEL_GROUPS.values()))
OBLIQUE_CHARACTERS = set("".join(RHYME_TABLE["oblique"].values()))
FORM_SHAPES = {"wujue": (4, 5), "qijue": (4, 7), "wulv": (8, 5), "qilv": (8, 7)}  # (lines, characters per line)

LEVEL = "平"
OBLIQUE = "仄"
UNKNOWN = "?"
# The tone of each line's second character: opposite within a couplet (对), and equal between couplets (粘).
SECOND_TONE_SEQUENCES = ("平仄仄平平仄仄平", "仄平平仄仄平平仄")

to_simplified = opencc.OpenCC("t2s").convert


def find_rule_violations(form_name, lines, first_checked_line=0):
    """List the rules that a poem in traditional characters violates, ignoring tones and rhymes of earlier lines."""
    line_count, line_length = FORM_SHAPES[form_name]
    if len(lines) != line_count or any(len(line) != line_length for line in lines):
        return ["shape"]

    checked_indices = range(first_checked_line, line_count)
    rhyme_words = [lines[index][-1] for index in checked_indices if index % 2 == 1]
    rhyme_groups = [members for members in LEVEL_GROUPS.values() if set(rhyme_words) <= set(members)]
    second_tones = {}
    for index in checked_indices:
        final_tone = LEVEL if index % 2 == 1 else OBLIQUE
        second_tones[index] = find_valid_second_tones(lines[index], final_tone)

    # The first line may also rhyme, and then ends in a level tone.
    if first_checked_line == 0 and any(lines[0][-1] in members for members in rhyme_groups):
        rhyming_second_tones = find_valid_second_tones(lines[0], LEVEL)
        if rhyming_second_tones:
            second_tones[0] |= rhyming_second_tones
            rhyme_words.append(lines[0][-1])

    violations = []
    if not any(matches_sequence(second_tones, sequence) for sequence in SECOND_TONE_SEQUENCES):
        violations.append("tones")
    if not rhyme_groups:
        violations.append("rhyme")
    if len({to_simplified(word) for word in rhyme_words}) < len(rhyme_words):
        violations.append("repeated rhyme word")
    if len(set(lines)) < len(lines):
        violations.append("repeated line")
    return violations


def matches_sequence(second_tones, sequence):
    return all(sequence[index] in tones for index, tones in second_tones.items())


def find_valid_second_tones(line, final_tone):
    """Return the tones that the second character has in the readings of `line` that satisfy the rules of a line."""
    readings = ("".join(tones) for tones in itertools.product(*map(get_possible_tones, line)))
    return {tones[1] for tones in readings if tones[-1] == final_tone and is_valid_line(tones)}


def get_possible_tones(character):
    """A character that is not in the table is UNKNOWN, which fails wherever its tone matters."""
    tones = []
    if character in LEVEL_CHARACTERS:
        tones.append(LEVEL)
    if character in OBLIQUE_CHARACTERS:
        tones.append(OBLIQUE)
    return tones or [UNKNOWN]


def is_valid_line(tones):
    even_tones = tones[1::2]
    alternates = UNKNOWN not in even_tones and all(left != right for left, right in itertools.pairwise(even_tones))
    ends_in_three_equal_tones = set(tones[-3:]) - {UNKNOWN} == {tones[-1]}
    has_isolated_level_tone = tones[-2:] == OBLIQUE + LEVEL and LEVEL not in (tones[-5], tones[-3])
    return alternates and not ends_in_three_equal_tones and not has_isolated_level_tone
