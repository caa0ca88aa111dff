"""The `DataSource` interface: the `data` section of a config, and how to load what it describes."""

import enum
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import (
    BeforeValidator,
    Field,
    ModelWrapValidatorHandler,
    PlainValidator,
    PrivateAttr,
    TypeAdapter,
    ValidationError,
    field_validator,
    model_validator,
)

from mlcli.config.base import Settings, to_plain_value
from mlcli.config.fields import Fraction, PositiveInt
from mlcli.config.registry import Registered
from mlcli.data import datasets
from mlcli.data.augmentation import Augmentation
from mlcli.data.dataset import Dataset
from mlcli.data.description import DescriptionSection
from mlcli.data.metadata import DatasetMetadata
from mlcli.data.pretrained import PretrainedData
from mlcli.data.recipes import Recipe, SuggestedField
from mlcli.data.splits import DataRequirements, Splits
from mlcli.data.tokenizer import Tokenizer
from mlcli.errors import InputError, suggest_names

AUTO_VALIDATION = "auto"
_AUTO_VALIDATION_FRACTION = 0.1


class Task(enum.StrEnum):
    """What a model learns from the data. The first two values are those of `data.task`."""

    CLASSIFICATION = "classify"
    REGRESSION = "regress"
    LANGUAGE_MODELING = "language_modeling"


class SplitBy(Settings):
    """Holds out the latest rows of a table, or whole groups of rows, instead of random rows."""

    time: str | None = Field(default=None, description="A column of dates or numbers that orders the rows.")
    group: str | None = Field(default=None, description="A column whose equal values must stay in one split.")

    @classmethod
    def get_display_name(cls) -> str:
        return "split_by"

    @model_validator(mode="after")
    def _require_one_column(self) -> Self:
        if (self.time is None) == (self.group is None):
            raise ValueError("requires either 'time' or 'group', as in {time: date}")
        return self


class PredictionInputs(NamedTuple):
    """Unlabeled samples, and a display name for each, such as `cat.jpg` or `offers.csv:2`.

    `columns` holds the cells of each column as they are written, if the samples are the rows of a table.
    """

    names: Sequence[str]
    dataset: Dataset
    columns: Mapping[str, Sequence[str]] | None = None


class TrainingPlan(NamedTuple):
    """What `mlcli init` decided: the source with its inferred fields, the splits that it gives, and the loss's name."""

    source: DataSource
    splits: Splits
    loss: str


def _parse_path_or_fraction(value: Any) -> Path | float | None:
    if value is None or isinstance(value, str | Path):
        return Path(value) if value else None
    if isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < 1:
        return float(value)
    raise ValueError("must be a path, or a fraction that is at least 0 and below 1")


_PathOrFraction = Annotated[
    Path | float | None, PlainValidator(_parse_path_or_fraction, json_schema_input_type=str | float)
]


def _resolve_auto_fraction(value: Any) -> Any:
    return _AUTO_VALIDATION_FRACTION if value == AUTO_VALIDATION else value


_FractionOrAuto = Annotated[
    Fraction, BeforeValidator(_resolve_auto_fraction, json_schema_input_type=Fraction | Literal["auto"])
]


