"""Generating poems: choosing a form for each, decoding them in batches, and converting them to the output script."""

import collections
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mlcli.data.sources.poems import is_regular, split_poem_lines
from mlcli.generation.poetry.beam_search import BeamSearch, FixedToken, Hypothesis
from mlcli.generation.poetry.disambiguation import convert_prompt
from mlcli.generation.poetry.prosody import FORMS, Tone
from mlcli.generation.poetry.request import PoemRequest, PoemTemplate, create_template, normalize_punctuation
from mlcli.generation.poetry.rhymes import load_rhyme_table
from mlcli.generation.poetry.script import has_traditional_characters, to_simplified, to_traditional
from mlcli.generation.poetry.vocabulary import PoemVocabulary
from mlcli.generation.sampling import generate_tokens, load_for_generation, require_tokenizer
from mlcli.model import Model

SHIPPED_MODEL_DIRECTORY = Path(__file__).with_name("model")

_POEMS_PER_BATCH = 32
_MAX_FREE_POEM_TOKENS = 128  # including punctuation
_TONE_SYMBOLS = {Tone.LEVEL: "平", Tone.OBLIQUE: "仄", Tone.EITHER: "中"}
_UNKNOWN_TONE_SYMBOL = "？"


class Poem(NamedTuple):
    """A generated poem.

    Attributes:
        form: The pinyin name of its form, or None for a free poem that has no regular shape.
        lines: Its lines, without punctuation.
        rhyme: The name of its Pingshui rhyme group, or None if it has none.
        tones: For each line, one symbol per character: 平 level, 仄 oblique, 中 either, ？ unknown.
    """

    form: str | None
    lines: list[str]
    rhyme: str | None
    tones: list[str]


def write_poems(model: Model | None = None, **options: object) -> list[Poem]:
    """Generate Tang poems by beam search under the tone and rhyme rules of regulated verse.

    Args:
        model: A character-level language model, as `mlcli.load` returns it. Defaults to the shipped model.
        **options: The options of `mlcli poem`.

            - `start`: The first characters or lines. They are kept even where they violate a rule.
            - `acrostic`: The first character of each line, for up to eight lines.
            - `form`: `wujue` (五绝), `qijue` (七绝), `wulv` (五律) or `qilv` (七律). Defaults to a form that fits
              `start` and `acrostic`, preferring four lines.
            - `rhyme`: A level-tone group such as `十一尤` or `尤`, or any character in it.
            - `n`: The number of poems, from 1 (the default) to 10,000.
            - `script`: `simplified` or `traditional`. Defaults to simplified, unless the input has a traditional
              character.
            - `free`: If True, apply no tone or rhyme rules. Without `form` or `acrostic`, the model also chooses the
              number and length of the lines.
            - `seed`, `temperature`, `top_p`: As for `mlcli.sample`. The same options and seed give the same poems.

    Returns:
        `n` poems, each with the attributes `form`, `lines`, `rhyme` and `tones`.

    Raises:
        InputError: If an option is unknown or invalid, `start` or `acrostic` does not fit the form, the model has no
            tokenizer, or its vocabulary cannot satisfy the rules.
    """
    request = PoemRequest.from_mapping(options)
    if model is None:
        model = load_for_generation(SHIPPED_MODEL_DIRECTORY, "numpy", threads=None)
    return list(PoemGenerator(model).generate_poems(request))


