"""Decoding users' text files, in a stated encoding or in the one that chardet detects."""

import codecs
import contextlib
import gzip
import io
import logging
import re
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, TextIO

from pydantic import AfterValidator

from mlcli.errors import InputError, Location

UNICODE_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_LEGACY_ENCODINGS = ("gb18030", "big5", "cp932", "euc_jp", "cp949", *(f"cp{page}" for page in range(1250, 1257)))
_MIN_CONFIDENCE = 0.009  # correct results for a few words start at about 0.01
# Part of each sample, so that symbols such as £ and µ, which indicate no language, select Windows-1252.
_ENGLISH_PHRASE = b"the table"
_CHUNK_BYTES = 1_000_000
_HEAD_BYTES = 4096
_MAX_SAMPLE_PHRASES = 2000
_PHRASE_SEPARATOR = re.compile(rb'[,;\t\r\n"]')  # no multibyte character contains these bytes

logger = logging.getLogger(__name__)


def _validate_encoding(name: str) -> str:
    if name not in UNICODE_ENCODINGS:
        import chardet  # slow to import

        try:
            codec_name = codecs.lookup(name).name
            chardet.detect(b"", include_encodings=[codec_name], empty_input_encoding=codec_name)
        except LookupError, ValueError:
            raise ValueError("must be a text encoding, such as utf-8, gbk or cp1252") from None
    return name


EncodingName = Annotated[str, AfterValidator(_validate_encoding)]
ENCODING_DESCRIPTION = "The text encoding of the files at `path`, such as `gbk` or `cp1252`. By default it is detected."


def read_text(
    path: Path,
    max_bytes: int,
    location: Location | None = None,
    encoding: str | None = None,
    legacy_encodings: Sequence[str] = (),
) -> str:
    """Decode a file of at most `max_bytes`, without converting its line ends.

    Args:
        path: The file.
        max_bytes: The size limit.
        location: Where `path` was given, for the error if it is unreadable.
        encoding: The file's encoding, or None to detect it.
        legacy_encodings: See `detect_encoding`.
    """
    with open_binary(path, location) as file:
        content = file.read(max_bytes + 1)
    if len(content) > max_bytes:
        raise InputError(f"The file exceeds the limit of {max_bytes:,} bytes. Check the path.", Location(str(path)))
    encoding = encoding or detect_encoding(sample_phrases(io.BytesIO(content)), path, legacy_encodings)
    with _convert_decoding_error(path, encoding):
        return content.decode(encoding).removeprefix("\ufeff")


@contextlib.contextmanager
def open_text(path: Path, encoding: str) -> Iterator[TextIO]:
    """Open a file that may not fit in memory, with universal newlines."""
    with open_binary(path) as file, _convert_decoding_error(path, encoding):
        yield io.TextIOWrapper(file, encoding)


@contextlib.contextmanager
def open_binary(path: Path, location: Location | None = None) -> Iterator[io.BufferedReader | gzip.GzipFile]:
    """Open a file, decompress it if its suffix is .gz, and convert read errors in the block to InputError."""
    try:
        file = gzip.GzipFile(path) if is_compressed(path) else path.open("rb")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.", location) from None
    try:
        with file:
            yield file
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"The gzip file is damaged: {error}. Compress it again.", Location(str(path))) from None


def is_compressed(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def sample_phrases(file: io.BufferedIOBase) -> list[bytes]:
    """Return the first distinct cells or clauses that have a non-ASCII byte, if any, and then `_ENGLISH_PHRASE`."""
    head = file.read(_HEAD_BYTES)
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in head[:2]:
        return [head]  # UTF-16 and UTF-32 cannot be split at single bytes
    file.seek(0)
    while chunk := file.read(_CHUNK_BYTES) + file.readline(_CHUNK_BYTES):
        if not chunk.isascii():
            phrases = dict.fromkeys(phrase for phrase in _PHRASE_SEPARATOR.split(chunk) if not phrase.isascii())
            return [*list(phrases)[:_MAX_SAMPLE_PHRASES], _ENGLISH_PHRASE]
    return []


def detect_encoding(phrases: Sequence[bytes], path: Path, legacy_encodings: Sequence[str] = ()) -> str:
    """Return the encoding of a file.

    Args:
        phrases: The result of `sample_phrases`. A table's digits and repeated values would dilute the evidence.
        path: The file, for messages.
        legacy_encodings: The candidates besides Unicode, if a run or a config states them.

    Raises:
        InputError: If the file is binary, or nothing is stated and chardet is unsure.
    """
    if not phrases:
        return "utf-8"
    import chardet  # slow to import

    candidates = [*UNICODE_ENCODINGS, *(legacy_encodings or _LEGACY_ENCODINGS)]
    result = chardet.detect(
        b"\n".join(phrases),
        include_encodings=candidates,
        compat_names=False,
        no_match_encoding=next(iter(legacy_encodings), None),
    )
    if result["encoding"] is None or (result["confidence"] < _MIN_CONFIDENCE and not legacy_encodings):
        raise InputError(
            "The file is not a text file, or its encoding is uncertain. "
            "Save it as UTF-8, or set data.encoding to its encoding, such as cp1252 or gbk.",
            Location(str(path)),
        )
    encoding = codecs.lookup(result["encoding"]).name
    if encoding not in UNICODE_ENCODINGS and not legacy_encodings:
        sample = _format_sample(phrases, encoding)
        logger.warning(
            "%s is read as %s: %r. If that is wrong, save it as UTF-8, or set data.encoding.", path, encoding, sample
        )
    return encoding


def read_sample(path: Path, encoding: str) -> str:
    """Return the first few non-ASCII cells or clauses of a file, by which a user can recognize a wrong encoding."""
    with open_text(path, encoding) as file:
        text = file.read(_CHUNK_BYTES).removeprefix("\ufeff")
    return _format_sample(sample_phrases(io.BytesIO(text.encode(errors="replace"))), "utf-8")


def _format_sample(phrases: Sequence[bytes], encoding: str) -> str:
    file_phrases = [phrase for phrase in phrases[:6] if phrase != _ENGLISH_PHRASE]
    return " ".join(phrase.decode(encoding, "replace").strip()[:20] for phrase in file_phrases)


@contextlib.contextmanager
def _convert_decoding_error(path: Path, encoding: str) -> Iterator[None]:
    try:
        yield
    except UnicodeError:
        message = f"Part of the file is not valid {encoding}. Save all of it as UTF-8, or set data.encoding."
        raise InputError(message, Location(str(path))) from None
