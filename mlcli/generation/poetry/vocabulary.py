"""The tone, rhyme groups and character variants of each token of a model's vocabulary, as arrays for masking."""

import collections
import itertools
import re
from collections.abc import Callable

import numpy as np

from mlcli.data.tokenizer import SPECIAL_TOKEN_COUNT, UNKNOWN_TOKEN, Tokenizer
from mlcli.generation.poetry.prosody import Tone
from mlcli.generation.poetry.rhymes import load_rhyme_table
from mlcli.generation.poetry.script import simplify_characters, to_simplified, to_traditional

_BASIC_CJK_PATTERN = re.compile("[\u4e00-\u9fff]")  # most fonts lack the extension blocks
_ILLEGIBLE_CHARACTER = "囗"  # the corpus's placeholder for an illegible character
_SPECIAL_TOKEN_PLACEHOLDER = "\0"
_MAX_VARIANTS = 4
_SCRIPT_DETECTION_TOKEN_COUNT = 300


class PoemVocabulary:
    """Prosodic properties of the V tokens of a tokenizer.

    A mask is added to logits: it holds 0 for allowed tokens and -inf for the others. Variants are tokens whose
    characters have the same simplified form.

    Attributes:
        tokenizer: The model's tokenizer.
        characters: The standard form of each token's character.
        is_traditional: Whether the model was trained on traditional characters.
        variant_ids: (V, 5) each token, then its four most frequent variants, repeated if it has fewer.
        canonical_ids: (V,) the most frequent variant of each token.
        tones: (V,) the usual `Tone` of each token, or 0 if it is unknown.
        tone_masks: (4, V) the mask for each required `Tone`, indexed by its value.
        rhyme_group_names: The names of the G level-tone rhyme groups.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        rhyme_table = load_rhyme_table()
        self.tokenizer = tokenizer
        self.characters = [_SPECIAL_TOKEN_PLACEHOLDER] * SPECIAL_TOKEN_COUNT
        self.characters += [rhyme_table.standard_forms.get(character, character) for character in tokenizer.characters]
        frequent_characters = "".join(self.characters[SPECIAL_TOKEN_COUNT:_SCRIPT_DETECTION_TOKEN_COUNT])
        self.is_traditional = _is_mostly_traditional(frequent_characters)

        # OpenCC cannot convert text that contains null characters.
        simplified_characters = simplify_characters("".join(self.characters).replace(_SPECIAL_TOKEN_PLACEHOLDER, "-"))
        self._ids_by_simplified: dict[str, list[int]] = collections.defaultdict(list)  # most frequent first
        for token_id, simplified in enumerate(simplified_characters):
            self._ids_by_simplified[simplified].append(token_id)
        self.variant_ids = self._build_variant_table(simplified_characters)
        self.canonical_ids = self.variant_ids[:, 1]

        self.tones = np.array([rhyme_table.get_usual_tone(character) or 0 for character in self.characters])
        is_generatable = np.array([_is_generatable(character) for character in simplified_characters])
        is_level = is_generatable & ((self.tones & Tone.LEVEL) > 0)
        is_oblique = is_generatable & ((self.tones & Tone.OBLIQUE) > 0)
        is_allowed = np.zeros((Tone.EITHER + 1, len(self)), bool)
        is_allowed[Tone.LEVEL] = is_level
        is_allowed[Tone.OBLIQUE] = is_oblique
        is_allowed[Tone.EITHER] = is_generatable  # includes characters of unknown tone
        self.tone_masks = _to_additive_mask(is_allowed)

        self.rhyme_group_names = list(rhyme_table.level_groups)
        self._is_rhyme_word = np.zeros((len(self.rhyme_group_names), len(self)), bool)  # (G, V)
        for group_index, name in enumerate(self.rhyme_group_names):
            rhyme_words = set(rhyme_table.rhyme_words[name])
            self._is_rhyme_word[group_index] = [character in rhyme_words for character in self.characters]
        self._is_rhyme_word &= is_level

    def __len__(self) -> int:
        return len(self.characters)

    def build_rhyme_masks(self, min_word_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Build the masks for rhyme positions.

        Args:
            min_word_count: How many distinct rhyme words a group needs for a poem's first rhyme to select it.

        Returns:
            (G + 1, V) masks, one per group and a last one for a poem whose group is not chosen yet; and (V,) the group
            that each token selects as a poem's first rhyme.
        """
        word_counts = np.array([len(set(self.canonical_ids[is_member])) for is_member in self._is_rhyme_word])
        selects_group = self._is_rhyme_word & (word_counts >= min_word_count)[:, None]
        is_allowed = np.vstack([self._is_rhyme_word, selects_group.any(axis=0)])
        return _to_additive_mask(is_allowed), selects_group.argmax(axis=0)

    def get_variants(self, simplified: str) -> str:
        """Return the characters of the vocabulary that have the form `simplified`, the most frequent first."""
        return "".join(self.characters[token_id] for token_id in self._ids_by_simplified.get(simplified, ()))

    def encode(self, text: str) -> list[int]:
        """Return the token ID of each character, or of its most frequent variant if the vocabulary lacks it."""
        token_ids = []
        for character, simplified in zip(text, simplify_characters(text), strict=True):
            candidate_ids = self._ids_by_simplified.get(simplified, [UNKNOWN_TOKEN])
            exact_ids = [token_id for token_id in candidate_ids if self.characters[token_id] == character]
            token_ids.append(exact_ids[0] if exact_ids else candidate_ids[0])
        return token_ids

    def decode(self, token_ids: list[int]) -> str:
        """Convert token IDs to standard characters, dropping special tokens."""
        return "".join(self.characters[token_id] for token_id in token_ids).replace(_SPECIAL_TOKEN_PLACEHOLDER, "")

    def _build_variant_table(self, simplified_characters: list[str]) -> np.ndarray:
        rows = []
        for token_id, simplified in enumerate(simplified_characters):
            repeated_variants = itertools.cycle(self._ids_by_simplified[simplified])
            rows.append([token_id, *itertools.islice(repeated_variants, _MAX_VARIANTS)])
        return np.array(rows)


def _is_generatable(character: str) -> bool:
    return _BASIC_CJK_PATTERN.match(character) is not None and character != _ILLEGIBLE_CHARACTER


def _is_mostly_traditional(text: str) -> bool:
    return _count_converted_characters(text, to_simplified) >= _count_converted_characters(text, to_traditional)


def _count_converted_characters(text: str, convert: Callable[[str], str]) -> int:
    return sum(original != converted for original, converted in zip(text, convert(text), strict=True))


def _to_additive_mask(is_allowed: np.ndarray) -> np.ndarray:
    return np.where(is_allowed, 0, -np.inf).astype(np.float32)
