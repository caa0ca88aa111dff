"""Packing a run: a compact copy for sharing."""

import logging
from pathlib import Path
from typing import Any

import numpy as np

from mlcli.config.base import to_plain_value
from mlcli.config.loading import load_config_file
from mlcli.data.config import DataSource
from mlcli.data.dataset import Dataset
from mlcli.errors import InputError
from mlcli.model import Model
from mlcli.runs import checkpoints
from mlcli.runs.checkpoints import Tensors
from mlcli.runs.config import read_config
from mlcli.runs.directory import RunDirectory
from mlcli.runs.standalone import write_standalone_run
from mlcli.workflows.evaluate import evaluate_model, find_label_means
from mlcli.workflows.load import LoadedRun, open_run
from mlcli.workflows.outputs import find_label_term
from mlcli.workflows.sharing import log_contents, redact_metadata, remove_paths

_MAX_COMPARED_SAMPLES = 4096
_SCORE_TOLERANCE = 0.005  # relative
_CLASSIFICATION_TOLERANCE = 1e-4  # absolute, because a cross-entropy near 0 changes by any factor

logger = logging.getLogger(__name__)


def pack_run(
    run: str | Path,
    output: str | Path,
    *,
    keep_rare_categories: bool = False,
    device: str = "cpu",
    threads: int | None = None,
) -> Path:
    """Write a compact copy of a run for sharing, and log what it includes.

    The copy has the best weights. They are rounded to float16 if that changes no score on the run's data by more than
    0.5%. It has no path, no host name, and no category that fewer than five training rows have. It cannot be resumed,
    and is evaluated on data that the caller passes.

    Args:
        run: The run directory.
        output: The directory to create. It must be new or empty.
        keep_rare_categories: Include the categories of fewer than five training rows, for which no data is needed.
        device: The backend on which the rounding is checked.
        threads: The number of CPU threads, or None for the default.

    Returns:
        The directory of the copy.

    Raises:
        InputError: If the run is invalid or `output` is in use, or if the run may have rare categories and its
            training data cannot be read.
        OSError: If the copy cannot be written. Nothing is left behind.
    """
    run_path = Path(run)
    directory = RunDirectory.find(run_path)
    config = _read_config_without_paths(directory)
    metadata = directory.read_metadata()
    loaded_run = open_run(run_path, None, device, threads) if _has_known_classes(directory) else None
    metadata.data, removed_count = redact_metadata(metadata.data, loaded_run, keep_rare_categories)
    if loaded_run:
        metadata.label_means = find_label_means(loaded_run)
        weights = _choose_weights(loaded_run)
    else:
        weights = checkpoints.load_weights(directory.resolve_checkpoint(run_path))

    # These name hosts and paths.
    metadata.workers = None
    metadata.shard_assignments = []
    metadata.error = None
    metadata.changes = [change for change in metadata.changes if change.key.startswith("train.")]
    if removed_count:  # the scores are those of another model
        metadata.validation = None
        metadata.test = None
        metadata.baseline = None

    output_path = write_standalone_run(Path(output), config, weights, metadata)
    scores = ["the scores"] if metadata.validation or metadata.test else []
    log_contents(metadata.data, "the training settings", *scores, "the CPU model and software versions")
    return output_path


def _read_config_without_paths(directory: RunDirectory) -> dict[str, Any]:
    """Only the `data` section is validated, because the others may use custom classes."""
    raw_config = load_config_file(directory.config_path)
    config: dict[str, Any] = to_plain_value(raw_config)
    config["data"] = remove_paths(DataSource.from_mapping(raw_config.get("data")), include_defaults=True)
    config.get("train", {}).pop("init_from", None)
    config.setdefault("name", directory.config_path.stem)
    return config


def _has_known_classes(directory: RunDirectory) -> bool:
    """Return whether the config is valid in this process, which may lack the run's custom layers or metrics."""
    try:
        read_config(directory.config_path)
    except InputError as error:
        logger.warning("The weights stay in float32, because the model cannot be built here. %s", error.message)
        return False
    return True


def _choose_weights(run: LoadedRun) -> Tensors:
    """Return the weights in float16 if that is harmless, and otherwise in float32."""
    weights = run.model.state_dict()
    rounded_weights = checkpoints.convert_to_float16(weights)
    if all(np.array_equal(array, rounded_weights[name]) for name, array in weights.items()):
        return rounded_weights
    try:
        dataset = run.load_split(run.metadata.held_out_split or "train").select_evenly(_MAX_COMPARED_SAMPLES)
    except InputError:
        logger.info("The weights stay in float32: without the run's data, the effect of rounding cannot be checked.")
        return weights

    scores = _compute_scores(run.model, dataset)
    run.model.load_state_dict(rounded_weights)
    rounded_scores = _compute_scores(run.model, dataset)
    term = find_label_term(run.model)
    absolute_tolerance = _CLASSIFICATION_TOLERANCE if term and term.loss.is_classification else 0
    for name, score in scores.items():
        if not np.isclose(rounded_scores[name], score, _SCORE_TOLERANCE, absolute_tolerance, equal_nan=True):
            message = "The weights stay in float32: float16 would change the %s from %.4g to %.4g."
            logger.info(message, name, score, rounded_scores[name])
            return weights
    return rounded_weights


def _compute_scores(model: Model, dataset: Dataset) -> dict[str, float]:
    """Include each target's own error, because a noisy target would hide the damage to a precise one."""
    evaluation = evaluate_model(model, dataset, "")
    errors = {f"mae of {name}": scores["mae"] for name, scores, _ in evaluation.label_scores if "mae" in scores}
    return evaluation.scores | errors
