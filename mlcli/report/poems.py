"""The title and the punctuated lines of a generated poem."""

from mlcli.data.sources.poems import get_line_punctuation
from mlcli.generation.poetry.generator import Poem
from mlcli.generation.poetry.prosody import get_poem_form


def format_poem_title(poem: Poem, include_rhyme: bool = True) -> str:
    """Join the Chinese name of the form and the rhyme group. An unconstrained poem may have neither."""
    names = []
    if poem.form:
        names.append(get_poem_form(poem.form).title)
    if include_rhyme and poem.rhyme:
        names.append(poem.rhyme)
    return " · ".join(names)


def punctuate_lines(poem: Poem) -> list[str]:
    """Append a period to the last line of each couplet and of the poem, and a comma to the others."""
    last_index = len(poem.lines) - 1
    return [line + get_line_punctuation(index, is_last=index == last_index) for index, line in enumerate(poem.lines)]
