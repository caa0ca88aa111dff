"""The schema of a table: everything that training infers about it, and that later commands apply unchanged."""

import functools
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Annotated, Any, Self, cast

import numpy as np
from pydantic import Discriminator, Field, Tag, with_config

from mlcli.data import cache
from mlcli.data.sources.tabular.columns import CategoryColumn
from mlcli.data.sources.tabular.continuous import DateColumn, NumberColumn, TimeColumn
from mlcli.data.sources.tabular.features import CompactFeatures, FeatureLayout
from mlcli.data.sources.tabular.format_1 import FORMAT_1_ENCODINGS, Format1Column
from mlcli.data.sources.tabular.formats import NumberFormat, ReadOptions
from mlcli.errors import InputError
from mlcli.utils.encoding import UNICODE_ENCODINGS, EncodingName
from mlcli.utils.formatting import format_count

if TYPE_CHECKING:
    from mlcli.data.sources.tabular.table import Table

_MIN_COMPACTION = 3  # one-hot features are stored as indices if that divides their size by at least this

logger = logging.getLogger(__name__)


def _get_column_type(column: Any) -> str:
    return str(column.get("type", "") if isinstance(column, dict) else getattr(column, "type", "")) or "format 1"


StoredColumn = Annotated[
    Annotated[NumberColumn, Tag("number")]
    | Annotated[DateColumn, Tag("date")]
    | Annotated[TimeColumn, Tag("time")]
    | Annotated[CategoryColumn, Tag("category")]
    | Annotated[Format1Column, Tag("format 1")],
    Discriminator(_get_column_type),
]


@with_config(serialize_by_alias=True)
@dataclass(frozen=True)
class TableEncoder:
    """Encodes each row as the concatenated features of its columns.

    It is stored in run.json and in ONNX metadata. The aliases are the stored keys, and must not change.

    Attributes:
        columns: The encoders of the feature columns, in feature order.
        label_names: The names of the label columns.
        drops_total_row: Whether a final row of totals is excluded from labeled data. `predict` always excludes it.
        label_formats: The format of each label column; empty if the labels are text. None for a run of format 1.
        ignored_columns: The reason for each column that is neither a feature nor a label.
        encoding: The encoding of the training file, if it is delimited text.
    """

    columns: Annotated[list[StoredColumn], Field(alias="columns")]
    label_names: Annotated[list[str], Field(alias="labels")]
    drops_total_row: Annotated[bool, Field(alias="skips_total")] = False
    label_formats: Annotated[list[NumberFormat] | None, Field(exclude_if=lambda formats: formats is None)] = None
    ignored_columns: Annotated[dict[str, str], Field(exclude_if=lambda names: not names)] = field(default_factory=dict)
    encoding: Annotated[EncodingName | None, Field(exclude_if=lambda encoding: encoding is None)] = None

    def __post_init__(self) -> None:
        """Validate the fields, since they may come from a damaged file."""
        if self.label_formats and len(self.label_formats) != len(self.label_names):
            raise InputError(f"{len(self.label_formats)} label_formats do not fit labels={self.label_names}")

    @property
    def is_format_1(self) -> bool:
        return self.label_formats is None

    @property
    def continuous_mask(self) -> list[bool]:
        """For each feature, whether it is an unbounded value that needs scaling."""
        return [is_continuous for column in self.columns for is_continuous in column.continuous_mask]

    @property
    def feature_count(self) -> int:
        return len(self.continuous_mask)

    def create_read_options(self) -> ReadOptions:
        """Return what the schema tells a reader about another table."""
        legacy_encodings: tuple[str, ...] = FORMAT_1_ENCODINGS if self.is_format_1 else ()
        if self.encoding and self.encoding not in UNICODE_ENCODINGS:
            legacy_encodings = (self.encoding,)
        return ReadOptions(
            legacy_encodings=legacy_encodings,
            column_names=(*(column.name for column in self.columns), *self.label_names, *self.ignored_columns),
            known_values=tuple(value for column in self.columns for value in column.known_values),
            is_format_1=self.is_format_1,
        )

    # Encoding

    def encode(self, table: Table) -> np.ndarray:
        """Return the features (rows, feature_count). Columns are matched by name, and other columns are ignored.

        The dtype is float64, because float32 would lose the variation of a feature with a large mean. A large result
        that is mostly one-hot is a `CompactFeatures`. Only the features of the training table are cached.
        """
        layout = FeatureLayout(self.columns)
        create_array: Callable[..., np.ndarray] = cache.create_temporary_array
        if table.is_training_data:
            create_array = functools.partial(table.file_cache.get_array, "features", (self, table.cache_key))
        record_blocks = self._iterate_records(table, layout)
        row_bytes = np.dtype(np.float64).itemsize * layout.feature_count
        is_large = len(table) * row_bytes >= cache.MIN_CACHED_BYTES
        if is_large and row_bytes >= _MIN_COMPACTION * layout.record_dtype.itemsize:
            records = create_array((len(table),), layout.record_dtype, record_blocks)
            return cast(np.ndarray, CompactFeatures(records, layout))
        return create_array((len(table), layout.feature_count), np.float64, map(layout.expand_records, record_blocks))

    def encode_frame(self, frame: Any) -> np.ndarray:
        """Return the features of a pandas or Polars DataFrame, whose columns are matched by name."""
        from mlcli.data.sources.tabular.frames import convert_data_frame

        return self.encode(convert_data_frame(frame, self.create_read_options()))

    def _iterate_records(self, table: Table, layout: FeatureLayout) -> Iterator[np.ndarray]:
        """Parse by column, since the whole column determines the meaning of 1,234, and then yield blocks of rows."""
        values = cache.create_temporary_array((len(self.columns), len(table)), np.float64, self._parse_columns(table))
        is_empty_row = np.zeros(len(table), bool)
        for rows in cache.iterate_block_slices(len(table), values.itemsize * layout.feature_count):
            block = values[:, rows]
            is_empty_row[rows] = np.isnan(block).all(axis=0)
            yield layout.create_records(block)
        if is_empty_row.any():
            logger.warning(
                "%s: the row has no value in any feature column. Such rows are kept (%s).",
                table.get_location(int(is_empty_row.argmax())),
                format_count(int(is_empty_row.sum()), "row"),
            )

    def _parse_columns(self, table: Table) -> Iterator[np.ndarray]:
        for column in self.columns:
            values = column.parse_column(table)
            if not table.is_training_data:
                column.warn_unusual_values(table, values)
            yield values

    # Privacy

    @property
    def may_hold_rare_values(self) -> bool:
        """Whether a stored category may have fewer than `MIN_VALUE_COUNT` training rows. Format 1 stores no counts."""
        return any(column.may_hold_rare_values for column in self.columns)

    def redact_categories(self, is_rare: np.ndarray) -> Self:
        """Return an encoder with the same features, in which the categories of some match no cell.

        Args:
            is_rare: (feature_count,): True for each category to remove. Ignored for other features.
        """
        columns = []
        offset = 0
        for column in self.columns:
            width = len(column.continuous_mask)
            columns.append(column.redact_categories(is_rare[offset : offset + width]))
            offset += width
        return replace(self, columns=columns)
