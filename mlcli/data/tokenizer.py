"""A character-level tokenizer."""

import collections
from collections.abc import Iterable
from typing import Self

START_TOKEN = 0
END_TOKEN = 1
UNKNOWN_TOKEN = 2
SPECIAL_TOKEN_COUNT = 3

_MIN_CHARACTER_COUNT = 2  # rarer characters map to UNKNOWN_TOKEN, which gives the model training examples of it


class Tokenizer:
    """Maps each character to one token ID.

    Args:
        characters: The vocabulary. `characters[i]` has the ID `SPECIAL_TOKEN_COUNT + i`.
        has_end_token: Whether training sequences end with END_TOKEN, as poems do and continuous text does not.
    """

    def __init__(self, characters: str, has_end_token: bool = True) -> None:
        self.characters = characters
        self.has_end_token = has_end_token
        self.token_ids = {character: token_id for token_id, character in enumerate(characters, SPECIAL_TOKEN_COUNT)}

    @classmethod
    def fit(cls, texts: Iterable[str]) -> Self:
        """Build the vocabulary of `texts`, ordered by descending frequency and then by code point."""
        counts = collections.Counter("".join(texts))
        characters = [character for character, count in counts.items() if count >= _MIN_CHARACTER_COUNT]
        characters.sort(key=lambda character: (-counts[character], character))
        return cls("".join(characters))

    def __len__(self) -> int:
        """Return the vocabulary size, including special tokens."""
        return SPECIAL_TOKEN_COUNT + len(self.characters)

    def encode(self, text: str) -> list[int]:
        return [self.token_ids.get(character, UNKNOWN_TOKEN) for character in text]

    def decode(self, token_ids: Iterable[int]) -> str:
        """Convert token IDs to text, skipping special tokens."""
        return "".join(
            self.characters[token - SPECIAL_TOKEN_COUNT] for token in token_ids if token >= SPECIAL_TOKEN_COUNT
        )