class PoemGenerator:
    """Generates poems with one model, whose vocabulary is analyzed once for all requests."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._vocabulary = PoemVocabulary(require_tokenizer(model))

    def generate_poems(self, request: PoemRequest) -> Iterator[Poem]:
        """Yield `request.n` poems, decoding them one batch at a time."""
        rng = np.random.default_rng(request.seed)
        is_unconstrained = request.free and not request.form and not request.acrostic
        for batch_start in range(0, request.n, _POEMS_PER_BATCH):
            poem_count = min(_POEMS_PER_BATCH, request.n - batch_start)
            if is_unconstrained:
                yield from self._sample_free_poems(request, poem_count, rng)
            else:
                yield from self._generate_regular_poems(request, poem_count, rng)

    def _generate_regular_poems(
        self, request: PoemRequest, poem_count: int, rng: np.random.Generator
    ) -> Iterator[Poem]:
        """Choose a form for each poem, and run one beam search per distinct form."""
        templates = [create_template(request, rng) for _ in range(poem_count)]
        templates_by_form = {template.form: template for template in templates}
        counts_by_form = collections.Counter(template.form for template in templates)
        poems_by_form = {}
        for form, template in templates_by_form.items():
            poems_by_form[form] = self._fill_template(request, template, counts_by_form[form], rng)
        for template in templates:
            yield poems_by_form[template.form].pop()

    def _fill_template(
        self, request: PoemRequest, template: PoemTemplate, poem_count: int, rng: np.random.Generator
    ) -> list[Poem]:
        fixed_tokens = self._encode_fixed_characters(template)
        search = BeamSearch(self._model, self._vocabulary, template.form, fixed_tokens, request, poem_count, rng)
        return [self._create_poem(hypothesis, request, template, fixed_tokens) for hypothesis in search.run()]

    def _encode_fixed_characters(self, template: PoemTemplate) -> dict[int, FixedToken]:
        """Convert the start as the beginning of a poem, and the acrostic as a phrase, since its lines are unknown."""
        start = convert_prompt(template.prompt, self._model, self._vocabulary)
        acrostic = template.acrostic
        if not has_traditional_characters(acrostic):
            acrostic = to_traditional(acrostic)
        line_length = template.form.line_length
        characters = {line_index * line_length: character for line_index, character in enumerate(acrostic)}
        characters |= enumerate("".join(split_poem_lines(start)))
        token_ids = self._vocabulary.encode("".join(characters.values()))
        return {
            offset: FixedToken(token_id, characters[offset])
            for offset, token_id in zip(characters, token_ids, strict=True)
        }

    def _create_poem(
        self, hypothesis: Hypothesis, request: PoemRequest, template: PoemTemplate, fixed_tokens: dict[int, FixedToken]
    ) -> Poem:
        form = template.form
        characters = [self._vocabulary.characters[token_id] for token_id in hypothesis.token_ids]
        for offset, fixed_token in fixed_tokens.items():  # these may be outside the vocabulary
            characters[offset] = fixed_token.character

        lines = []
        tones = []
        for line_index in range(form.line_count):
            offsets = range(line_index * form.line_length, (line_index + 1) * form.line_length)
            line = "".join(characters[offset] for offset in offsets)
            typed_characters = [template.fixed_characters.get(offset) for offset in offsets]
            lines.append(self._convert_script(line, typed_characters, request))
            required_tones = None if request.free else hypothesis.tone_pattern.get_line_tones(line_index, len(line))
            tones.append(_format_tones(line, required_tones))

        rhyme_group = hypothesis.rhyme_group
        if rhyme_group and not _uses_traditional_script(request):
            rhyme_group = to_simplified(rhyme_group)
        return Poem(form.name, lines, rhyme_group, tones)

    def _sample_free_poems(self, request: PoemRequest, poem_count: int, rng: np.random.Generator) -> Iterator[Poem]:
        """Sample without constraints, so that the model also decides where each line and the poem end."""
        prompt = normalize_punctuation(request.start)
        traditional_prompt = convert_prompt(prompt, self._model, self._vocabulary)
        prompt_ids = self._vocabulary.encode(traditional_prompt)
        for token_ids in generate_tokens(self._model, prompt_ids, _MAX_FREE_POEM_TOKENS, poem_count, request, rng):
            text = traditional_prompt + self._vocabulary.decode(token_ids)
            lines = split_poem_lines(self._convert_script(text, prompt, request))
            tones = [_format_tones(line) for line in split_poem_lines(text)]
            yield Poem(_detect_form_name(text), lines, None, tones)

    def _convert_script(self, text: str, typed_characters: Sequence[str | None], request: PoemRequest) -> str:
        """Convert to the output script. Unless the request names a script, typed characters stay as typed."""
        if not _uses_traditional_script(request):
            text = to_simplified(text)
        elif not self._vocabulary.is_traditional:
            text = to_traditional(text)
        if request.script:
            return text
        return "".join(typed or converted for typed, converted in zip_longest(typed_characters, text))


def _uses_traditional_script(request: PoemRequest) -> bool:
    if request.script:
        return request.script == "traditional"
    return has_traditional_characters(request.start + request.acrostic)


def _detect_form_name(text: str) -> str | None:
    if not is_regular(text):
        return None
    lines = split_poem_lines(text)
    for form in FORMS:
        if form.line_count == len(lines) and form.line_length == len(lines[0]):
            return form.name
    return None


def _format_tones(line: str, required_tones: Sequence[Tone] | None = None) -> str:
    """Return one tone symbol per character. A character with two readings gets the required one."""
    symbols = []
    for position, character in enumerate(line):
        tone = load_rhyme_table().get_usual_tone(character)
        if tone == Tone.EITHER and required_tones:
            tone = required_tones[position]
        symbols.append(_UNKNOWN_TONE_SYMBOL if tone is None else _TONE_SYMBOLS[tone])
    return "".join(symbols)
