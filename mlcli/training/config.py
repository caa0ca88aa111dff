"""The `train` section of a config."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, PlainValidator, model_validator

from mlcli.backends.base import Precision
from mlcli.config.base import Settings
from mlcli.config.fields import (
    Fraction,
    Names,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    create_schema_reference,
    create_spec_validator,
    ensure_list,
)
from mlcli.config.source_locations import get_entry_location
from mlcli.config.validation import format_value
from mlcli.errors import InputError, suggest_names
from mlcli.training import muon  # noqa: F401 (registers the optimizer)
from mlcli.training.class_weights import ClassWeightsField
from mlcli.training.losses import CrossEntropy, Loss
from mlcli.training.metrics import Metric
from mlcli.training.optimizers import Adam, Optimizer
from mlcli.training.parameter_groups import GroupConfig
from mlcli.training.schedules import Constant, Schedule

_DEFAULT_EMA_DECAY = 0.999


def _parse_losses(value: Any) -> tuple[Loss, ...]:
    specs = ensure_list(value)
    if not specs:
        raise ValueError("must name at least one loss")
    return tuple(Loss.from_spec(spec, get_entry_location(value, index)) for index, spec in enumerate(specs))


def _parse_groups(value: Any) -> tuple[GroupConfig, ...] | None:
    if value is None:
        return None
    entries = enumerate(ensure_list(value))
    return tuple(GroupConfig.from_mapping(entry, get_entry_location(value, index)) for index, entry in entries)


def _parse_ema_decay(value: Any) -> Any:
    if isinstance(value, bool):
        return _DEFAULT_EMA_DECAY if value else None
    return value


def _parse_metric_names(value: Any) -> Any:
    names = ensure_list(value)
    for name in names:
        if not isinstance(name, str) or name not in Metric.registry:
            raise InputError(
                f"train: 'metrics' has an unknown metric {format_value(name)}. {suggest_names(name, Metric.registry)}"
            )
    return names


class EarlyStoppingConfig(Settings):
    """`train.early_stopping`: stop after `patience` epochs in which the validation scores do not improve."""

    patience: PositiveInt = 5

    @classmethod
    def get_display_name(cls) -> str:
        return "early_stopping"

    @classmethod
    def from_spec(cls, value: Any) -> Self | None:
        """Accept a boolean, the value of `patience`, or a mapping."""
        if value is None or value is False:
            return None
        if value is True:
            return cls.from_mapping({})
        return cls.from_mapping(value if isinstance(value, dict | cls) else {"patience": value})


class InitFromConfig(Settings):
    """`train.init_from`: start from the best weights of `run`, except for the layers in `skip`."""

    run: Path
    skip: Names = ()

    @classmethod
    def get_display_name(cls) -> str:
        return "init_from"

    @classmethod
    def from_spec(cls, value: Any) -> Self | None:
        """Accept the path of a run, or a mapping."""
        if value is None:
            return None
        return cls.from_mapping(value if isinstance(value, dict | cls) else {"run": value})


# The JSON Schema lists the built-in metrics. Validation also accepts those that are registered later.
_BuiltInMetricName: Any = Literal[*Metric.registry]
_MetricNames = Annotated[
    tuple[str, ...],
    BeforeValidator(_parse_metric_names, json_schema_input_type=_BuiltInMetricName | list[_BuiltInMetricName]),
]
_Losses = Annotated[
    tuple[Loss, ...], PlainValidator(_parse_losses, json_schema_input_type=create_schema_reference("losses"))
]
_Groups = Annotated[tuple[GroupConfig, ...] | None, PlainValidator(_parse_groups, json_schema_input_type=list[Any])]
_EmaDecay = Annotated[Fraction | None, BeforeValidator(_parse_ema_decay, json_schema_input_type=bool | Fraction)]
_EarlyStopping = Annotated[
    EarlyStoppingConfig | None,
    PlainValidator(EarlyStoppingConfig.from_spec, json_schema_input_type=int | bool | dict[str, int]),
]
_InitFrom = Annotated[
    InitFromConfig | None, PlainValidator(InitFromConfig.from_spec, json_schema_input_type=str | dict[str, Any])
]


class TrainConfig(Settings):
    """The `train` section of a config, and the arguments of `Model.compile`."""

    optimizer: Annotated[Optimizer, create_spec_validator(Optimizer)] = Adam()
    lr: NonNegativeFloat | None = None  # None: the optimizer's `lr`
    groups: _Groups = None
    schedule: Annotated[Schedule, create_spec_validator(Schedule)] = Constant()
    loss: _Losses = (CrossEntropy(),)
    class_weights: ClassWeightsField = None
    metrics: _MetricNames | None = None  # None: the task's default metrics
    batch_size: PositiveInt = 64
    epochs: PositiveInt = 1
    clip_norm: PositiveFloat | None = None
    ema: _EmaDecay = None
    precision: Precision = "fp32"
    early_stopping: _EarlyStopping = None
    freeze: Names | None = None
    init_from: _InitFrom = None
    checkpoint_every: PositiveInt | None = None  # in steps

    @model_validator(mode="after")
    def _check_learning_rates(self) -> Self:
        self.optimizer.check_lr_conflict(self.lr)
        if self.base_lr == 0 and any(group.base_lr is not None for group in self.groups or ()):
            raise ValueError("lr=0 cannot be combined with a group's own lr. To train only the groups, use 'freeze'")
        return self

    @property
    def optimizers(self) -> list[Optimizer]:
        """`optimizer`, followed by those that `groups` name."""
        return [self.optimizer, *(group.optimizer for group in self.groups or () if group.optimizer)]

    @property
    def base_lr(self) -> float:
        """The learning rate before the schedule is applied."""
        return self.optimizer.lr if self.lr is None else self.lr

    def compute_lr(self, step: int, total_steps: int, steps_per_epoch: int) -> float:
        """Return the scheduled learning rate of `step`, counted from 0."""
        return self.base_lr * self.schedule.compute_factor(step, total_steps, steps_per_epoch)

    def to_config(self, include_defaults: bool = False) -> Any:
        config = super().to_config(include_defaults)
        if include_defaults:
            del config["optimizer"][self.optimizer.kind]["lr"]  # `lr` may be set in one place only
            config["lr"] = self.base_lr
            if len(self.loss) == 1:
                config["loss"] = config["loss"][0]
        return config
