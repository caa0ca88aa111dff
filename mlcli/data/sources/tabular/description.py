"""What `mlcli init` infers about a table beyond the schema, and how it reports the result."""

import logging
from collections.abc import Sequence

import numpy as np

from mlcli.data.description import DescriptionSection
from mlcli.data.sources.tabular import roles
from mlcli.data.sources.tabular.columns import Column
from mlcli.data.sources.tabular.continuous import DateColumn
from mlcli.data.sources.tabular.encoder import TableEncoder
from mlcli.data.sources.tabular.mixed import MAX_CODE_COUNT
from mlcli.data.sources.tabular.table import Table
from mlcli.utils.encoding import read_sample

_CONVENTIONAL_LABEL_NAMES = ("label", "target", "class", "标签", "类别", "y")  # in order of preference
_CLASS_COLUMN_NAMES = ("label", "class", "category", "标签", "类别")
_MIN_ROWS_PER_CLASS = 5
_MIN_DISTINCT_DATES = 10
_MIN_SORTED_FRACTION = 0.99  # of the steps between dates, which tolerates a few late entries

logger = logging.getLogger(__name__)


def choose_label_name(table: Table) -> str:
    """Return the column with a name such as `label`, or else the last column, with a warning."""
    names = {name.lower(): name for name in table.column_names}
    if "x" in names:  # y is then a coordinate, unless it is the last column
        names.pop("y", None)
    for conventional_name in _CONVENTIONAL_LABEL_NAMES:
        if conventional_name in names:
            return names[conventional_name]
    last_name = table.column_names[-1]
    if last_name.lower() not in _CONVENTIONAL_LABEL_NAMES:
        logger.warning("The label is the last column, %r. To predict another column, set data.label.", last_name)
    return last_name


def is_class_column(name: str, values: np.ndarray) -> bool:
    """Return whether the name of a numeric label column says that it holds classes, and its `values` agree."""
    if name.lower() not in _CLASS_COLUMN_NAMES:
        return False
    class_count = len(np.unique(values))
    if (values == np.rint(values)).all():
        return class_count <= max(min(MAX_CODE_COUNT, len(values) / 2), len(values) / _MIN_ROWS_PER_CLASS)
    return class_count <= min(MAX_CODE_COUNT, len(values) / _MIN_ROWS_PER_CLASS)


def find_time_column(table: Table, columns: Sequence[Column]) -> str | None:
    """Return the first of the date `columns` by which the rows are sorted, in either direction."""
    for column in columns:
        if not isinstance(column, DateColumn) or column.has_missing_indicator:
            continue
        steps = np.diff(column.parse_column(table))
        sorted_count = max((steps > 0).sum(), (steps < 0).sum())
        if sorted_count >= max(_MIN_DISTINCT_DATES - 1, _MIN_SORTED_FRACTION * np.count_nonzero(steps)):
            return column.name
    return None


def describe_table(table: Table, encoder: TableEncoder, has_classes: bool) -> list[DescriptionSection]:
    """Return the type and role of each column, and the encoding."""
    rows = {}
    for column in encoder.columns:
        rows[table.resolve_column_name(column.name)] = [column.name, column.describe_type(), "feature", ""]
    for name in encoder.label_names:
        rows[name] = [name, "classes" if has_classes else "number", "label", ""]
    for name, reason in encoder.ignored_columns.items():
        if reason == roles.EXCLUDED:  # perhaps by `init` itself, for a reason that the user should see
            reason = roles.find_exclusion_reason(table, name)
        rows[name] = [name, "", "left out", reason]
    sections = [DescriptionSection("Columns", [rows[name] for name in table.column_names if name in rows])]
    if table.encoding and (sample := read_sample(table.file_cache.path, table.encoding)):
        sections.append(DescriptionSection("Encoding", [[table.encoding, sample]]))
    return sections
