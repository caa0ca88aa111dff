"""Streaming reader of delimited text, with detection of the encoding and the separator."""

import codecs
import collections
import csv
import functools
import io
import itertools
import logging
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, TextIO

import numpy as np
import polars as pl

from mlcli.data import cache
from mlcli.data.sources.tabular.formats import ReadOptions
from mlcli.data.sources.tabular.header import DETECTION_ROWS, Header, Row, find_header, find_known_header
from mlcli.data.sources.tabular.table import ColumnLoader, Table, clean_cells
from mlcli.errors import InputError, Location
from mlcli.utils.encoding import detect_encoding, is_compressed, open_binary, open_text, sample_phrases

_SEPARATORS = "\t;|,"  # ties go to the earlier one; the comma is last because it may be a decimal mark
_DETECTION_CHARACTERS = 1_000_000
_COMPRESSION_RATIO = 4  # typical of gzip on tables; it only selects between memory and the cache
_CODE_FENCE = re.compile(r"^```\w*$", re.MULTILINE)

logger = logging.getLogger(__name__)


class _Dialect(NamedTuple):
    separator: str
    header: Header
    is_format_1: bool


def read_csv(path: Path, options: ReadOptions) -> Table:
    """Read a file's cells as text, skipping title rows, blank rows, and columns without a name or a value."""
    encoding = codecs.lookup(options.encoding or _choose_encoding(path, options)).name
    with open_text(path, encoding) as file:
        file_cache = cache.FileCache.for_path(path)
        if is_compressed(path):
            file_cache = replace(file_cache, total_bytes=_COMPRESSION_RATIO * file_cache.total_bytes)
        chunks = _read_chunks(file)
        if not options.is_format_1:
            chunks = map(_remove_markup, chunks)
        first_chunk = next(chunks, "").removeprefix("\ufeff")
        dialect = _detect_dialect(first_chunk, path, options)
        header = dialect.header

        text_after_header = "".join(first_chunk.split("\n", header.last_line)[header.last_line :])
        frames = _parse_chunks(itertools.chain([text_after_header], chunks), dialect, path)
        *column_loaders, load_lines = _collect_columns(file_cache, (encoding, dialect), frames, len(header.cells) + 1)

    columns = {}
    for name, header_cell, load_column in zip(header.names, header.cells, column_loaders, strict=True):
        if header_cell or load_column().count():
            columns[name] = load_column
    return Table(
        file_cache,
        columns,
        load_lines().cast(pl.Int64).to_numpy(),
        options,
        separator=dialect.separator,
        encoding=encoding,
        defaults_to_point=dialect.separator == ",",
        header_line=header.last_line,
    )


def _choose_encoding(path: Path, options: ReadOptions) -> str:
    """Return the run's encoding if the file has one of the run's names or categories in it, or else detect it."""
    with open_binary(path) as file:
        phrases = sample_phrases(file)
    for encoding in options.legacy_encodings:
        known_phrases = {text.encode(encoding, "replace") for text in (*options.column_names, *options.known_values)}
        if not known_phrases.isdisjoint(phrases):
            return encoding
    return detect_encoding(phrases, path, options.legacy_encodings)


def _remove_markup(chunk: str) -> str:
    """Remove Markdown code fences, and the byte order marks of concatenated files."""
    chunk = chunk.replace("\ufeff", "")
    return _CODE_FENCE.sub("", chunk) if "`" in chunk else chunk


def _detect_dialect(text: str, path: Path, options: ReadOptions) -> _Dialect:
    """Choose the separator that gives the known column names, or else the most rows of equal width."""
    try:
        rows_by_separator = {separator: _sample_rows(text, separator) for separator in _SEPARATORS}
    except csv.Error as error:
        raise InputError(f"The file is not a table ({error}). Save it as CSV.", Location(str(path))) from None
    width_counts = {
        separator: collections.Counter(len(row.cells) for row in rows if len(row.cells) > 1)
        for separator, rows in rows_by_separator.items()
    }

    def rate_separator(separator: str) -> tuple[int, int]:
        rows = [] if options.is_format_1 else rows_by_separator[separator]
        header_index, name_count = find_known_header(rows, options)
        if name_count and len(rows[header_index].cells) == 1:  # a single column, whose cells may have commas
            return name_count, 0
        return name_count, max(width_counts[separator].values(), default=0)

    separator = max(_SEPARATORS, key=rate_separator)
    width = 1
    if width_counts[separator]:
        width, _ = width_counts[separator].most_common(1)[0]
    header = find_header(rows_by_separator[separator], width, path, options)
    if any("\0" in cell for cell in header.cells):
        raise InputError("The content is binary, so it is not a text file. Save it as UTF-8.", Location(str(path)))
    return _Dialect(separator, header, options.is_format_1)