class DataSource(Registered):
    """The `data` section of a config, and the code that loads what it describes.

    A subclass that sets `kind` is registered as `data.source: <kind>`, and the fields that it declares become fields
    of the section. `DataSource(source="csv", ...)` returns an instance of the registered class.

    To add a source, subclass `SupervisedSource`, `TabularSource` or `LanguageModelSource`. A direct subclass implements
    `load_splits`, `load_evaluation_data` and `load_prediction_inputs`.
    """

    family: ClassVar = "data source"
    # False for a named dataset, which is downloaded unless `path` is set.
    requires_path: ClassVar[bool] = True
    # The task, if the source determines it. Otherwise it follows from `data.task`, the loss and the labels.
    fixed_task: ClassVar[Task | None] = None
    # Whether the data has named columns, which `split_by` requires.
    has_columns: ClassVar[bool] = False
    # Whether `recognizes_path` accepts so much that every other source is asked first.
    is_generic: ClassVar[bool] = False
    # The config field that sets the sample shape, if any. Named in the error for a shape mismatch.
    input_shape_field: ClassVar[str | None] = None

    source: str = Field(description="A named dataset such as `mnist`, or a format such as `csv`.")
    path: Path | None = Field(default=None, description="The file or directory to read. Optional for a named dataset.")
    validation: _FractionOrAuto = Field(
        default=0.05,
        description="The fraction of the training data that is held out to select the best checkpoint. `auto` is 0.1.",
    )
    test: _PathOrFraction = Field(
        default=None,
        description="The path of the test data, or a fraction to hold out. Defaults to the source's own test split, or "
        "else to 0.1; a language model has none by default. With 0, a `validation` that is unset or `auto` is 0 "
        "too, so that every sample is trained on.",
    )
    split_by: Annotated[SplitBy, BeforeValidator(SplitBy.from_mapping)] | None = Field(
        default=None,
        description="For a table: `{time: COLUMN}` holds out the latest rows, and `{group: COLUMN}` whole groups.",
    )
    limit: PositiveInt | None = Field(default=None, description="The maximum number of training samples.")
    task: Literal["classify", "regress"] | None = Field(
        default=None, description="Whether the labels are classes or regression targets. By default the loss decides."
    )
    normalize: bool = Field(
        default=True,
        description="Standardize each channel or feature with the statistics of the training split. For `csv` and "
        "`npz`, regression targets are standardized too.",
    )
    augment: Annotated[Augmentation, BeforeValidator(Augmentation.parse_spec)] | None = Field(
        default=None, description="Random transforms of the training images: `crop`, `flip` and `cutout`."
    )

    # Fields of other sources that are set to false or [], as when overriding an inherited `regular: true`.
    _disabled_fields: dict[str, Any] = PrivateAttr(default_factory=dict)

    # Loading

    def load_splits(
        self, seed: int, requirements: DataRequirements, stored_metadata: DatasetMetadata | None = None
    ) -> Splits:
        """Read the data, split it, and fit the metadata on the training split.

        Args:
            seed: Seeds the split. The same files, fields and seed must give the same splits.
            requirements: How the model and its loss interpret the data.
            stored_metadata: The metadata of an existing run, to apply instead of fitting new metadata.

        Raises:
            InputError: If the files are invalid, or differ from those that `stored_metadata` was fitted on.
        """
        raise NotImplementedError

    def load_evaluation_data(self, path: Path, metadata: DatasetMetadata, split: str) -> Dataset:
        """Read labeled data at `path` for `mlcli eval --data`, and prepare it with the run's `metadata`.

        `split` chooses among the predefined splits at `path`, if it has several.
        """
        raise NotImplementedError

    def load_prediction_inputs(self, path: Path, metadata: DatasetMetadata) -> PredictionInputs:
        """Read unlabeled samples at the existing `path` for `mlcli predict`, and prepare them with `metadata`."""
        raise NotImplementedError

    def load_predefined_test_split(self, metadata: DatasetMetadata) -> Dataset | None:
        """Return the test split if it can be read without the training files, and otherwise None."""
        return None

    def load_split(self, split: str, seed: int, requirements: DataRequirements, metadata: DatasetMetadata) -> Dataset:
        """Load the "train", "validation" or "test" split of the run that stores `metadata`."""
        if metadata.is_imported:
            raise InputError("The run was imported, so it has no data of its own. Pass a dataset with --data.")
        if split == "test" and (test_dataset := self.load_predefined_test_split(metadata)):
            return test_dataset
        dataset = self.load_splits(seed, requirements, metadata).datasets.get(split)
        if dataset is None:
            raise InputError(f"The run has no {split} split. Pass labeled data with --data, or choose another --split.")
        return dataset

    def locate_data(self) -> Path:
        """Return `path`, or else the directory of the named dataset, which is downloaded if necessary."""
        return datasets.locate_dataset(self.source) if self.path is None else self.path

    def create_tokenizer(self, metadata: DatasetMetadata) -> Tokenizer | None:
        """Return the tokenizer stored in `metadata`, if any. Having one does not imply `Task.LANGUAGE_MODELING`."""
        return None

    def inherit_fields(self, pretrained: PretrainedData) -> Self:
        """Return a copy with the fields that the layers loaded by `train.init_from` require, such as an image size."""
        return self

    # Support for `mlcli init`

    def plan_training(self) -> TrainingPlan:
        """Infer the unset fields and the loss, and load the data with them."""
        raise InputError(f"init cannot generate a config for the source {self.source}. Write one by hand.")

    def suggest_fields(self, metadata: DatasetMetadata) -> list[SuggestedField]:
        """Return the source's own fields that `init` writes into the config."""
        return []

    def suggest_recipe(self, plan: TrainingPlan) -> Recipe:
        """Return the model and the training settings that `init` writes for the result of `plan_training`."""
        raise NotImplementedError

    def describe_data(self, metadata: DatasetMetadata) -> list[DescriptionSection]:
        """Return what `init` prints about how the files are read, such as the columns and what is left out."""
        return []

    @classmethod
    def recognizes_path(cls, path: Path) -> bool:
        """Return whether `mlcli init --data` should choose this source for the existing `path`."""
        return False

    # Registry and config parsing

    def __new__(cls, /, *_: Any, **fields: Any) -> Self:
        name = fields.get("source")
        if cls is DataSource and isinstance(name, str):
            return super().__new__(cls.registry.get(name.lower(), cls))  # validation reports an unknown name
        return super().__new__(cls)

    @classmethod
    def get_source_classes(cls) -> dict[str, type[DataSource]]:
        """Return the registered sources by name."""
        return dict(cls.registry)

    @classmethod
    def get_display_name(cls) -> str:
        return "data"

    @classmethod
    def get_field_names(cls) -> list[str]:
        """Return the fields of this source. For `DataSource` itself, return those of all registered sources."""
        names = super().get_field_names()
        if cls is DataSource:
            for source_class in cls.get_source_classes().values():
                names += [name for name in source_class.get_field_names() if name not in names]
        return names

    @classmethod
    def model_json_schema(cls, *arguments: Any, **options: Any) -> dict[str, Any]:
        """Return the JSON Schema of this source. That of `DataSource` has the fields of all registered sources."""
        schema = super().model_json_schema(*arguments, **options)
        if cls is DataSource:
            for source_class in cls.get_source_classes().values():
                schema["properties"] |= source_class.model_json_schema(*arguments, **options)["properties"]
        return schema

    def to_config(self, include_defaults: bool = False) -> dict[str, Any]:
        """Return the section as a flat mapping: common fields, then the source's fields, then `augment`."""
        fields = Settings.to_config(self, include_defaults) | to_plain_value(self._disabled_fields)
        if "augment" in fields:
            fields["augment"] = fields.pop("augment")
        return fields

    @field_validator("source")
    @classmethod
    def _validate_source_name(cls, name: str) -> str:
        if name.lower() not in cls.registry:
            raise InputError(f"Unknown data source '{name}'. {suggest_names(name, cls.registry)}")
        return name.lower()

    @model_validator(mode="wrap")
    @classmethod
    def _validate_section(cls, fields: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        """Validate the source's own fields, and reject those of other sources unless they are disabled."""
        if not isinstance(fields, dict):
            return validate(fields)
        foreign_names = [name for name in fields if name not in cls.model_fields and _find_field_owners(name)]
        own_fields = {name: value for name, value in fields.items() if name not in foreign_names}
        if cls.kind:
            own_fields.setdefault("source", cls.kind)
        if own_fields.get("test") == 0 and own_fields.get("validation", AUTO_VALIDATION) == AUTO_VALIDATION:
            own_fields["validation"] = 0
        source = validate(own_fields)

        if source.split_by and not source.has_columns:
            raise ValueError(f"'split_by' names a column, but the source {source.source} has none. Remove 'split_by'")
        if source.requires_path and source.path is None:
            raise ValueError(f"source '{source.source}' requires 'path', the file or directory to read")
        for name in foreign_names:
            if fields[name] is not None:
                source._disabled_fields[name] = _parse_disabled_field(name, fields[name], source.source)
        return source


def _find_field_owners(field_name: str) -> list[type[DataSource]]:
    return [source for source in DataSource.get_source_classes().values() if field_name in source.model_fields]


def _parse_disabled_field(name: str, value: Any, source_name: str) -> Any:
    """Parse the value of another source's field, and raise ValueError unless it is false or empty."""
    owners = _find_field_owners(name)
    field_type: Any = owners[0].model_fields[name].annotation
    try:
        parsed_value = TypeAdapter(field_type).validate_python(value)
    except ValidationError:
        pass
    else:
        if not parsed_value:
            return parsed_value
    owner_names = " or ".join(sorted(owner.kind for owner in owners))
    raise ValueError(f"'{name}' is for the source {owner_names}, but the source is {source_name}. Remove '{name}'")
