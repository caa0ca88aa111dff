"""The top-level config, with its `data`, `model` and `train` sections."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, PrivateAttr

from mlcli.config import loading
from mlcli.config.base import Settings
from mlcli.config.fields import NonNegativeInt
from mlcli.config.overrides import apply_override
from mlcli.config.registry import Registered
from mlcli.config.source_locations import LocatedDict, get_entry_location
from mlcli.config.validation import format_value
from mlcli.data.config import DataSource, Task
from mlcli.data.metadata import DatasetMetadata
from mlcli.data.pretrained import PretrainedData
from mlcli.data.splits import DataRequirements, Splits
from mlcli.errors import InputError, Location
from mlcli.graph.builder import build_graph
from mlcli.graph.config import ModelConfig
from mlcli.graph.ir import Graph
from mlcli.layers import Layer
from mlcli.layers.initializers import Initializer
from mlcli.training.config import TrainConfig
from mlcli.training.losses import MSE, CrossEntropy, Loss
from mlcli.training.metrics import get_default_metrics
from mlcli.training.optimizers import Optimizer
from mlcli.training.schedules import Schedule

# For overrides: the registry that a field's value belongs to, and the kind that an absent field stands for.
_FAMILY_BY_FIELD: Mapping[str, type[Registered]] = {
    "layers": Layer,
    "shortcut": Layer,
    "branches": Layer,
    "activation": Layer,
    "init": Initializer,
    "bias_init": Initializer,
    "optimizer": Optimizer,
    "schedule": Schedule,
    "loss": Loss,
}
_DEFAULT_KIND_BY_FIELD = {"optimizer": "adam", "schedule": "constant", "loss": "cross_entropy"}

_MAX_NAME_BYTES = 200
_FORBIDDEN_NAME_CHARACTERS = re.compile(r'[\x00-\x1f/\\:*?"<>|]')


def check_run_name(name: str) -> str:
    """Return `name`, or raise ValueError if it cannot name a directory."""
    if _FORBIDDEN_NAME_CHARACTERS.search(name) or not name.strip(". ") or len(name.encode()) > _MAX_NAME_BYTES:
        raise ValueError(
            f'names a directory, so it must have at most {_MAX_NAME_BYTES} bytes and none of / \\ : * ? " < > |'
        )
    return name


def _create_section_validator(section_class: type[Settings]) -> BeforeValidator:
    return BeforeValidator(lambda mapping: section_class.from_mapping(mapping))


class RunConfig(Settings):
    """A complete config: the data, the model, and how to train it."""

    name: Annotated[str, AfterValidator(check_run_name)] = "run"
    seed: NonNegativeInt = 0
    data: Annotated[DataSource, _create_section_validator(DataSource)] | None = None
    model: Annotated[ModelConfig, _create_section_validator(ModelConfig)]
    train: Annotated[TrainConfig, _create_section_validator(TrainConfig)] = TrainConfig()
    _raw_model_section: Any = PrivateAttr(None)  # with its blocks unexpanded

    @classmethod
    def get_display_name(cls) -> str:
        return "The config"

    @classmethod
    def suggest_field(cls, unknown: Any) -> str:
        for name, section_class in (("train", TrainConfig), ("data", DataSource), ("model", ModelConfig)):
            if unknown in section_class.get_field_names():
                return f"'{unknown}' belongs in '{name}', as {name}.{unknown}."
        return super().suggest_field(unknown)

    def require_data(self) -> DataSource:
        """Return the `data` section, or raise an InputError if there is none."""
        if self.data is None:
            raise InputError("The config needs a 'data' section, such as `data: {source: mnist}`.", self.get_location())
        return self.data

    @property
    def data_requirements(self) -> DataRequirements:
        """What the losses and the first layer require of the data."""
        needs_class_indices = {type(loss) for loss in self.label_losses} == {CrossEntropy}
        return DataRequirements(self._infer_task(), self.model.takes_token_ids, needs_class_indices)

    @property
    def is_language_modeling(self) -> bool:
        """Whether the data source's labels are the next tokens of its inputs."""
        return self.data is not None and self.data.fixed_task is Task.LANGUAGE_MODELING

    @property
    def metric_names(self) -> tuple[str, ...]:
        """`train.metrics`, or else the default metrics of the task."""
        if self.train.metrics is not None:
            return self.train.metrics
        return get_default_metrics(Task.LANGUAGE_MODELING if self._reports_perplexity() else self._infer_task())

    @property
    def effective_train_config(self) -> TrainConfig:
        """The `train` section, with the default metrics of a language model or a regression filled in.

        The other defaults depend on the graph, and are left to the `Objective`.
        """
        if self.train.metrics is None and (self._reports_perplexity() or self._infer_task() is Task.REGRESSION):
            return self.train.model_copy(update={"metrics": self.metric_names})
        return self.train

    @property
    def has_default_loss(self) -> bool:
        return "loss" not in self.train.model_fields_set

    def select_regression_loss(self) -> Self:
        """Return a copy whose loss is `mse`."""
        return self.model_copy(update={"train": self.train.model_copy(update={"loss": (MSE(),)})})

    def load_splits(
        self, stored_metadata: DatasetMetadata | None = None, pretrained: PretrainedData | None = None
    ) -> Splits:
        """Load the data. Its preprocessing is that of `stored_metadata` or `pretrained`, or else is fitted."""
        requirements = self.data_requirements._replace(pretrained=pretrained)
        return self.require_data().load_splits(self.seed, requirements, stored_metadata)

    def build_graph(self, metadata: DatasetMetadata) -> Graph:
        """Build the model's graph for its declared inputs, or else for the data of `metadata`."""
        input_shapes = self.model.input_shapes or {"input": metadata.input_shape}
        return build_graph(self.model, input_shapes, metadata.label_shape, metadata.vocabulary_size)

    def to_resolved_config(self) -> dict[str, Any]:
        """Return the config as plain values, with defaults filled in and no references to other config files."""
        return {
            "name": self.name,
            "seed": self.seed,
            "data": self.require_data().to_config(include_defaults=True),
            "model": self._raw_model_section,
            "train": self.train.to_config(include_defaults=True),
        }

    @property
    def label_losses(self) -> list[Loss]:
        """The losses that read the labels."""
        return [loss for loss in self.train.loss if loss.uses_target and loss.target == "label"]

    def _infer_task(self) -> Task | None:
        """None if no loss reads the labels."""
        label_losses = self.label_losses
        if not label_losses:
            return None
        return Task.CLASSIFICATION if any(loss.is_classification for loss in label_losses) else Task.REGRESSION

    def _reports_perplexity(self) -> bool:
        return self.is_language_modeling and any(loss.is_categorical_nll for loss in self.train.loss)


