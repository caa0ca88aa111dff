"""The base class of tabular sources: the fields and the steps of loading that all table formats share."""

import functools
import hashlib
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, cast

import numpy as np
from pydantic import Field, TypeAdapter

from mlcli.config.fields import Names
from mlcli.data.description import DescriptionSection
from mlcli.data.metadata import DatasetMetadata
from mlcli.data.normalization import InputScaler
from mlcli.data.partitioning import SplitFractions, SplitRows
from mlcli.data.pretrained import PretrainedData
from mlcli.data.recipes import SuggestedField
from mlcli.data.sources.base import SplitBy, Task
from mlcli.data.sources.file_types import require_file_type
from mlcli.data.sources.supervised import LabeledData, SupervisedSource
from mlcli.data.sources.tabular.continuous import DateColumn, NumberColumn, TimeColumn
from mlcli.data.sources.tabular.encoder import TableEncoder
from mlcli.data.sources.tabular.formats import DateOrder, DecimalMark, NumberFormat, ReadOptions
from mlcli.data.splits import DataRequirements, Splits
from mlcli.errors import InputError, Location
from mlcli.utils.encoding import ENCODING_DESCRIPTION, UNICODE_ENCODINGS, EncodingName, read_sample
from mlcli.utils.formatting import format_count

if TYPE_CHECKING:
    from mlcli.data.sources.tabular.roles import ColumnSelection
    from mlcli.data.sources.tabular.table import Table

_SCALER_FIT_VALUES = 2_000_000
_SCALER_FIT_MIN_ROWS = 2000

logger = logging.getLogger(__name__)


