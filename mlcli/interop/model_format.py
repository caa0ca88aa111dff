"""The interface that a model file format implements, and the registry that selects one by file suffix."""

import pkgutil
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from mlcli.data.metadata import DatasetMetadata
from mlcli.interop.config_emitter import ModelDefinition
from mlcli.utils.shapes import Shape

# Lowercase file suffix -> "module:class". A class is imported on first use, as its module may need an optional package.
MODEL_FORMATS = {".onnx": "mlcli.interop.onnx.loader:OnnxFormat"}
DEFAULT_SUFFIX = ".onnx"


@dataclass(frozen=True)
class TrainingMetadata:
    """Everything besides the layers and weights that is needed to rebuild a run. Contains no file paths.

    Attributes:
        seed: The run's random seed.
        data_config: The `data` section of the run's config.
        train_config: The `train` section. If empty, the importer infers a loss.
        dataset_metadata: Shapes, classes and fitted preprocessing.
        label_means: The baseline's prediction, if it is known.
    """

    seed: int
    data_config: dict[str, Any]
    train_config: dict[str, Any]
    dataset_metadata: DatasetMetadata
    label_means: list[float] | None = None


class ImportedModel(NamedTuple):
    """The contents of a model file. If `metadata` is None, the importer infers it from the layers."""

    definition: ModelDefinition
    metadata: TrainingMetadata | None = None


class ModelFormat(ABC):
    """A file format that can be imported. To add one, subclass this and list the subclass in `MODEL_FORMATS`."""

    @abstractmethod
    def read_model(self, path: Path, sample_shape: Shape | None) -> ImportedModel:
        """Read a model file, typically by building a `LayerGraph` and passing it to `emit_model_config`.

        Args:
            path: The model file.
            sample_shape: The input shape without the batch axis, if the user specified one.

        Returns:
            The model's config and weights, and any metadata that the file stores.

        Raises:
            InputError: If the file is invalid or has unsupported nodes. The importer adds `path` as the location.
        """


def get_model_format(suffix: str) -> ModelFormat:
    """Return the format that is registered for a file suffix such as ".onnx". Unknown suffixes are read as ONNX.

    Raises:
        InputError: If the format needs a package that is not installed.
    """
    class_path = MODEL_FORMATS.get(suffix.lower(), MODEL_FORMATS[DEFAULT_SUFFIX])
    format_class: type[ModelFormat] = pkgutil.resolve_name(class_path)
    return format_class()
