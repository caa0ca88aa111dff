"""Runs that hold a model without its training history: those of `import`, `pack` and `Model.save`."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from mlcli import __version__
from mlcli.backends import Backend
from mlcli.data.metadata import RULES_VERSION, DatasetMetadata, is_image_shape
from mlcli.data.normalization import InputScaler
from mlcli.graph.ir import Graph
from mlcli.layers.base import ValueId
from mlcli.runs import checkpoints
from mlcli.runs.config import RunConfig
from mlcli.runs.directory import RunDirectory
from mlcli.runs.metadata import RunMetadata
from mlcli.training.losses import BCE, MSE, CrossEntropy, Loss
from mlcli.utils.shapes import Shape

type ModelTask = Literal["classify", "regress"]

# A config requires `data.path`. This one is relative to the run directory, and does not exist.
PLACEHOLDER_DATA_PATH = "data"

_MAX_RUN_NAME_LENGTH = 50


def write_standalone_run(
    path: Path | None, config: Mapping[str, Any], weights: checkpoints.Tensors, metadata: RunMetadata
) -> Path:
    """Create a run with a best checkpoint, in `path` or else in runs/, and return its directory.

    Raises:
        InputError: If `path` is neither new nor an empty directory.
        OSError: If the run cannot be written. Nothing is left behind.
    """
    with RunDirectory.create(config["name"], path).remove_if_incomplete() as directory:
        directory.write_config(config)
        checkpoints.save_checkpoint(directory.get_checkpoint_path("best"), weights, {})
        directory.write_metadata(metadata)  # last, because this file marks the directory as a run
    return directory.path


def create_run_metadata(ops: Backend, dataset_metadata: DatasetMetadata) -> RunMetadata:
    """Return the metadata of a finished run without steps or scores."""
    versions = {"mlcli": __version__}
    return RunMetadata(status="finished", versions=versions, device_info=ops.describe(), data=dataset_metadata)


def derive_run_name(path: Path) -> str:
    return re.sub(r"[^\w-]+", "-", path.stem).strip("-")[:_MAX_RUN_NAME_LENGTH] or "model"


def find_run_without_data(config: RunConfig) -> RunDirectory | None:
    """Return the run that `config` was read from, if its `data.path` is still the placeholder."""
    path = config.data.path if config.data else None
    if path is None or path.name != PLACEHOLDER_DATA_PATH or path.exists():
        return None
    directory = RunDirectory(path.parent)
    return directory if directory.has_metadata() else None


def infer_loss(graph: Graph, task: ModelTask | None = None) -> Loss:
    """Return the loss that the first output of `graph` suggests."""
    output_shape = graph.shapes[graph.outputs[0]][1:]
    if task == "regress":
        return MSE()
    producer = graph.get_producer(graph.outputs[0])
    if producer is not None and producer.layer.probability_function == "sigmoid":
        return BCE()
    if _is_scalar(output_shape):
        return BCE() if task == "classify" else MSE()
    return CrossEntropy() if task == "classify" or len(output_shape) == 1 else MSE()


def infer_dataset_metadata(graph: Graph, loss: Loss) -> DatasetMetadata:
    """Describe the data that fits the first input of `graph`, and the output that `loss` reads."""
    first_input = next(iter(graph.inputs.values()))
    sample_shape = graph.shapes[first_input][1:]
    vocabulary_size = _find_vocabulary_size(graph, first_input)
    output = graph.get_value(loss.output) if loss.output else graph.outputs[0]
    label_shape, class_count = _infer_labels(graph.shapes[output][1:], loss)
    return DatasetMetadata(
        input_shape=sample_shape,
        label_shape=label_shape,
        classes=list(range(class_count)) or None,
        input_scaler=InputScaler.create_identity(pixels=vocabulary_size is None and is_image_shape(sample_shape)),
        fingerprint="",  # marks a run whose training data mlcli has never read
        vocabulary_size=vocabulary_size,
        rules_version=RULES_VERSION,
    )


def _infer_labels(output_shape: Shape, loss: Loss) -> tuple[Shape, int]:
    """Return the shape of one label, and the number of classes, which is 0 unless each sample has exactly one."""
    if _is_scalar(output_shape):
        return (), 2 if isinstance(loss, BCE) else 0
    if not isinstance(loss, CrossEntropy):
        return output_shape, 0
    class_axis = loss.get_class_axis((1, *output_shape)) - 1
    label_shape = (*output_shape[:class_axis], *output_shape[class_axis + 1 :])
    return label_shape, 0 if label_shape else output_shape[class_axis]


def _is_scalar(shape: Shape) -> bool:
    return shape in ((), (1,))


def _find_vocabulary_size(graph: Graph, graph_input: ValueId) -> int | None:
    """Return the vocabulary size of the first embedding that reads `graph_input`, or None if none does."""
    for node in graph.nodes:
        if node.layer.takes_token_ids and graph_input in node.inputs:
            return node.layer.get_vocabulary_size()
    return None
