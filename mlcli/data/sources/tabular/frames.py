"""Tables with typed columns: Parquet, Excel and JSON Lines files, and pandas and Polars DataFrames."""

import codecs
import contextlib
import decimal
import functools
import json
import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from mlcli.data.cache import FileCache
from mlcli.data.sources.tabular.formats import ReadOptions
from mlcli.data.sources.tabular.header import DETECTION_ROWS, Row, find_header, require_unique_names
from mlcli.data.sources.tabular.table import ColumnLoader, Table, clean_cells
from mlcli.errors import InputError, Location, suggest_names
from mlcli.utils.encoding import open_binary

if TYPE_CHECKING:
    from fastexcel import ExcelReader

_EXCEL_TIME_PREFIX = "1899-12-31 "  # Excel stores a time of day as a time on its day 0
_JSON_STRING_OR_NAN = re.compile(rb'("(?:[^"\\\n]|\\.)*+")|NaN')

logger = logging.getLogger(__name__)


def read_parquet(path: Path, options: ReadOptions) -> Table:
    """Read a Parquet file. A column is loaded when it is used."""
    with _convert_read_error(path, "Parquet"):
        return _create_table(pl.scan_parquet(path, glob=False), FileCache.for_path(path), options)


def read_json_lines(path: Path, options: ReadOptions) -> Table:
    """Read a file with one JSON object per line, whose keys are the columns."""
    with open_binary(path) as file:
        content = file.read().removeprefix(codecs.BOM_UTF8)
    if b"NaN" in content:  # Python's json module writes it for a missing value
        content = _JSON_STRING_OR_NAN.sub(lambda match: match[1] or b"null", content)
    lines = content.splitlines()
    line_numbers = np.flatnonzero([bool(line.strip()) for line in lines]) + 1
    with _convert_read_error(path, "JSON Lines"):
        try:
            frame = pl.read_ndjson(b"\n".join(line for line in lines if line.strip()), infer_schema_length=None)
        except pl.exceptions.PolarsError:
            _validate_json_objects(lines, line_numbers, path)
            raise
        table = _create_table(frame.lazy(), FileCache.for_path(path), options, line_numbers)
    return replace(table, defaults_to_point=True)


def _validate_json_objects(lines: Sequence[bytes], line_numbers: np.ndarray, path: Path) -> None:
    """Raise InputError for the first line that is not a JSON object. The error of Polars has no line number."""

    def reject_constant(name: str) -> None:
        raise ValueError(f"{name} is not JSON; write null for a missing value")

    for line_number in line_numbers.tolist():
        try:
            if not isinstance(json.loads(lines[line_number - 1], parse_constant=reject_constant), dict):
                raise ValueError("it has no keys")
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", error)
            raise InputError(f"The line is not a JSON object: {cause}.", Location(str(path), line_number)) from None


def read_excel(path: Path, options: ReadOptions) -> Table:
    """Read one sheet of a workbook. Its header is found as in a delimited file."""
    import fastexcel

    logging.getLogger("fastexcel").setLevel(logging.ERROR)  # it warns about every empty column
    with _convert_read_error(path, "Excel", fastexcel.FastExcelError):
        workbook = fastexcel.read_excel(path)
        load_sheet = functools.partial(workbook.load_sheet, _choose_sheet(workbook, path, options), header_row=None)
        preview = load_sheet(skip_rows=0, dtypes="string").to_polars().fill_null("")
        rows = [
            Row(index + 1, [cell.strip() for cell in cells])
            for index, cells in enumerate(preview.head(5 * DETECTION_ROWS).iter_rows())
            if any(cell.strip() for cell in cells)
        ]
        header = find_header(rows[:DETECTION_ROWS], preview.width, path, replace(options, is_format_1=False))
        # As text, numbers are rounded to nine decimals, so the rows below the header are read again with their types.
        frame = load_sheet(skip_rows=header.last_line, schema_sample_rows=None).to_polars()

    frame.columns = header.names[: frame.width]
    frame = frame.select(column for column, cell in zip(frame, header.cells, strict=False) if cell or column.count())
    line_numbers = np.arange(len(frame)) + header.last_line + 1
    table = _create_table(frame.lazy(), FileCache.for_path(path), options, line_numbers)
    has_cells = np.zeros(len(table), bool)
    for name in table.column_names:
        has_cells |= table.get_cells(name).is_not_null().to_numpy()
    return replace(table, header_line=header.last_line).filter_rows(has_cells)


