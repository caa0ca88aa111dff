"""What `pack` and `export` may disclose about a run: no path, no host, and no cell that few training rows have."""

import logging
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mlcli.config.base import to_plain_value
from mlcli.data.config import DataSource
from mlcli.data.metadata import DatasetMetadata
from mlcli.data.sources.tabular.encoder import TableEncoder
from mlcli.data.sources.tabular.format_1 import Format1Column
from mlcli.data.sources.tabular.formats import MIN_VALUE_COUNT
from mlcli.errors import InputError
from mlcli.runs.standalone import PLACEHOLDER_DATA_PATH, find_run_without_data
from mlcli.utils.formatting import format_count
from mlcli.workflows.load import LoadedRun

_ROWS_PER_BATCH = 4096
_MEDIAN_DIGITS = 3  # after the leading digit of the column's standard deviation
_UNCOUNTED_MESSAGE = (
    "The run may store categories that only a few rows have, and finding them requires loading its training data. "
    "Add --keep-rare-categories to share every category, or {hint}."
)

logger = logging.getLogger(__name__)


def remove_paths(source: DataSource, include_defaults: bool) -> dict[str, Any]:
    """Return the `data` section with a placeholder for each path."""
    section = source.to_config(include_defaults)
    for name, value in source:
        if name in section and (replaced_value := _replace_paths(value)) != value:
            section[name] = to_plain_value(replaced_value)
    return section


def redact_metadata(
    metadata: DatasetMetadata, run: LoadedRun | None, keep_rare_categories: bool
) -> tuple[DatasetMetadata, int]:
    """Return `metadata` without rare cells, and the number of categories that this removed.

    A table's encoder can hold such cells as categories, which are counted in the training split of `run`, and in
    format 1 as medians.

    Raises:
        InputError: If categories must be counted, and `run` is None or its training data cannot be read.
    """
    encoder = metadata.table_encoder
    if encoder is None:
        return metadata, 0
    if run and find_run_without_data(run.config):
        if encoder.may_hold_rare_values:
            logger.warning("The run was made from a shared file. Its categories are included, even if some are rare.")
        return metadata, 0
    removed_count = 0
    if encoder.may_hold_rare_values and not keep_rare_categories:
        redacted_encoder = encoder.redact_categories(_count_nonzero_features(run) < MIN_VALUE_COUNT)
        removed_count = len(_list_categories(encoder) - _list_categories(redacted_encoder))
        encoder = redacted_encoder
    if removed_count:
        logger.warning(
            "Left out the categories that fewer than %d training rows have (%d in all). The copy reads them as unknown "
            "values, so it predicts differently for such rows. To include them, add --keep-rare-categories.",
            MIN_VALUE_COUNT,
            removed_count,
        )
    encoder = _round_medians(encoder, metadata.input_scaler.std)
    return replace(metadata, table_encoder=encoder), removed_count


def log_contents(metadata: DatasetMetadata, *other_contents: str) -> None:
    """Log what a shared file says about the training data."""
    contents = ["the layers and weights", *other_contents, "the statistics that scale the data"]
    if encoder := metadata.table_encoder:
        contents.append("the column names")
        if category_count := sum(not value.startswith(" ") for _, value in _list_categories(encoder)):
            contents.append(format_count(category_count, "categorical value"))
    if metadata.classes:
        contents.append(f"the names of all {len(metadata.classes):,} classes")
    if metadata.characters:
        contents.append(f"a vocabulary of {format_count(len(metadata.characters), 'character')}")
    if metadata.source_state is not None:
        contents.append("the state that the data source fitted")
    logger.info("Included: %s. No sample, path or host name is included.", ", ".join(contents))


def _replace_paths(value: Any) -> Any:
    if isinstance(value, Path):
        return PLACEHOLDER_DATA_PATH
    if isinstance(value, list | tuple):
        return type(value)(map(_replace_paths, value))
    if isinstance(value, dict):
        return {key: _replace_paths(item) for key, item in value.items()}
    return value


def _list_categories(encoder: TableEncoder) -> set[tuple[str, str]]:
    """Return (column, category) pairs. The placeholder of a removed category starts with a space."""
    return {(column.name, value) for column in encoder.columns for value in column.one_hot_values or ()}


def _count_nonzero_features(run: LoadedRun | None) -> np.ndarray:
    if run is None:
        raise InputError(_UNCOUNTED_MESSAGE.format(hint="call mlcli.pack_run from the script that defines its classes"))
    try:
        train_set = run.load_split("train")
    except InputError as error:
        message = _UNCOUNTED_MESSAGE.format(hint="correct data.path in the run's config.yaml")
        raise InputError(f"{error.message} {message}", error.location) from None
    counts = np.zeros(run.metadata.input_shape, np.int64)
    for rows in train_set.create_batch_indices(_ROWS_PER_BATCH):
        counts += np.count_nonzero(train_set.take_rows(train_set.inputs[0], rows), axis=0)
    return counts


def _round_medians(encoder: TableEncoder, feature_stds: list[float]) -> TableEncoder:
    """In format 1, the value that is imputed for an empty cell is the exact cell of the middle row."""
    if len(feature_stds) != encoder.feature_count:
        return encoder
    columns = list(encoder.columns)
    offset = 0
    for index, column in enumerate(encoder.columns):
        std = feature_stds[offset] if column.continuous_mask else 1
        if isinstance(column, Format1Column) and std != 1:  # 1 marks a feature that is not scaled
            decimals = _MEDIAN_DIGITS - math.floor(math.log10(std))
            columns[index] = replace(column, median=round(column.median, decimals))
        offset += len(column.continuous_mask)
    return replace(encoder, columns=columns)