def _sample_rows(text: str, separator: str) -> list[Row]:
    """Return the first rows of `text` that are not blank."""
    reader = csv.reader(io.StringIO(text[:_DETECTION_CHARACTERS]), delimiter=separator)
    rows = (Row(reader.line_num, [cell.strip() for cell in cells]) for cells in reader)
    return list(itertools.islice((row for row in rows if any(row.cells)), DETECTION_ROWS))


def _read_chunks(file: TextIO) -> Iterator[str]:
    """Yield chunks of complete lines. A chunk ends inside a quoted cell only if the quote is never closed."""
    while text := file.read(cache.BLOCK_BYTES) + file.readline():
        parts = [text]
        quote_count = text.count('"')
        extension_length = 0
        while quote_count % 2 and extension_length < cache.BLOCK_BYTES and (line := file.readline()):
            parts.append(line)
            quote_count += line.count('"')
            extension_length += len(line)
        yield "".join(parts)


def _parse_chunks(chunks: Iterable[str], dialect: _Dialect, path: Path) -> Iterator[pl.DataFrame]:
    """Yield each chunk's non-blank rows. Columns are named by index, and a last column holds the line numbers."""
    index_header = dialect.separator.join(str(index) for index in range(len(dialect.header.cells)))
    # Without these, an ASCII chunk has no cell to trim. Quotes may enclose an empty cell or a line break.
    trim_triggers = set(' \t\v\f\0"') - {dialect.separator}
    first_line = dialect.header.last_line + 1
    for chunk in chunks:
        content = f"{index_header}\n{chunk}".encode(errors="replace")
        try:
            frame = pl.read_csv(content, separator=dialect.separator, infer_schema=False)
        except pl.exceptions.PolarsError:
            raise _diagnose_syntax_error(chunk, dialect, path, first_line) from None

        line_numbers = np.arange(len(frame)) + first_line
        newline_count = chunk.count("\n")
        line_count = newline_count if chunk.endswith("\n") else newline_count + 1
        if line_count > len(frame) > 0:  # some quoted cells span lines
            embedded_newlines = frame.select(pl.sum_horizontal(pl.all().str.count_matches("\n"))).to_numpy().ravel()
            line_numbers += np.cumsum(embedded_newlines, dtype=int) - embedded_newlines
            if not dialect.is_format_1:
                _reject_merged_rows(frame, line_numbers, dialect, path)
        first_line += newline_count

        if not chunk.isascii() or any(character in chunk for character in trim_triggers):
            trimmed_cells = pl.all().str.strip_chars().replace("", None)
            frame = frame.select(trimmed_cells if dialect.is_format_1 else clean_cells(pl.all(), chunk.isascii()))
        is_kept = frame.select(pl.any_horizontal(pl.all().is_not_null())).to_series()
        if not dialect.is_format_1:
            _reject_short_rows(frame, is_kept, content, line_numbers, dialect, path)
            is_kept &= ~_find_repeated_headers(frame, line_numbers, dialect.header, path)
        yield frame.with_columns(line=line_numbers).filter(is_kept)


def _reject_merged_rows(frame: pl.DataFrame, line_numbers: np.ndarray, dialect: _Dialect, path: Path) -> None:
    """Raise InputError for a cell in which two stray quotation marks enclose whole rows."""
    separator_count = pl.all().str.count_matches(dialect.separator, literal=True)
    has_row_structure = separator_count == pl.all().str.count_matches("\n") * (frame.width - 1)
    is_prose = pl.all().str.contains(f"{dialect.separator} ", literal=True)
    is_merged = pl.any_horizontal(has_row_structure & (separator_count > 1) & ~is_prose)
    merged_rows = frame.select(is_merged).to_series().arg_true()
    if len(merged_rows):
        raise InputError(
            "A quotation mark opens here and encloses the following rows. Close or remove it.",
            Location(str(path), int(line_numbers[merged_rows[0]])),
        )


