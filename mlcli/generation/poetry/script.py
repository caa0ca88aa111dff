"""Conversion between simplified and traditional Chinese characters. It preserves the length of a text."""

import functools
import json
import tempfile
from pathlib import Path

import opencc


def to_simplified(text: str) -> str:
    return _load_converter("t2s").convert(text)


def to_traditional(text: str) -> str:
    return _load_converter("s2t").convert(text)


def has_traditional_characters(text: str) -> bool:
    return to_simplified(text) != text


def find_phrase_conversions(text: str) -> list[bool]:
    """Return for each character whether `to_traditional` takes its form from a phrase that it knows."""
    conversions = zip(text, to_traditional(text), _load_phrase_converter().convert(text), strict=True)
    return [
        phrase_form != simplified or traditional != to_traditional(simplified)
        for simplified, traditional, phrase_form in conversions
    ]


def simplify_characters(characters: str) -> list[str]:
    """Simplify each character in isolation. Spaces keep OpenCC from treating neighbors as one word."""
    return list(to_simplified(" ".join(characters))[::2])


@functools.cache
def _load_converter(config_name: str) -> opencc.OpenCC:
    return opencc.OpenCC(config_name)


@functools.cache
def _load_phrase_converter() -> opencc.OpenCC:
    """Return `s2t` without its dictionary of single characters. OpenCC reads a configuration only from a file."""
    dictionary_path = Path(_load_converter("s2t").config).with_name("STPhrases.ocd2")
    config = {"name": "phrases", "conversion_chain": [{"dict": {"type": "ocd2", "file": str(dictionary_path)}}]}
    with tempfile.TemporaryDirectory() as directory:
        config_path = Path(directory, "phrases.json")
        config_path.write_text(json.dumps(config))
        return opencc.OpenCC(str(config_path))
