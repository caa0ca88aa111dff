"""The models and training settings that `mlcli init` suggests, as commented YAML."""

import math
from typing import Any, NamedTuple

import numpy as np

from mlcli.data.labels import are_binary, are_discrete
from mlcli.data.metadata import DatasetMetadata, get_label_shape, has_string_dtype
from mlcli.data.splits import Splits

_MAX_FLOAT_CLASSES = 20  # float labels, as in a table, with more distinct integer values are regression targets
_TARGET_STEP_COUNT = 2000  # about what a small model needs to converge
_MIN_CONVOLUTION_SIDE = 8
_MIN_FEATURE_MAP_SIDE = 3  # after the last stage
_MAX_STAGE_COUNT = 4

_STAGE_BLOCK_LINES = (
    "blocks:",
    "  stage:  # halves the height and width",
    "    args: {filters: null}",
    "    layers:",
    "      - conv2d: {filters: $filters, kernel: 3, padding: 1, bias: false}",
    "      - maxpool2d: 2",
    "      - batchnorm",
    "      - relu",
)
_LANGUAGE_MODEL_LINES = (
    "layers:",
    "  - embedding: {dim: 256, name: characters}",
    "  - dropout: 0.1",
    "  - lstm: 256",
    "  - dropout: 0.1",
    "  - dense: {units: vocab, tie: characters}  # one unit for each character",
)


class SuggestedField(NamedTuple):
    """A field of the `data` section that `mlcli init` writes, with a trailing comment."""

    name: str
    value: Any
    comment: str


class Recipe(NamedTuple):
    """How to train on a dataset.

    Attributes:
        task: What the model learns, such as "3 classes".
        data_fields: The fields of the `data` section that affect only training, such as `augment`.
        model_lines: The content of the `model` section, without its indentation.
        train_lines: The same for the `train` section.
    """

    task: str
    data_fields: list[SuggestedField]
    model_lines: list[str]
    train_lines: list[str]


def choose_loss(labels: np.ndarray, task: str | None) -> str:
    """Return the name of the loss that suits `labels`, and the value of `data.task` if that is set."""
    if task == "regress":
        return "mse"
    if has_string_dtype(labels) or len(labels) == 0:
        return "cross_entropy"
    if get_label_shape(labels):
        return "bce" if task == "classify" or are_binary(labels) else "mse"
    return "cross_entropy" if task == "classify" or _resemble_classes(labels) else "mse"


def create_supervised_recipe(splits: Splits, loss: str) -> Recipe:
    """Suggest a small convolutional network for images, and otherwise a multilayer perceptron."""
    metadata = splits.metadata
    tasks = {"mse": "a regression", "bce": "binary labels", "cross_entropy": f"{len(metadata.classes or ())} classes"}
    data_fields = []
    has_spatial_labels = len(metadata.label_shape) > 1  # augmentation would not shift them together with the inputs
    if _has_spatial_inputs(metadata) and not has_spatial_labels:
        max_shift = min(metadata.input_shape[1:]) // 16
        comment = "add `flip: true` if mirroring an image keeps its class"
        data_fields.append(SuggestedField("augment", {"crop": max_shift}, comment))

    loss_comment = "  # the metric mae is in the target's original units" if loss == "mse" else ""
    max_epochs = 40 if _has_spatial_inputs(metadata) else 100
    batch_size = 32 if len(splits.train) < 20_000 else 256
    train_lines = [f"loss: {loss}{loss_comment}", *_list_optimizer_lines(len(splits.train), batch_size, max_epochs)]
    return Recipe(tasks[loss], data_fields, _list_supervised_model_lines(metadata), train_lines)


def create_language_model_recipe(splits: Splits) -> Recipe:
    """Suggest a character-level LSTM whose output layer shares the embedding's weights."""
    train_lines = ["loss: cross_entropy", "clip_norm: 1", *_list_optimizer_lines(len(splits.train), 32, max_epochs=40)]
    task = f"a language model of {len(splits.metadata.characters or ''):,} characters"
    return Recipe(task, [], list(_LANGUAGE_MODEL_LINES), train_lines)


def _resemble_classes(labels: np.ndarray) -> bool:
    """Return whether scalar numeric labels have few distinct integer values, or are the class indices 0 to K - 1."""
    if not are_discrete(labels):
        return False
    values = np.unique(labels)
    if labels.dtype.kind == "f":
        return len(values) <= max(2, min(_MAX_FLOAT_CLASSES, len(labels) // 2))
    are_indices = values[0] == 0 and values[-1] == len(values) - 1
    min_samples_per_class = 2 if are_indices else 10
    return len(values) <= max(2, len(labels) // min_samples_per_class)


def _has_spatial_inputs(metadata: DatasetMetadata) -> bool:
    """Return whether samples are (C, H, W), with any number of channels."""
    return len(metadata.input_shape) == 3


def _list_supervised_model_lines(metadata: DatasetMetadata) -> list[str]:
    if _has_spatial_inputs(metadata) and min(metadata.input_shape[1:]) >= _MIN_CONVOLUTION_SIDE:
        shorter_side = min(metadata.input_shape[1:])
        stage_count = min(_MAX_STAGE_COUNT, int(math.log2(shorter_side / _MIN_FEATURE_MAP_SIDE)))
        lines = [*_STAGE_BLOCK_LINES, "layers:"]
        lines += [f"  - stage: {16 * 2**stage}" for stage in range(stage_count)]
        lines += ["  - flatten", "  - dropout: 0.3"]
    else:
        lines = ["layers:"]
        if len(metadata.input_shape) > 1:
            lines.append("  - flatten")
        lines.append("  - dense: {units: 64, activation: relu, repeat: 2}")

    unit_count = len(metadata.classes) if metadata.classes else math.prod(metadata.label_shape)
    unit_meaning = "class" if metadata.classes else "target"
    lines.append(f"  - dense: {{units: {unit_count}, name: head}}  # one unit for each {unit_meaning}")
    if len(metadata.label_shape) > 1:
        lines.append(f"  - reshape: {list(metadata.label_shape)}")
    return lines


def _list_optimizer_lines(sample_count: int, batch_size: int, max_epochs: int) -> list[str]:
    epochs = min(max_epochs, max(3, round(_TARGET_STEP_COUNT * batch_size / sample_count)))
    return ["optimizer: adamw", "lr: 3e-3", "schedule: one_cycle", f"batch_size: {batch_size}", f"epochs: {epochs}"]