def read_config(name: str | Path, overrides: Sequence[str] = ()) -> RunConfig:
    """Read and validate a config file. For YAML text, use `parse_config`.

    Args:
        name: A path, or the name of a shipped config.
        overrides: KEY=VALUE strings, applied in order.

    Raises:
        InputError: If the file is missing or invalid. The error has the file and line.
    """
    if not isinstance(name, str | Path):
        raise InputError(
            f"config must be a path or a shipped config's name, not {format_value(name)}. "
            "For a mapping, use Model.from_config."
        )
    path = loading.find_config_file(name)
    return _build_config(loading.load_config_file(path), overrides, path.stem, Location(str(path)))


def parse_config(text: str, overrides: Sequence[str] = ()) -> RunConfig:
    """Validate a config that is given as YAML text. Its relative paths start at the working directory."""
    source = "config"
    return _build_config(loading.load_config_text(text, source), overrides, "run", Location(source))


def _build_config(
    raw_config: LocatedDict, overrides: Sequence[str], default_name: str, location: Location
) -> RunConfig:
    if isinstance(overrides, str):
        overrides = [overrides]
    for override in overrides:
        apply_override(raw_config, override, _FAMILY_BY_FIELD, _DEFAULT_KIND_BY_FIELD)
        loading.normalize_config(raw_config, Path(), after_override=True)
    raw_config.setdefault("name", default_name)

    config = RunConfig.from_mapping(raw_config, location)
    config._raw_model_section = raw_config["model"]
    if config.data and config.data.task == "regress" and config.has_default_loss:
        config = config.select_regression_loss()
    for key, section in (("data", config.data), ("model", config.model), ("train", config.train)):
        if section is not None and raw_config.get(key) is not None:
            section._location = get_entry_location(raw_config, key)
    return config
