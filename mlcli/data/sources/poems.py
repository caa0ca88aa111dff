"""Classical Chinese poems: parsing, cleaning, and the sources `poems` and `tang`."""

import hashlib
import itertools
import json
import logging
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self

from pydantic import Field, model_validator

from mlcli.data.sources.text import (
    MAX_FILE_BYTES,
    Corpus,
    LanguageModelSource,
    draw_random_indices,
    find_text_files,
    find_typical_file,
)
from mlcli.data.tokenizer import END_TOKEN, START_TOKEN, Tokenizer
from mlcli.errors import InputError, Location
from mlcli.utils.encoding import read_text

# The Unicode ranges of Han characters, for use inside a regex character class.
HAN_RANGES = "\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
LINE_TERMINATORS = "，。？！"

# Compiled on first use, by the cache of `re`: the Han ranges take milliseconds, which every command would pay.
_CLEAN_TEXT_PATTERN = f"[{HAN_RANGES}{LINE_TERMINATORS}]+"
_EDITORIAL_CHARACTER_PATTERN = rf"[^{HAN_RANGES}{LINE_TERMINATORS}\s,.?!]"

_TERMINATOR = re.compile(f"[{LINE_TERMINATORS}]")
_NOTE_BRACKET = re.compile("([（〖）〗])")
_FOOTNOTE_MARK = re.compile(r"[\[［][一二三四五六七八九十○〇\d]{1,4}[\]］]")
# Maps punctuation to LINE_TERMINATORS and full-width parentheses, and deletes quotation marks.
_PUNCTUATION_TABLE = str.maketrans(",.?!;；、：:()", "，。？！，，，，，（）", "「」『』“”‘’\"'《》〈〉")
_HASH_BUCKET_COUNT = 256
_MAX_INSPECTED_POEMS = 200

logger = logging.getLogger(__name__)


class PoemSource(LanguageModelSource):
    """Poems in .txt files, or in the JSON format of the chinese-poetry project. Each poem is one document."""

    kind = "poems"
    has_end_token = True
    suffixes = (".json", ".txt")
    split_method = "whole poems"

    regular: bool | None = Field(
        default=None, description="Use only poems that have one of the four regular forms and needed no cleaning."
    )
    extra: bool | None = Field(
        default=None,
        description="With `regular`, add the other poems to the training split, without extending the vocabulary.",
    )

    @classmethod
    def recognizes_path(cls, path: Path) -> bool:
        """Accept files whose first entries are mostly poems with lines of one length, which prose does not have."""
        file = find_typical_file(path, cls.suffixes)
        if file is None:
            return False
        try:
            raw_texts = filter(None, parse_poems(read_text(file, MAX_FILE_BYTES), file))
            poems = [clean_poem(text) for text in itertools.islice(raw_texts, _MAX_INSPECTED_POEMS)]
        except InputError:
            return False
        verse_count = sum(len(set(map(len, split_poem_lines(poem.text)))) == 1 for poem in poems if poem)
        return 2 * verse_count > len(poems)

    def read_documents(self, path: Path, location: Location | None = None) -> list[str]:
        return list(_read_poems(self, path, location))

    def split_corpus(self, seed: int) -> Corpus:
        test_documents = self.read_test_documents()
        poems = _read_poems(self, self.locate_data(), self.get_location("path"))
        selected = list(poems)
        if self.regular:
            selected = [text for text, was_clean in poems.items() if was_clean and is_regular(text)]

        train, validation, test = _split_by_hash(selected, self.validation, self.test_fraction)
        train = _remove_variants(train, test_documents)
        train = [train[index] for index in draw_random_indices(len(train), self.limit, seed)]
        tokenizer = Tokenizer.fit(train)
        if self.extra:
            extra_poems = sorted(poems.keys() - set(selected))
            train = [*train, *extra_poems][: self.limit]
            train = _remove_variants(train, [*validation, *test, *test_documents])
        return Corpus(train, validation, test_documents or test, tokenizer)

    def tokenize_document(self, document: str, tokenizer: Tokenizer) -> Iterator[list[int]]:
        """Cut a long poem after a sentence where possible. Only its last segment ends with END_TOKEN."""
        length = self.max_characters
        segments = re.findall(rf".{{1,{length}}}(?:$|(?<=[。？！]))|.{{{length}}}", document)
        for index, segment in enumerate(segments):
            token_ids = [START_TOKEN, *tokenizer.encode(segment)]
            if index == len(segments) - 1:
                token_ids.append(END_TOKEN)
            yield token_ids

    @model_validator(mode="after")
    def _validate_extra(self) -> Self:
        if self.extra and not self.regular:
            raise ValueError("extra=true requires regular=true")
        return self