def _choose_sheet(workbook: ExcelReader, path: Path, options: ReadOptions) -> str | int:
    """Return `options.sheet`, or else the first sheet with several columns, since a cover sheet has only notes."""
    names = workbook.sheet_names
    if options.sheet is not None:
        if options.sheet not in names:
            message = f"The workbook has no sheet {options.sheet!r}. {suggest_names(options.sheet, names)}"
            raise InputError(message, Location(str(path)))
        return options.sheet
    if len(names) <= 1:
        return 0
    name = next((name for name in names if workbook.load_sheet(name, n_rows=0).width > 1), names[0])
    logger.warning("%s has %d sheets, of which only %r is read.", path, len(names), name)
    return name


def convert_data_frame(frame: Any, options: ReadOptions, path: Path | None = None) -> Table:
    """Convert a pandas or Polars DataFrame, which may have been read from `path`. Its rows are numbered from 1."""
    file_cache = FileCache.for_path(path) if path else FileCache(Path("DataFrame"), state_hash="", total_bytes=0)
    if not isinstance(frame, pl.DataFrame | pl.LazyFrame):
        index_names = [name for name in frame.index.names if name is not None and name not in frame.columns]
        frame = frame.reset_index(index_names) if index_names else frame
        require_unique_names([str(name) for name in frame.columns], Location(str(file_cache.path)))
        frame = pl.DataFrame({str(name): _convert_pandas_column(column) for name, column in frame.items()})
    return _create_table(frame.lazy(), file_cache, options)


def _convert_pandas_column(column: Any) -> pl.Series:
    """Convert without `polars.from_pandas`, which requires PyArrow."""
    column = column.astype(object).infer_objects() if column.dtype.kind == "O" else column
    if column.dtype.kind == "O" and all(isinstance(value, decimal.Decimal) for value in column.dropna()):
        return pl.Series(column.astype(object).where(column.notna(), None).tolist())
    if column.dtype.kind in "fm" or (column.dtype.kind in "iu" and not column.hasnans):
        return pl.Series(column.to_numpy())
    return pl.Series(column.astype("string").to_numpy(object, na_value=None).tolist(), dtype=pl.String)


def _create_table(
    frame: pl.LazyFrame, file_cache: FileCache, options: ReadOptions, line_numbers: np.ndarray | None = None
) -> Table:
    schema = frame.collect_schema()
    require_unique_names([name.strip() for name in schema], Location(str(file_cache.path)))
    column_loaders: dict[str, ColumnLoader] = {}
    for index, (name, dtype) in enumerate(schema.items()):
        if dtype.is_nested() or dtype in (pl.Binary, pl.Object):
            logger.warning("%s: column %r is skipped, because it has the type %s.", file_cache.path, name, dtype)
        else:
            column = frame.select(_format_cells(pl.nth(index), dtype))
            column_loaders[name.strip()] = functools.partial(_collect_column, column, file_cache.path)
    if not column_loaders:
        raise InputError("The table has no columns of numbers, dates or text.", Location(str(file_cache.path)))
    if line_numbers is None:
        line_numbers = np.arange(frame.select(pl.len()).collect().item()) + 1
    typed_names = frozenset(
        name.strip() for name, dtype in schema.items() if dtype.is_numeric() or dtype == pl.Duration
    )
    return Table(file_cache, column_loaders, line_numbers, options, typed_names=typed_names)


def _format_cells(column: pl.Expr, dtype: pl.DataType) -> pl.Expr:
    """Convert to the text that a CSV file would hold. Floats keep all their digits, and durations are seconds."""
    if dtype == pl.Duration:
        return _format_cells(column.dt.total_seconds(fractional=True), pl.Float64())
    if dtype.is_float():
        return column.fill_nan(None).cast(pl.String).str.strip_suffix(".0")
    if dtype == pl.Datetime:
        text = column.dt.to_string("%Y-%m-%d %H:%M:%S%.f")
        return text.str.strip_prefix(_EXCEL_TIME_PREFIX).str.strip_suffix(" 00:00:00")
    if dtype.is_numeric():
        return column.cast(pl.String)
    return clean_cells(column.cast(pl.String))


def _collect_column(column: pl.LazyFrame, path: Path) -> pl.Series:
    with _convert_read_error(path, "table"):
        return column.collect().to_series().rechunk()


@contextlib.contextmanager
def _convert_read_error(path: Path, format_name: str, error_type: type[Exception] = OSError) -> Iterator[None]:
    try:
        yield
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError, error_type) as error:
        cause = str(error).partition("\n")[0][:200].rstrip(".")
        raise InputError(f"The file is not a readable {format_name} file: {cause}.", Location(str(path))) from None
