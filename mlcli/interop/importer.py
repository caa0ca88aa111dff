"""Creates a run directory from a model file of any registered format."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mlcli.data.config import DataSource
from mlcli.data.metadata import DatasetMetadata
from mlcli.data.normalization import InputScaler
from mlcli.errors import InputError, Location
from mlcli.graph.builder import build_graph
from mlcli.graph.config import ModelConfig
from mlcli.graph.ir import Graph
from mlcli.interop.model_format import ImportedModel, ModelFormat, TrainingMetadata, get_model_format
from mlcli.runs import standalone
from mlcli.runs.config import RunConfig
from mlcli.runs.standalone import ModelTask
from mlcli.utils.shapes import Shape
from mlcli.workflows.load import build_model

_MAX_PIXEL_VALUE = 255

logger = logging.getLogger(__name__)


def import_onnx(
    file: str | Path,
    run: str | Path | None = None,
    *,
    input: Shape | None = None,
    classes: Sequence[str] | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    task: ModelTask | None = None,
) -> Path:
    """Convert an ONNX file into a run that can be loaded, evaluated and fine-tuned.

    A file that mlcli exported needs no options: its metadata restores the preprocessing, classes and vocabulary.

    Args:
        file: Path of the ONNX file. External weights must be regular files in the same directory.
        run: The run directory to create. Defaults to a new directory in `runs/` that is named after the file.
        input: The shape of one sample, without the batch axis, such as `(3, 224, 224)`. Required if the file has
            dynamic axes other than the batch. Only for models with one input.
        classes: A name for each output unit. Defaults to the indices 0, 1, 2, ...
        mean: Subtracted from the input: one value, or one per channel or feature. For images, `mean` and `std` refer
            to pixels from 0 to 1, or to pixels from 0 to 255 if a value is above 1.
        std: Divides the input after `mean` is subtracted: one positive value, or one per channel or feature.
        task: "classify" or "regress". By default, a final sigmoid means binary labels, a vector of several outputs
            means classes, and anything else is a regression.

    Returns:
        The path of the new run directory.

    Raises:
        InputError: If the `onnx` package is missing, the file is invalid, an option does not fit the model, `run`
            is not empty, or the model has unsupported nodes, all of which the message lists. No run is written.
        OSError: If the run cannot be written. The incomplete directory is removed.
    """
    onnx_format = get_model_format(".onnx")
    return import_model(
        file, run, input=input, classes=classes, mean=mean, std=std, task=task, model_format=onnx_format
    )


def import_model(
    file: str | Path,
    run: str | Path | None = None,
    *,
    input: Shape | None = None,
    classes: Sequence[str] | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    task: ModelTask | None = None,
    model_format: ModelFormat | None = None,
) -> Path:
    """Convert a model file into a run, and return the run directory.

    `model_format` defaults to the format that is registered for the suffix of `file`. The other arguments and the
    exceptions are those of `import_onnx`.
    """
    path = Path(file)
    model_format = model_format or get_model_format(path.suffix)
    run_name = standalone.derive_run_name(path)
    try:
        imported = model_format.read_model(path, input)
        metadata = _complete_metadata(imported, task)
        dataset_metadata = metadata.dataset_metadata
        if classes is not None:
            dataset_metadata = _replace_class_names(dataset_metadata, classes)
        if mean is not None or std is not None:
            dataset_metadata = _replace_input_scaler(dataset_metadata, mean, std)
        config = {
            "name": run_name,
            "seed": metadata.seed,
            "data": _add_placeholder_path(metadata.data_config),
            "model": imported.definition.config,
            "train": metadata.train_config,
        }
        # Validate the config and the weights before anything is written.
        model = build_model(RunConfig.from_mapping(config), dataset_metadata, "numpy", None)
        model.load_state_dict(imported.definition.state_dict)
    except InputError as error:
        raise InputError(error.message, Location(str(path))) from None
    run_metadata = standalone.create_run_metadata(model.ops, dataset_metadata)
    run_metadata.label_means = metadata.label_means
    return standalone.write_standalone_run(None if run is None else Path(run), config, model.state_dict(), run_metadata)


def _complete_metadata(imported: ImportedModel, task: ModelTask | None) -> TrainingMetadata:
    """Return the file's metadata, with whatever it lacks inferred from the layers."""
    model_config = ModelConfig.from_mapping(imported.definition.config)
    inferred = _infer_metadata(build_graph(model_config, model_config.input_shapes or {}), task)
    stored = imported.metadata
    if stored is None:
        return inferred
    # The user may have chosen another input shape than the stored one, such as a longer sequence.
    dataset_metadata = replace(stored.dataset_metadata, input_shape=inferred.dataset_metadata.input_shape)
    return replace(stored, dataset_metadata=dataset_metadata, train_config=stored.train_config or inferred.train_config)