class TangSource(PoemSource):
    """The Complete Tang Poems."""

    kind = "tang"
    requires_path = False


class CleanedPoem(NamedTuple):
    text: str  # Han characters, with one of LINE_TERMINATORS after each line
    was_clean: bool  # whether the original had no notes, brackets or quotation marks


def split_poem_lines(text: str) -> list[str]:
    """Return the lines of a cleaned poem, without their terminators."""
    return [line for line in _TERMINATOR.split(text) if line]


def is_regular(text: str) -> bool:
    """Return whether a cleaned poem has four or eight lines, all of five characters or all of seven."""
    *lines, remainder = _TERMINATOR.split(text)
    line_lengths = {len(line) for line in lines}
    return not remainder and len(lines) in (4, 8) and line_lengths in ({5}, {7})


def get_line_punctuation(line_index: int, is_last: bool = False) -> str:
    """Return a period for the second line of a couplet and for the last line of a poem, and otherwise a comma."""
    return "。" if line_index % 2 == 1 or is_last else "，"


def clean_poem(raw_text: str) -> CleanedPoem | None:
    """Remove editorial notes and normalize the punctuation.

    Returns None if fewer than two lines remain, or if characters are lost or unencodable, as □ and {…} indicate.
    """
    if re.fullmatch(_CLEAN_TEXT_PATTERN, raw_text) and raw_text[-1] in LINE_TERMINATORS:
        return CleanedPoem(raw_text, was_clean=True)

    text = _remove_notes(raw_text.translate(_PUNCTUATION_TABLE))
    text = _FOOTNOTE_MARK.sub("", text)
    text = re.sub(r"[\[\]［］]", "", text)  # the remaining square brackets enclose restored text, which is kept
    lines = re.findall(rf"([^\s{LINE_TERMINATORS}]+)\s*([{LINE_TERMINATORS}]?)", text)

    terminated_lines = []
    for index, (line, terminator) in enumerate(lines):
        default_terminator = get_line_punctuation(index, is_last=index == len(lines) - 1)
        terminated_lines.append(line + (terminator or default_terminator))
    text = "".join(terminated_lines)
    if len(lines) < 2 or not re.fullmatch(_CLEAN_TEXT_PATTERN, text):
        return None
    return CleanedPoem(text, was_clean=not re.search(_EDITORIAL_CHARACTER_PATTERN, raw_text))


def _remove_notes(text: str) -> str:
    """Remove everything enclosed in （） or 〖〗, which may be nested."""
    kept_segments = []
    depth = 0
    for segment in _NOTE_BRACKET.split(text):
        if segment in ("（", "〖"):
            depth += 1
        elif depth == 0:
            kept_segments.append(segment)
        elif segment in ("）", "〗"):
            depth -= 1
    return "".join(kept_segments)


def parse_poems(content: str, path: Path) -> Iterator[str]:
    """Yield the uncleaned poems in `content`. The suffix of `path` selects JSON or plain text."""
    if path.suffix.lower() == ".json":
        return _parse_json_poems(content, Location(str(path)))
    return _parse_text_poems(content)


