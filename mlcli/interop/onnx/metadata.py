"""The `metadata_props` entries of exported files.

The entry keys and the JSON keys are a stored format: files that were exported by earlier releases must keep importing.

    classes      JSON list with the label of each output unit; omitted if the model has no classes
    vocabulary   JSON list with the string of each token id; omitted if the model has no tokenizer
    mlcli        JSON object with the keys of `MetadataSchema`; omitted if a `Model` is exported rather than a run
"""

import json
import logging
from dataclasses import replace
from typing import Any, NotRequired, TypedDict

import onnx
from pydantic import TypeAdapter, ValidationError

from mlcli.data.metadata import DatasetMetadata
from mlcli.interop.model_format import TrainingMetadata
from mlcli.model import Model
from mlcli.runs.config import RunConfig
from mlcli.workflows.sharing import remove_paths

CLASSES_KEY = "classes"
VOCABULARY_KEY = "vocabulary"
TRAINING_METADATA_KEY = "mlcli"

_SPECIAL_TOKENS = ("<start>", "<end>", "<unknown>")
_STORED_TRAIN_FIELDS = ("loss", "metrics")

logger = logging.getLogger(__name__)


class MetadataSchema(TypedDict):
    """The JSON object in the `mlcli` entry."""

    seed: int
    data: dict[str, Any]  # the config's `data` section, without file paths
    train: dict[str, Any]  # `loss` and `metrics` of the config's `train` section, or nothing
    description: DatasetMetadata  # the same object as `data` in run.json
    label_means: NotRequired[list[float]]  # as in run.json


def encode_label_entries(model: Model) -> dict[str, str]:
    """Return the `classes` and `vocabulary` entries, which are meant for other programs. The import ignores them."""
    entries = {}
    if model.classes:
        entries[CLASSES_KEY] = json.dumps(model.classes, ensure_ascii=False)
    if model.tokenizer:
        entries[VOCABULARY_KEY] = json.dumps([*_SPECIAL_TOKENS, *model.tokenizer.characters], ensure_ascii=False)
    return entries


def encode_training_entry(
    config: RunConfig, dataset_metadata: DatasetMetadata, label_means: list[float] | None
) -> dict[str, str]:
    """Return the `mlcli` entry, from which an import rebuilds the run."""
    document: MetadataSchema = {
        "seed": config.seed,
        "data": _get_portable_data_config(config),
        "train": _get_portable_train_config(config),
        "description": replace(dataset_metadata, class_weights=None),  # only training uses them
    }
    if label_means:
        document["label_means"] = label_means
    return {TRAINING_METADATA_KEY: TypeAdapter(MetadataSchema).dump_json(document, by_alias=True).decode()}


def decode_training_entry(proto: onnx.ModelProto) -> TrainingMetadata | None:
    """Parse the `mlcli` entry. Returns None if it is absent, and also logs a warning if it is invalid."""
    text = next((entry.value for entry in proto.metadata_props if entry.key == TRAINING_METADATA_KEY), None)
    if text is None:
        return None
    try:
        document = TypeAdapter(MetadataSchema).validate_json(text)
    except ValidationError:
        logger.warning("The file's '%s' metadata entry is invalid, so only its graph is used.", TRAINING_METADATA_KEY)
        return None
    return TrainingMetadata(
        seed=document["seed"],
        data_config=document["data"],
        train_config=document["train"],
        dataset_metadata=document["description"],
        label_means=document.get("label_means"),
    )


def _get_portable_data_config(config: RunConfig) -> dict[str, Any]:
    """Return the `data` section without its file paths."""
    data_config = remove_paths(config.require_data(), include_defaults=False)
    data_config.pop("path", None)
    if isinstance(data_config.get("test"), str):  # a path rather than a fraction
        del data_config["test"]
    return data_config


def _get_portable_train_config(config: RunConfig) -> dict[str, Any]:
    """Return `loss` and `metrics`, unless a loss refers to an intermediate value, whose name an import changes."""
    if any(loss.output is not None or loss.target not in ("label", "input") for loss in config.train.loss):
        return {}
    return {key: value for key, value in config.train.to_config().items() if key in _STORED_TRAIN_FIELDS}
