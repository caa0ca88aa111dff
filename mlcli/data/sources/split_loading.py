"""The steps by which a `SupervisedSource` turns its files into splits and fits their metadata."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from mlcli.data import cache
from mlcli.data.dataset import Dataset
from mlcli.data.duplicates import warn_about_overlap
from mlcli.data.labels import are_discrete, list_classes
from mlcli.data.metadata import RULES_VERSION, DatasetMetadata, get_label_shape, has_string_dtype
from mlcli.data.normalization import TargetScaler
from mlcli.data.partitioning import SplitFractions, SplitRows, split_stratified
from mlcli.data.sources.base import Task
from mlcli.data.splits import DataRequirements, Splits, compute_fingerprint, require_unchanged_data
from mlcli.errors import InputError

if TYPE_CHECKING:
    from mlcli.data.sources.supervised import LabeledData, RawInputs, SupervisedSource

_DEFAULT_TEST_FRACTION = 0.1


@dataclass(frozen=True)
class SplitLoader:
    """Calls the hooks of `source` in order. The attributes are the arguments of `DataSource.load_splits`."""

    source: SupervisedSource
    seed: int
    requirements: DataRequirements

    def load_splits(self, stored_metadata: DatasetMetadata | None) -> Splits:
        if stored_metadata:
            return self._build_splits(stored_metadata, is_new_run=False)
        splits = self._build_splits(None, is_new_run=True)
        if pretrained := self.requirements.pretrained:
            # The files are read again with the final metadata, exactly as `eval` and `resume` will read them.
            metadata = pretrained.update_metadata(splits.metadata, self.requirements.task == Task.REGRESSION)
            splits = self._build_splits(metadata, is_new_run=True)

        has_own_test_files = splits.test is not None and splits.test.rows is None
        if splits.test and has_own_test_files and self.source.requires_path:  # a named dataset's splits are fixed
            warn_about_overlap(splits.train, splits.test)
        return splits.store_sizes()

    def _build_splits(self, metadata: DatasetMetadata | None, is_new_run: bool) -> Splits:
        """Apply `metadata`, or fit it if it is None. A new run records its hashes; a stored run checks them."""
        source = self.source
        # `data.test` is checked first but read last: the metadata decides whether "01" is a string or a number.
        test_path = source.test if isinstance(source.test, Path) else None
        if test_path:
            source.resolve_path(test_path, source.get_location("test"))
        test_data = None if test_path else source.read_test_data(metadata)
        validation_data = source.read_validation_data(metadata)
        raw_inputs, labels = source.read_training_data(metadata)
        if self.requirements.needs_class_indices:
            labels = source.decode_class_labels(labels)
        task = self._resolve_task(labels)
        has_class_labels = task is Task.CLASSIFICATION and not get_label_shape(labels) and are_discrete(labels)

        test_fraction = source.test if isinstance(source.test, float) else _DEFAULT_TEST_FRACTION
        fractions = SplitFractions(
            validation=0.0 if validation_data else source.validation,
            test=0.0 if test_path or test_data else test_fraction,
        )
        strata = labels.ravel() if has_class_labels else np.zeros(len(labels))
        rows = self._assign_rows((raw_inputs, labels), strata, fractions, metadata)
        train_rows = rows.train[: source.limit]

        encoder = source.get_stored_encoder(metadata) if metadata else self._create_encoder(raw_inputs, train_rows)
        inputs = source.encode_inputs(raw_inputs, encoder)
        self._validate_shapes(inputs, labels)
        if metadata is None:
            classes = list_classes(labels) if has_class_labels else None
            metadata = self._fit_metadata(inputs, labels, train_rows, encoder, classes, task)
        fingerprint = compute_fingerprint(inputs, labels)
        if is_new_run:
            metadata = replace(metadata, fingerprint=fingerprint, split_checksum=rows.compute_checksum())
        else:
            require_unchanged_data(fingerprint, metadata, rows.compute_checksum())

        dataset = metadata.create_dataset(inputs, labels)
        cache.advise_random_access(inputs)
        if test_path:
            test_data = source.read_test_data(metadata)
        return Splits(
            train=replace(dataset.select_subset(np.sort(train_rows)), augmentation=source.augment),
            validation=self._create_held_out_split("validation", validation_data, dataset, rows.validation, metadata),
            test=self._create_held_out_split("test", test_data, dataset, rows.test, metadata),
            metadata=metadata,
            methods={name: rows.method for name, fraction in fractions._asdict().items() if fraction},
        )

    def _resolve_task(self, labels: np.ndarray) -> Task:
        """Return the task given by the source, `data.task`, the loss or the label dtype, in that order of priority."""
        source = self.source
        if source.task == "classify":
            conflict = None
            if not are_discrete(labels):
                conflict = "the labels are not integers"
            elif self.requirements.task == Task.REGRESSION:
                conflict = "train.loss is a regression loss"
            if conflict:
                message = f"data.task is classify, but {conflict}. Remove data.task."
                raise InputError(message, source.get_location("task"))

        default_task = Task.REGRESSION if labels.dtype.kind == "f" else Task.CLASSIFICATION
        task = Task(source.fixed_task or source.task or self.requirements.task or default_task)
        if has_string_dtype(labels) and (task is Task.REGRESSION or get_label_shape(labels)):
            if get_label_shape(labels):
                requirement = "one label per sample"
            elif source.task:
                requirement = "data.task=classify"
            else:
                requirement = "train.loss=cross_entropy"
            message = f"Labels such as '{labels.flat[0]}' are strings, which require {requirement}."
            raise InputError(message, source.get_location("label"))
        return task

    def _assign_rows(
        self, data: LabeledData, strata: np.ndarray, fractions: SplitFractions, metadata: DatasetMetadata | None
    ) -> SplitRows:
        if metadata and metadata.rules_version == 1:
            rows = split_stratified(strata, fractions, self.seed)
        else:
            rows = self.source.split_rows(data, strata, fractions, self.seed, metadata)
        if len(rows.train) == 0:
            cause = "distinct times" if self.source.split_by else "samples"
            raise InputError(
                f"None of the {len(strata)} samples is left for training with validation={fractions.validation} and "
                f"test={fractions.test}. Provide more {cause}, or set data.test=0 and data.validation=0.",
                self.source.get_location(),
            )
        return rows

    def _create_encoder(self, inputs: RawInputs, train_rows: np.ndarray) -> Any:
        pretrained = self.requirements.pretrained
        if pretrained is None or not pretrained.keeps_inputs:
            return self.source.fit_encoder(inputs, train_rows)
        pretrained_encoder = self.source.get_stored_encoder(pretrained.metadata)
        if pretrained_encoder is not None:
            return self.source.inherit_encoder(inputs, pretrained_encoder)
        encoder = self.source.fit_encoder(inputs, train_rows)
        return pretrained.select_columns(encoder) if self.source.has_columns else encoder

    def _validate_shapes(self, inputs: np.ndarray, labels: np.ndarray) -> None:
        if inputs[0].size == 1 and labels.ndim > 2:
            raise InputError(
                f"Each sample is a single value, but each label has shape {labels.shape[1:]}. "
                "Check whether inputs and labels are swapped.",
                self.source.get_location(),
            )
        if self.source.augment:
            self.source.augment.validate_shape(inputs.shape[1:], self.source.get_location("augment"))

    def _fit_metadata(
        self,
        inputs: np.ndarray,
        labels: np.ndarray,
        train_rows: np.ndarray,
        encoder: Any,
        classes: list[Any] | None,
        task: Task,
    ) -> DatasetMetadata:
        source = self.source
        has_token_inputs = self.requirements.has_token_inputs
        has_regression_loss = task is Task.REGRESSION and self.requirements.task == Task.REGRESSION
        scales_targets = has_regression_loss and source.standardizes_targets and source.normalize and labels.ndim <= 2
        metadata = DatasetMetadata(
            input_shape=inputs.shape[1:],
            label_shape=get_label_shape(labels),
            classes=classes,
            input_scaler=source.fit_input_scaler(inputs, train_rows, encoder, has_token_inputs),
            fingerprint="",  # set by the caller
            vocabulary_size=max(int(inputs.max()), 0) + 1 if has_token_inputs else None,
            target_scaler=TargetScaler.fit(labels[train_rows]) if scales_targets else None,
            rules_version=RULES_VERSION,
        )
        return source.store_encoder(metadata, encoder)

    def _create_held_out_split(
        self,
        name: str,
        predefined_data: LabeledData | None,
        dataset: Dataset,
        rows: np.ndarray,
        metadata: DatasetMetadata,
    ) -> Dataset | None:
        if not predefined_data:
            return dataset.select_subset(np.sort(rows)) if len(rows) else None
        try:
            return self.source.create_dataset(predefined_data, metadata)
        except InputError as error:
            if error.location:
                raise
            hint = f"Correct the {name} data, or set data.{name}=0 to train without it."
            raise InputError(f"{error.message} {hint}", self.source.get_location(name)) from None