def _parse_text_poems(content: str) -> Iterator[str]:
    content = re.sub(r"\r\n?", "\n", content)
    for paragraph in re.split(r"\n\s*\n", content):
        rows = [row.strip() for row in paragraph.splitlines() if row.strip()]
        has_one_poem_per_row = any(len(split_poem_lines(row.translate(_PUNCTUATION_TABLE))) >= 4 for row in rows)
        if has_one_poem_per_row:
            for row in rows:
                yield re.split("[:：\t]", row)[-1]  # a title may precede the poem
        else:
            # Rows before the first one that ends in punctuation are the title and the author.
            first_verse_index = next((index for index, row in enumerate(rows) if _ends_like_verse(row)), 0)
            yield "\n".join(rows[first_verse_index:])


def _ends_like_verse(row: str) -> bool:
    return row[-1].translate(_PUNCTUATION_TABLE) in (*LINE_TERMINATORS, "）")


def _parse_json_poems(content: str, location: Location) -> Iterator[str]:
    try:
        document = json.loads(content)
    except (ValueError, RecursionError) as error:
        message = f"The file is not valid JSON ({error}). Correct it, or use the suffix .txt for plain text."
        raise InputError(message, location) from None
    entries = document if isinstance(document, list) else [document]
    for entry_number, entry in enumerate(entries, 1):
        lines: Any = entry.get("paragraphs", entry.get("content")) if isinstance(entry, dict) else entry
        if not isinstance(lines, str | list) or not all(isinstance(line, str) for line in lines):
            raise InputError(f"Entry {entry_number} requires 'paragraphs', a list of the poem's lines.", location)
        text = "".join(lines)
        if isinstance(lines, str) or _TERMINATOR.search(text):
            yield text
        else:
            yield "\n".join(lines)  # without punctuation, only the list separates the lines


def _read_poems(source: PoemSource, path: Path, location: Location | None) -> dict[str, bool]:
    """Return the distinct cleaned poems in sorted order, each mapped to whether any copy of it was already clean."""
    poems: dict[str, bool] = {}
    entry_count = 0
    invalid_count = 0
    for file in find_text_files(path, source.suffixes, location):
        for raw_text in parse_poems(source.read_file(file), file):
            if not raw_text:
                continue
            entry_count += 1
            poem = clean_poem(raw_text)
            if poem is None:
                invalid_count += 1
            else:
                poems[poem.text] = poems.get(poem.text, False) or poem.was_clean
    if not poems:
        raise InputError(
            f"{path} has no poems of two or more lines in Chinese characters. "
            "Separate poems with an empty line, or use `source: text` for other text.",
            location,
        )
    if len(poems) < entry_count:
        duplicate_count = entry_count - invalid_count - len(poems)
        logger.info(
            "Of %s entries, skipped %s duplicates, and %s that are incomplete or not poems.",
            f"{entry_count:,}",
            f"{duplicate_count:,}",
            f"{invalid_count:,}",
        )
    return dict(sorted(poems.items()))


def _split_by_hash(
    poems: Iterable[str], validation_fraction: float, test_fraction: float
) -> tuple[list[str], list[str], list[str]]:
    """Return the training, validation and test poems, assigned by the first byte of their SHA-256.

    A poem's split depends only on its text, so it does not change when other poems are added.
    """
    validation_stop = _count_hash_buckets(validation_fraction)
    test_stop = validation_stop + _count_hash_buckets(test_fraction)
    train = []
    validation = []
    test = []
    for text in poems:
        bucket = hashlib.sha256(text.encode()).digest()[0]
        if bucket < validation_stop:
            validation.append(text)
        elif bucket < test_stop:
            test.append(text)
        else:
            train.append(text)
    return train, validation, test


def _count_hash_buckets(fraction: float) -> int:
    return max(1, round(_HASH_BUCKET_COUNT * fraction)) if fraction > 0 else 0


def _remove_variants(train: list[str], held_out: Iterable[str]) -> list[str]:
    """Remove variants of held-out poems: training poems with two or more lines that occur in held-out poems."""
    held_out_lines = {line for text in held_out for line in split_poem_lines(text)}
    if not held_out_lines:
        return train
    return [text for text in train if len(held_out_lines.intersection(split_poem_lines(text))) < 2]
