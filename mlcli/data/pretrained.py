"""What a new run's data inherits from the run that `train.init_from` loads layers from."""

from dataclasses import dataclass, replace

from mlcli.data.metadata import ClassLabels, DatasetMetadata
from mlcli.data.sources.tabular.encoder import TableEncoder
from mlcli.errors import InputError, Location

_MAX_QUOTED_CLASSES = 8


@dataclass(frozen=True)
class PretrainedData:
    """The metadata that loaded layers depend on. Their weights are meaningless with another encoding or class order.

    Attributes:
        metadata: The metadata of the pretrained run.
        keeps_inputs: Whether the first layer is loaded, so that the inputs must keep their encoding and scaling.
        head_name: The last layer if it is loaded, so that the outputs must keep their classes or scaling. Else None.
        location: Where the config has `init_from`.
        feature_names: The columns, if the pretrained model was trained in Python on a data frame.
    """

    metadata: DatasetMetadata
    keeps_inputs: bool
    head_name: str | None
    location: Location | None
    feature_names: list[str] | None = None

    def select_columns(self, encoder: TableEncoder) -> TableEncoder:
        """Return a newly fitted `encoder` with only the columns of `feature_names`, in their order.

        Raises:
            InputError: If one of them is not among its features.
        """
        if self.feature_names is None:
            return encoder
        column_by_name = {column.name: column for column in encoder.columns}
        if missing_names := [name for name in self.feature_names if name not in column_by_name]:
            raise InputError(
                f"The loaded first layer requires the feature columns {missing_names}. Add them to the table or to "
                "data.keep, or list the layer in `skip`.",
                self.location,
            )
        unused_names = [name for name in column_by_name if name not in self.feature_names]
        reasons = dict.fromkeys(unused_names, "not a feature of the run in train.init_from")
        columns = [column_by_name[name] for name in self.feature_names]
        return replace(encoder, columns=columns, ignored_columns=encoder.ignored_columns | reasons)

    def update_metadata(self, fitted: DatasetMetadata, is_regression: bool) -> DatasetMetadata:
        """Return `fitted` with the scalers and classes that the loaded layers were trained with.

        Raises:
            InputError: If the new data has a class for which the loaded head has no unit.
        """
        pretrained = self.metadata
        if self.keeps_inputs and fitted.accepts_scaler(pretrained.input_scaler):
            fitted = replace(fitted, input_scaler=pretrained.input_scaler)
        if self.keeps_inputs and fitted.vocabulary_size and pretrained.vocabulary_size:
            fitted = replace(fitted, vocabulary_size=max(fitted.vocabulary_size, pretrained.vocabulary_size))
        if self.head_name is None or fitted.label_shape != pretrained.label_shape:
            return fitted
        if fitted.classes and pretrained.classes:
            self._require_known_classes(fitted.classes, pretrained.classes)
            return replace(fitted, classes=pretrained.classes)
        if is_regression and pretrained.classes is None:
            return replace(fitted, target_scaler=pretrained.target_scaler)
        return fitted

    def _require_known_classes(self, classes: ClassLabels, pretrained_classes: ClassLabels) -> None:
        known_names = {str(label) for label in pretrained_classes}
        new_classes = [label for label in classes if str(label) not in known_names]
        if not new_classes:
            return
        hint = f"To train the layer from scratch, add `skip: [{self.head_name}]`"
        if self.metadata.is_imported and not self.metadata.has_string_classes:
            hint += "; to name its classes, import the model again with --classes"
        raise InputError(
            f"The data has classes such as {new_classes[:_MAX_QUOTED_CLASSES]}, but the loaded layer {self.head_name} "
            f"has units only for classes such as {pretrained_classes[:_MAX_QUOTED_CLASSES]}. {hint}.",
            self.location,
        )