def _reject_short_rows(
    frame: pl.DataFrame, has_cells: pl.Series, content: bytes, line_numbers: np.ndarray, dialect: _Dialect, path: Path
) -> None:
    """Raise InputError for a row that ends before the last named column. Polars pads such rows silently."""
    required_count = max(index + 1 for index, cell in enumerate(dialect.header.cells) if cell)
    candidate_rows = (has_cells & frame.to_series(required_count - 1).is_null()).arg_true().to_numpy()
    if len(candidate_rows) == 0:
        return
    characters = np.frombuffer(content + b"\n", np.uint8)
    is_unquoted = ~np.logical_xor.accumulate(characters == ord('"'))
    row_ends = np.flatnonzero((characters == ord("\n")) & is_unquoted)
    separators = np.flatnonzero((characters == ord(dialect.separator)) & is_unquoted)
    cell_counts = np.diff(np.searchsorted(separators, row_ends)) + 1  # the difference omits the index header
    if len(cell_counts) < len(frame):
        raise _diagnose_syntax_error(content.decode(), dialect, path, int(line_numbers[0]) - 1)
    short_rows = candidate_rows[cell_counts[candidate_rows] < required_count]
    if len(short_rows):
        row = short_rows[0]
        raise InputError(
            f"The row has {cell_counts[row]} of the header's {required_count} cells. "
            f"Write {dialect.separator!r} after each cell but the last, also after an empty one, or remove the row.",
            Location(str(path), int(line_numbers[row])),
        )


def _find_repeated_headers(frame: pl.DataFrame, line_numbers: np.ndarray, header: Header, path: Path) -> pl.Series:
    """Return whether each row repeats the header, as in concatenated files."""
    names = {str(index): cell for index, cell in enumerate(header.cells) if cell}
    has_only_names = frame[next(iter(names))].is_in(list(names.values())).fill_null(False)
    is_header = pl.repeat(False, len(frame), eager=True)
    if len(names) == 1 or not has_only_names.any():
        return is_header
    has_only_names = frame.select(pl.all_horizontal(pl.col(list(names)).is_in(list(names.values())))).to_series()
    for row in has_only_names.arg_true():
        cells = frame.select(list(names)).row(row)
        location = Location(str(path), int(line_numbers[row]))
        if cells == tuple(names.values()):
            logger.warning("%s: the row repeats the header, so it is skipped.", location)
            is_header[row] = True
        elif len(set(cells)) == len(names) > 2:
            raise InputError("The row is a header with the columns in another order. Give them one order.", location)
    return is_header


def _diagnose_syntax_error(chunk: str, dialect: _Dialect, path: Path, first_line: int) -> InputError:
    """Find the row that Polars could not parse, and return an error with its cause and line number."""
    separator = dialect.separator
    column_count = len(dialect.header.cells)
    quoted_cell = rf'(?<![^{separator}\n])"[^"]*+(?:""[^"]*+)*+"(?![^{separator}\n])'
    # Remove well-formed quoted cells, leaving one \r for each line break in them.
    unquoted_text = re.sub(quoted_cell, lambda match: "\r" * match[0].count("\n"), chunk)
    line_number = first_line
    for row in unquoted_text.split("\n"):
        if '"' in row:
            return InputError(
                "A quotation mark is misplaced. Quote the entire cell, and double the quotation marks inside it.",
                Location(str(path), line_number),
            )
        if row.count(separator) >= column_count:
            return InputError(
                f"The row has more than the header's {column_count} cells. Quote cells that contain {separator!r}.",
                Location(str(path), line_number),
            )
        line_number += 1 + row.count("\r")
    return InputError("The file is not a table. Save it as CSV.", Location(str(path)))


def _collect_columns(
    file_cache: cache.FileCache, cache_key: object, frames: Iterator[pl.DataFrame], column_count: int
) -> list[ColumnLoader]:
    """Return a loader for each column. A large table is cached as one file per column, to load one at a time."""
    if not file_cache.is_large:
        return [column.rechunk for column in pl.concat(frames, rechunk=True)]

    def write_columns(directory: Path) -> None:
        chunk_count = file_cache.total_bytes // cache.BLOCK_BYTES + 1
        for frame in cache.track_progress(frames, chunk_count):
            for index, column in enumerate(frame.fill_null("")):
                with (directory / f"{index}.csv").open("ab") as file:
                    column.to_frame().write_csv(file, include_header=file.tell() == 0)

    entry = file_cache.get_entry("cells", cache_key, write_columns)
    return [functools.partial(_load_cached_column, entry / f"{index}.csv") for index in range(column_count)]


def _load_cached_column(path: Path) -> pl.Series:
    return pl.read_csv(path, infer_schema=False, glob=False).to_series().replace("", None).rechunk()
