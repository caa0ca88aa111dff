"""`train.class_weights`: validating it, and resolving it to one weight for each class."""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from pydantic import PlainValidator

from mlcli.config.fields import PositiveFloat
from mlcli.config.source_locations import get_entry_location
from mlcli.config.validation import format_value
from mlcli.errors import InputError, Location, suggest_names
from mlcli.training.losses import CrossEntropy, Loss
from mlcli.utils.shapes import Shape

# Weights are float32, and are summed over a batch.
_MIN_WEIGHT = 1e-12
_MAX_WEIGHT = 1e12


def _parse_class_weights(value: Any) -> Any:
    if value is None or (isinstance(value, str) and value == "balanced"):
        return value
    if not isinstance(value, dict) or not value:
        raise ValueError("must be 'balanced', or a mapping from class names to weights")
    for name, weight in value.items():
        is_number = isinstance(weight, int | float | np.integer | np.floating) and not isinstance(weight, bool)
        if not (is_number and _MIN_WEIGHT <= weight <= _MAX_WEIGHT):
            raise InputError(
                f"The weight of the class '{name}' must be a number from {_MIN_WEIGHT:g} to {_MAX_WEIGHT:g}, "
                f"not {format_value(weight)}.",
                get_entry_location(value, name),
            )
    return {str(name): float(weight) for name, weight in value.items()}


ClassWeightsField = Annotated[
    Literal["balanced"] | dict[str, float] | None,
    PlainValidator(_parse_class_weights, json_schema_input_type=Literal["balanced"] | dict[str, PositiveFloat]),
]


class ClassLayout(NamedTuple):
    """What the weights of a classification loss refer to.

    Attributes:
        weight_count: The number of classes or, for a multi-label classifier, of labels.
        is_multi_label: If True, each weight applies to the positive samples of one label.
    """

    weight_count: int
    is_multi_label: bool = False

    @classmethod
    def from_loss(cls, loss: Loss, logits_shape: Shape) -> ClassLayout:
        if isinstance(loss, CrossEntropy):
            return cls(logits_shape[loss.get_class_axis(logits_shape)])
        if len(logits_shape) == 2 and logits_shape[1] > 1:
            return cls(logits_shape[1], is_multi_label=True)
        return cls(2)

    def resolve_names(
        self, weight_by_name: Mapping[str, float], names: Sequence[Any] | None, location: Location | None
    ) -> list[float]:
        """Return the weight of each class, by default 1. Classes without `names` are named by their index.

        Raises:
            InputError: If a name is unknown.
        """
        class_names = [str(name) for name in names or range(self.weight_count)][: self.weight_count]
        index_by_name = {name: index for index, name in enumerate(class_names)}
        for index, name in enumerate(class_names):
            if name.lower() in ("true", "false"):  # YAML reads each spelling as the same boolean
                index_by_name.setdefault(name.capitalize(), index)
        weights = [1.0] * self.weight_count
        for name, weight in weight_by_name.items():
            if name not in index_by_name:
                noun = "label" if self.is_multi_label else "class"
                hint = suggest_names(name, class_names)
                raise InputError(f"class_weights has an unknown {noun} '{name}'. {hint}", location)
            weights[index_by_name[name]] = weight
        return weights

    def compute_balanced_weights(self, labels: np.ndarray) -> list[float]:
        """Return weights with which all classes have the same total weight. An absent class gets 1.

        They are n / (classes · class count) as in scikit-learn, or for each label its negatives / positives.
        """
        if self.is_multi_label:
            if math.prod(labels.shape[1:]) != self.weight_count:
                raise InputError(
                    f"bce needs {self.weight_count} labels for each sample, but y has shape {labels.shape}."
                )
            positive_counts = (labels.reshape(len(labels), -1) > 0.5).sum(axis=0).tolist()
            return [(len(labels) - count) / count if 0 < count < len(labels) else 1.0 for count in positive_counts]
        # Padding is left out, as are invalid labels, which the loss reports.
        class_indices = np.rint(labels[(labels >= 0) & (labels <= self.weight_count - 1)]).astype(np.intp)
        counts = np.bincount(class_indices, minlength=self.weight_count)
        mean_count = len(class_indices) / max(int(np.count_nonzero(counts)), 1)
        return [mean_count / count if count else 1.0 for count in counts.tolist()]