class TabularSource(SupervisedSource):
    """A table with one sample per row. A subclass for a file format implements `read_data_frame`."""

    has_columns = True

    label: Names | None = Field(default=None, description="The target column or columns. Defaults to the last column.")
    drop: Names | None = Field(default=None, description="The columns to ignore.")
    keep: Names | None = Field(
        default=None, description="Columns to use as features although they look like row counters or identifiers."
    )
    categorical: Names | None = Field(
        default=None, description="Numeric or date columns to treat as categorical, such as postal codes."
    )
    decimal: DecimalMark | None = Field(
        default=None, description="The decimal mark. By default it is inferred from the values."
    )
    date_order: DateOrder | None = Field(
        default=None, description="What comes first in a date such as 01/02/2024. By default it is inferred."
    )
    encoding: EncodingName | None = Field(default=None, description=ENCODING_DESCRIPTION)

    # Reading

    def read_data_frame(self, path: Path) -> Any:
        """Read the file at `path` as a pandas or Polars DataFrame."""
        raise NotImplementedError

    def read_table(self, path: Path, options: ReadOptions) -> Table:
        """Read the cells of the file at `path`. The default converts the result of `read_data_frame`."""
        from mlcli.data.sources.tabular.frames import convert_data_frame

        return convert_data_frame(self.read_data_frame(path), options, path)

    def load_splits(
        self, seed: int, requirements: DataRequirements, stored_metadata: DatasetMetadata | None = None
    ) -> Splits:
        if self.task is None and requirements.task == Task.REGRESSION:  # so that a label 007 is read as a number
            return self.model_copy(update={"task": "regress"}).load_splits(seed, requirements, stored_metadata)
        return super().load_splits(seed, requirements, stored_metadata)

    def read_split(self, path: Path, split: str, metadata: DatasetMetadata | None) -> LabeledData | None:
        from mlcli.data.sources.tabular import labels

        if split != "train":
            return None
        encoder = metadata.table_encoder if metadata else None
        class_names = [name for name in (metadata and metadata.classes) or () if isinstance(name, str)]
        table = self._read_rows(path, encoder, class_names, drops_total_row=encoder is None or encoder.drops_total_row)
        label_names = encoder.label_names if encoder else self._resolve_label_names(table)
        table = labels.drop_unlabeled_rows(table, label_names, class_names)
        table = replace(table, is_training_data=path == self.path)

        label_formats = encoder.label_formats if encoder else self._infer_label_formats(table)
        if class_names or label_formats == []:
            return table, labels.parse_string_labels(table, label_names[0], class_names)
        return table, labels.parse_numeric_labels(table, label_names, label_formats)

    def read_prediction_inputs(self, path: Path, metadata: DatasetMetadata) -> tuple[Sequence[str], Table]:
        requirement = "the run was trained on a table, and requires one with the same columns"
        require_file_type(path, self.accepted_file_types, requirement)
        table = self._read_rows(path, metadata.table_encoder)
        if len(skipped_lines := table.find_skipped_lines()):
            location = Location(str(path), int(skipped_lines[0]))
            row_count = format_count(len(skipped_lines), "row")
            logger.warning("%s: the row holds no sample, so it has no prediction (%s).", location, row_count)
        return [f"{path}:{line_number}" for line_number in table.line_numbers.tolist()], table

    def get_input_columns(self, inputs: Table) -> Mapping[str, Sequence[str]]:
        return inputs.get_text_columns()

    def _read_rows(
        self, path: Path, encoder: TableEncoder | None, class_names: Sequence[str] = (), drops_total_row: bool = True
    ) -> Table:
        """Read a table by the config and the stored schema. `encoding` is certain only for the file at `self.path`."""
        from mlcli.data.sources.tabular.totals import drop_total_row

        options = encoder.create_read_options() if encoder else ReadOptions()
        options = replace(
            options,
            encoding=self.encoding if path == self.path else None,
            known_values=(*options.known_values, *class_names),
            decimal_mark=self.decimal,
            date_order=self.date_order,
        )
        table = self.read_table(path, options)
        return drop_total_row(table) if drops_total_row else table

    # Splitting

    def split_rows(
        self,
        data: LabeledData,
        strata: np.ndarray,
        fractions: SplitFractions,
        seed: int,
        metadata: DatasetMetadata | None,
    ) -> SplitRows:
        """Cache the split of a large table, because finding its identical rows takes a pass over several columns."""
        inputs, _ = data
        split_rows = functools.partial(super().split_rows, data, strata, fractions, seed, metadata)
        if not inputs.file_cache.is_large:
            return split_rows()

        def write_rows(directory: Path) -> None:
            np.savez(directory / "rows.npz", allow_pickle=False, **split_rows()._asdict())

        strata_hash = hashlib.sha256(np.ascontiguousarray(strata).data).digest()
        key = (self._select_columns(inputs), self.split_by, self.label, inputs.cache_key, strata_hash, fractions, seed)
        with np.load(inputs.file_cache.get_entry("split", key, write_rows) / "rows.npz") as rows:
            return SplitRows(rows["train"], rows["validation"], rows["test"], str(rows["method"]))

    def iterate_sample_keys(self, inputs: Table, metadata: DatasetMetadata | None) -> Iterator[np.ndarray]:
        from mlcli.data.sources.tabular import roles

        return roles.iterate_feature_keys(inputs, self._select_columns(inputs))

    def read_split_keys(
        self, inputs: Table, column: str, is_time: bool, metadata: DatasetMetadata | None
    ) -> np.ndarray:
        from mlcli.data.sources.tabular.categories import hash_values

        name = inputs.resolve_column_name(column)
        if not is_time:
            return hash_values(inputs.get_cells(name))
        for column_type in (DateColumn, NumberColumn, TimeColumn):
            if time_column := column_type.fit(inputs, name, np.arange(len(inputs))):
                return time_column.parse_column(inputs)
        raise InputError(
            f"Column {name!r} holds neither dates nor numbers, so it cannot order the rows. Correct data.split_by.",
            self.get_location("split_by"),
        )

    # Fitting and encoding

    def fit_encoder(self, inputs: Table, train_rows: np.ndarray) -> TableEncoder:
        from mlcli.data.sources.tabular import roles

        selection = self._select_columns(inputs)
        label_names = self._resolve_label_names(inputs)
        label_formats = self._infer_label_formats(inputs)
        sorted_rows = np.sort(train_rows)

        def fit_schema() -> TableEncoder:
            columns, reasons = roles.fit_columns(inputs, selection, sorted_rows)
            unused_names = [name for name in inputs.column_names if name not in (*selection.names, *label_names)]
            ignored_columns = dict.fromkeys(unused_names, roles.EXCLUDED) | reasons
            return TableEncoder(cast(Any, columns), label_names, True, label_formats, ignored_columns, inputs.encoding)

        if inputs.file_cache.is_large:
            adapter = TypeAdapter(TableEncoder)
            key = (selection, label_names, label_formats, inputs.cache_key, hashlib.sha256(sorted_rows.data).digest())
            fields = inputs.file_cache.get_json("schema", key, lambda: adapter.dump_python(fit_schema(), mode="json"))
            encoder = adapter.validate_python(fields)
        else:
            encoder = fit_schema()

        left_out = [
            f"{name!r} ({reason})" for name, reason in encoder.ignored_columns.items() if name in selection.names
        ]
        summary = f" Left out: {', '.join(left_out)}." if left_out else ""
        if not encoder.columns:
            raise InputError(
                f"No feature column remains.{summary} Check data.label and data.drop.", inputs.get_location()
            )
        if left_out:
            logger.warning("%s:%s To use such a column, add it to data.keep.", inputs.get_location(), summary)
        return encoder

    def inherit_fields(self, pretrained: PretrainedData) -> Self:
        """Keep the pretrained label columns as the default, and keep their order, which is that of the head's units."""
        label_names = pretrained.metadata.label_names
        if not pretrained.head_name or not label_names or (self.label and set(self.label) != set(label_names)):
            return self
        if not set(label_names) <= set(self._read_rows(self.locate_data(), None).column_names):
            return self
        return self.model_copy(update={"label": tuple(label_names)})

    def inherit_encoder(self, inputs: Table, pretrained_encoder: TableEncoder) -> TableEncoder:
        """Return the schema for training on `inputs` with the feature columns of another run, for `init_from`."""
        label_names = self._resolve_label_names(inputs)
        try:
            feature_names = [inputs.resolve_column_name(column.name) for column in pretrained_encoder.columns]
        except InputError as error:
            hint = "The loaded first layer requires it. To train without it, list that layer in train.init_from.skip."
            raise InputError(f"{error.message} {hint}", error.location) from None
        if leaked_names := [name for name in label_names if name in feature_names]:
            raise InputError(
                f"The label {leaked_names[0]!r} is a feature of the run in train.init_from. Check data.label.",
                self.get_location("label"),
            )
        unused_names = [name for name in inputs.column_names if name not in (*feature_names, *label_names)]
        known_names = [*pretrained_encoder.ignored_columns, *self._resolve_names(inputs, self.drop)]
        if new_names := [name for name in unused_names if name not in known_names]:
            message = "%s: Left out %s, for which the loaded first layer has no inputs. To use them, skip that layer."
            logger.warning(message, inputs.get_location(), ", ".join(map(repr, new_names)))
        for column in pretrained_encoder.columns:
            column.warn_unusual_values(inputs, column.parse_column(inputs))
        ignored_columns = dict.fromkeys(unused_names, "not a feature of the run in train.init_from")
        label_formats = self._infer_label_formats(inputs)
        return TableEncoder(
            pretrained_encoder.columns, label_names, True, label_formats, ignored_columns, inputs.encoding
        )

    def encode_inputs(self, inputs: Table, encoder: TableEncoder | None) -> np.ndarray:
        if encoder is None:
            raise InputError(
                "The run was not trained on a table. Pass data in the format of the training data.",
                inputs.get_location(),
            )
        return encoder.encode(inputs)

    def store_encoder(self, metadata: DatasetMetadata, encoder: TableEncoder) -> DatasetMetadata:
        return replace(metadata, table_encoder=encoder)

    def get_stored_encoder(self, metadata: DatasetMetadata) -> TableEncoder | None:
        return metadata.table_encoder

    def fit_input_scaler(
        self, inputs: np.ndarray, train_rows: np.ndarray, encoder: TableEncoder, has_token_inputs: bool
    ) -> InputScaler:
        """Scale the continuous features by their median and spread, which a few extreme cells cannot change."""
        if has_token_inputs or not self.normalize:
            return InputScaler.create_identity()
        fit_rows = train_rows[: max(_SCALER_FIT_MIN_ROWS, _SCALER_FIT_VALUES // encoder.feature_count)]
        return InputScaler.fit_robust(inputs[np.sort(fit_rows)], encoder.continuous_mask)

    # Support for `mlcli init`

    def infer_fields(self) -> tuple[Self, np.ndarray]:
        """Add to the fields that are set: the label, the task, the columns to leave out and a split by time."""
        from mlcli.data.sources.tabular import description, labels, roles

        table = self._read_rows(self.locate_data(), None)
        label_names = [table.resolve_column_name(name) for name in self.label or [description.choose_label_name(table)]]
        fields: dict[str, Any] = {"label": tuple(label_names)}
        if table.encoding and table.encoding not in UNICODE_ENCODINGS:
            fields["encoding"] = table.encoding
        source = self.model_copy(update=fields)

        table = labels.drop_unlabeled_rows(table, label_names, ())
        columns, reasons = roles.fit_columns(table, source._select_columns(table), np.arange(len(table)))
        if columns:  # otherwise `fit_encoder` reports the reasons
            fields["drop"] = (*self._resolve_names(table, self.drop), *reasons)
        if self.split_by is None and (time_column := description.find_time_column(table, columns)):
            fields["split_by"] = SplitBy(time=time_column)

        label_formats = source._infer_label_formats(table)
        if not label_formats:
            return self.model_copy(update=fields), labels.parse_string_labels(table, label_names[0])
        values = labels.parse_numeric_labels(table, label_names, label_formats)
        if self.task != "regress" and values.ndim == 1 and description.is_class_column(label_names[0], values):
            fields["task"] = "classify"
            if (values != np.rint(values)).any():
                fields["categorical"] = (*(self.categorical or ()), label_names[0])
                values = labels.parse_string_labels(table, label_names[0])
        return self.model_copy(update=fields), values

    def suggest_fields(self, metadata: DatasetMetadata) -> list[SuggestedField]:
        is_text_file = metadata.table_encoder is not None and metadata.table_encoder.encoding is not None
        sample = read_sample(self.locate_data(), self.encoding) if self.encoding and is_text_file else ""
        fields = [
            SuggestedField("encoding", self.encoding, f"the text reads {sample!r}" if sample else ""),
            SuggestedField("label", self.label, "the columns to predict"),
            SuggestedField("drop", self.drop, "columns that are not features"),
            SuggestedField("keep", self.keep, "features, although they look like identifiers"),
            SuggestedField("categorical", self.categorical, "columns whose values are categories"),
            SuggestedField("decimal", self.decimal, "the decimal mark, as in 1.5 or 1,5"),
        ]
        return [field for field in fields if field.value]

    def describe_data(self, metadata: DatasetMetadata) -> list[DescriptionSection]:
        from mlcli.data.sources.tabular.description import describe_table

        encoder = metadata.table_encoder
        if encoder is None:
            return super().describe_data(metadata)
        table = self._read_rows(self.locate_data(), encoder)
        return [*super().describe_data(metadata), *describe_table(table, encoder, metadata.classes is not None)]

    # Column names

    def _resolve_names(self, table: Table, names: Sequence[str] | None) -> list[str]:
        return [table.resolve_column_name(name) for name in names or ()]

    def _resolve_label_names(self, table: Table) -> list[str]:
        return self._resolve_names(table, self.label or table.column_names[-1:])

    def _select_columns(self, table: Table) -> ColumnSelection:
        from mlcli.data.sources.tabular.roles import ColumnSelection

        excluded_names = [*self._resolve_label_names(table), *self._resolve_names(table, self.drop)]
        if self.split_by and self.split_by.group is not None:  # no held-out row has a group of the training rows
            excluded_names.append(table.resolve_column_name(self.split_by.group))
        return ColumnSelection(
            names=[name for name in table.column_names if name not in excluded_names],
            categorical_names=self._resolve_names(table, self.categorical),
            kept_names=self._resolve_names(table, self.keep),
        )

    def _infer_label_formats(self, table: Table) -> list[NumberFormat]:
        from mlcli.data.sources.tabular.labels import infer_label_formats

        names = self._resolve_label_names(table)
        if len(names) == 1 and names[0] in self._resolve_names(table, self.categorical):
            return []
        key = ("label formats", *names)
        return table.memoize(key, lambda: infer_label_formats(table, names, is_regression=self.task == "regress"))