def _infer_metadata(graph: Graph, task: ModelTask | None) -> TrainingMetadata:
    """Infer the data source and the loss from the first input and the first output of `graph`."""
    loss = standalone.infer_loss(graph, task)
    dataset_metadata = standalone.infer_dataset_metadata(graph, loss)
    return TrainingMetadata(
        seed=0,
        data_config=_create_data_config(dataset_metadata),
        train_config={"loss": loss.kind},
        dataset_metadata=dataset_metadata,
    )


def _create_data_config(dataset_metadata: DatasetMetadata) -> dict[str, Any]:
    if not dataset_metadata.input_scaler.pixels:
        return {"source": "npz"}
    channel_count, height, width = dataset_metadata.input_shape
    return {"source": "images", "size": [height, width], "channels": channel_count}


def _add_placeholder_path(data_config: dict[str, Any]) -> dict[str, Any]:
    source_class = DataSource.get_source_classes().get(str(data_config.get("source")))
    if source_class and source_class.requires_path:
        return data_config | {"path": standalone.PLACEHOLDER_DATA_PATH}
    return data_config


def _replace_class_names(dataset_metadata: DatasetMetadata, class_names: Sequence[str]) -> DatasetMetadata:
    class_count = len(dataset_metadata.classes or ())
    if len(class_names) != class_count:
        raise InputError(f"The model has {class_count or 'no'} classes, but {len(class_names)} names were given.")
    return replace(dataset_metadata, classes=_make_names_unique(class_names))


def _make_names_unique(class_names: Sequence[str]) -> list[str]:
    """Append the class index to each repeated name. ImageNet, for example, has two classes named "crane"."""
    unique_names = []
    seen_names = set()
    for index, name in enumerate(class_names):
        unique_names.append(f"{name} ({index})" if name in seen_names else str(name))
        seen_names.add(name)
    return unique_names


def _replace_input_scaler(
    dataset_metadata: DatasetMetadata, mean: Sequence[float] | None, std: Sequence[float] | None
) -> DatasetMetadata:
    mean = [0.0] if mean is None else mean
    std = [1.0] if std is None else std
    channel_count = _count_channels(dataset_metadata.input_shape)
    for option, values in (("mean", mean), ("std", std)):
        if len(values) not in (1, channel_count) or not np.isfinite(values).all():
            expected = f"one finite value, or one for each of the {channel_count} channels or features"
            raise InputError(f"{option} must have {expected}; got {option}={np.asarray(values).tolist()}.")
    if min(std) <= 0:
        raise InputError(f"std must be greater than 0; got std={np.asarray(std).tolist()}.")
    pixels = dataset_metadata.input_scaler.pixels
    value_range = _infer_pixel_range(mean, std) if pixels else 1
    channel_means = np.broadcast_to(mean, channel_count) / value_range
    channel_stds = np.broadcast_to(std, channel_count) / value_range
    return replace(dataset_metadata, input_scaler=InputScaler(pixels, channel_means.tolist(), channel_stds.tolist()))


def _infer_pixel_range(mean: Sequence[float], std: Sequence[float]) -> int:
    """Return the maximum pixel value, 1 or 255, that `mean` and `std` refer to."""
    if max(*mean, *std) <= 1:
        return 1
    has_unit_scale_value = any(0 < value < 1 for value in (*mean, *std))
    if has_unit_scale_value or max(mean) > _MAX_PIXEL_VALUE:
        raise InputError(
            "mean and std must both refer to pixels from 0 to 1, or both to pixels from 0 to 255; "
            f"got mean={np.asarray(mean).tolist()}, std={np.asarray(std).tolist()}."
        )
    logger.info("mean and std refer to pixels from 0 to 255: the model receives (pixel - mean) / std.")
    return _MAX_PIXEL_VALUE


def _count_channels(sample_shape: Shape) -> int:
    """Return the size of the normalized axis: C for (C, H, W), otherwise the last axis."""
    if not sample_shape:
        return 1
    return sample_shape[0] if len(sample_shape) == 3 else sample_shape[-1]
