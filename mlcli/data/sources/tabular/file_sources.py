"""The sources `csv`, `parquet`, `excel` and `jsonl`, which differ only in the reader."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import Field

from mlcli.data.sources.file_types import FILE_SUFFIXES, FileType
from mlcli.data.sources.tabular.formats import ReadOptions
from mlcli.data.sources.tabular.source import TabularSource
from mlcli.utils.encoding import is_compressed, open_binary

if TYPE_CHECKING:
    from mlcli.data.sources.tabular.table import Table

_FILE_TYPES = {
    "csv": FileType.TABLE,
    "parquet": FileType.PARQUET,
    "excel": FileType.SPREADSHEET,
    "jsonl": FileType.JSON_LINES,
}
_DETECTION_BYTES = 64_000


class TableFileSource(TabularSource):
    """A source that reads each built-in format by its suffix, and other files in the format of its `kind`."""

    accepted_file_types = tuple(_FILE_TYPES.values())

    def read_table(self, path: Path, options: ReadOptions) -> Table:
        from mlcli.data.sources.tabular import csv_reader, frames

        readers = {
            "csv": csv_reader.read_csv,
            "parquet": frames.read_parquet,
            "excel": frames.read_excel,
            "jsonl": frames.read_json_lines,
        }
        return readers.get(_find_format(path) or self.kind, csv_reader.read_csv)(path, options)

    @classmethod
    def recognizes_path(cls, path: Path) -> bool:
        return path.is_file() and _find_format(path) == cls.kind


class CsvSource(TableFileSource):
    """A delimited text file with a header, optionally compressed with gzip."""

    kind = "csv"
    path_description = "a CSV file"

    @classmethod
    def recognizes_path(cls, path: Path) -> bool:
        is_delimited_text = path.suffix.lower() == ".txt" and path.is_file() and _has_delimited_lines(path)
        return super().recognizes_path(path) or is_delimited_text


class ParquetSource(TableFileSource):
    """A Parquet file."""

    kind = "parquet"
    path_description = "a Parquet file"


class ExcelSource(TableFileSource):
    """One sheet of an Excel or OpenDocument workbook."""

    kind = "excel"
    path_description = "an Excel file"

    sheet: str | None = Field(
        default=None, description="The name of the sheet at `path`. Defaults to the first with several columns."
    )

    def read_table(self, path: Path, options: ReadOptions) -> Table:
        return super().read_table(path, replace(options, sheet=self.sheet) if path == self.path else options)


class JsonLinesSource(TableFileSource):
    """A file with one JSON object per line, optionally compressed with gzip."""

    kind = "jsonl"
    path_description = "a JSON Lines file"


def _find_format(path: Path) -> str | None:
    """Return the format that the suffix of `path` stands for, ignoring a final .gz."""
    suffix = Path(path.stem if is_compressed(path) else path).suffix.lower()
    return next((name for name, file_type in _FILE_TYPES.items() if suffix in FILE_SUFFIXES[file_type]), None)


def _has_delimited_lines(path: Path) -> bool:
    """Return whether nearly all of the first lines have the same, nonzero number of one separator."""
    with open_binary(path) as file:
        lines = [line for line in file.read(_DETECTION_BYTES).splitlines() if line.strip(b"\0 ")]
    for separator in b"\t;|,":
        counts = [line.count(separator) for line in lines]
        usual_count = max(set(counts), key=counts.count, default=0)
        if usual_count and counts.count(usual_count) >= max(2, 0.9 * len(lines)):
            return True
    return False
