"""Fitting a schema on generated tables, and applying it to others."""

import csv
import io
from pathlib import Path

from pydantic import TypeAdapter

from mlcli.data.config import CsvSource
from mlcli.data.metadata import DatasetMetadata
from mlcli.data.splits import DataRequirements

METADATA_ADAPTER = TypeAdapter(DatasetMetadata)


def format_columns(separator=",", **columns):
    """Return the text of a table with the given columns."""
    text = io.StringIO()
    rows = [columns, *zip(*columns.values(), strict=True)]
    csv.writer(text, delimiter=separator, lineterminator="\n").writerows(rows)
    return text.getvalue()


def format_feature(cells, separator=","):
    """Return the text of a table with the feature `x` and two alternating classes."""
    return format_columns(separator, x=cells, y=["ab"[row % 2] for row in range(len(cells))])


def load_all_rows(text, task="classify", file_encoding="utf-8", **fields):
    """Write train.csv and load all its rows as the training split."""
    Path("train.csv").write_bytes(text.encode(file_encoding))
    return CsvSource(path="train.csv", test=0, validation=0, **fields).load_splits(0, DataRequirements(task))


def fit_metadata(text, task="classify", file_encoding="utf-8", **fields):
    """Return the metadata of a table as a later command reads it from the run."""
    metadata = load_all_rows(text, task, file_encoding, **fields).metadata
    return METADATA_ADAPTER.validate_json(METADATA_ADAPTER.dump_json(metadata))


def read_first_feature(text, **fields):
    return load_all_rows(text, **fields).train.inputs[0][:, 0].tolist()


def encode_text(metadata, text, file_encoding="utf-8"):
    """Return the features that `predict` computes for the table `text`."""
    Path("new.csv").write_bytes(text.encode(file_encoding))
    return CsvSource(path="train.csv").load_prediction_inputs(Path("new.csv"), metadata).dataset.inputs[0]


def list_feature_names(metadata):
    return [column.name for column in metadata.table_encoder.columns]
