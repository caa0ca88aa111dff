"""Analysis of a trained run: its layers, first-layer filters, misclassified images and generated text."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from mlcli.data.dataset import Dataset
from mlcli.data.metadata import is_image_shape
from mlcli.data.sources.poems import PoemSource
from mlcli.errors import InputError
from mlcli.generation.poetry.generator import Poem, write_poems
from mlcli.generation.sampling import sample
from mlcli.graph.summary import LayerCost, LayerSummary, summarize_graph
from mlcli.model import Model
from mlcli.runs.config import RunConfig
from mlcli.runs.directory import RunDirectory
from mlcli.utils.shapes import Shape
from mlcli.workflows.evaluate import ClassifiedSamples, Evaluation, evaluate_model, find_label_means
from mlcli.workflows.load import LoadedRun, load, open_run, require_single_batched_input
from mlcli.workflows.outputs import find_label_term

_MAX_MISCLASSIFICATIONS = 24
_MAX_FILTERS = 64
_POEM_COUNT = 6
_TEXT_LENGTH = 400


@dataclass(frozen=True)
class Misclassification:
    image: np.ndarray  # (C, H, W), before normalization
    true_index: int
    predicted_index: int
    predicted_probability: float


@dataclass
class RunAnalysis:
    """The results for one run. A field is empty if it does not apply to the model, or if `warnings` explains why."""

    layers: list[LayerSummary] = field(default_factory=list)
    total_cost: LayerCost | None = None
    filters: list[np.ndarray] = field(default_factory=list)  # each (C, H, W)
    evaluation: Evaluation | None = None
    held_out_split: str | None = None
    baseline: dict[str, float] = field(default_factory=dict)  # on that split
    misclassifications: list[Misclassification] = field(default_factory=list)
    poems: list[Poem] = field(default_factory=list)
    generated_text: str = ""
    warnings: list[str] = field(default_factory=list)

    @contextlib.contextmanager
    def warn_on_error(self, consequence: str) -> Iterator[None]:
        """Record unreadable input as a warning, so that the rest of the report is still written."""
        try:
            yield
        except (InputError, OSError) as error:
            self.warnings.append(f"{consequence} {error}")


def analyze_run(run: Path, device: str, threads: int | None) -> RunAnalysis:
    """Load the best checkpoint of a run, and compute everything in the report that needs the model."""
    analysis = RunAnalysis()
    with analysis.warn_on_error("The model cannot be loaded, so its sections are omitted."):
        loaded_run = open_run(run, None, device, threads)
        model, run_config, dataset_metadata = loaded_run
        analysis.held_out_split = dataset_metadata.held_out_split
        analysis.baseline = RunDirectory(run).read_metadata().baseline or {}
        analysis.layers, analysis.total_cost = summarize_graph(model.graph)
        if dataset_metadata.has_image_inputs:
            analysis.filters = _extract_first_layer_filters(model, dataset_metadata.input_shape)

        if run_config.is_language_modeling:
            with analysis.warn_on_error("Text generation failed, so the samples are omitted."):
                _add_generated_text(analysis, run, run_config)
        elif analysis.held_out_split and find_label_term(model):
            warning = "The test data cannot be read, so the results of each class or label are omitted."
            with analysis.warn_on_error(warning):
                _add_evaluation(analysis, loaded_run, analysis.held_out_split)
    return analysis


def _add_evaluation(analysis: RunAnalysis, run: LoadedRun, split: str) -> None:
    require_single_batched_input(run.config)
    dataset = run.load_split(split)
    analysis.evaluation = evaluate_model(run.model, dataset, split, find_label_means(run))
    analysis.baseline |= analysis.evaluation.baseline
    if run.metadata.has_image_inputs and analysis.evaluation.samples is not None:
        analysis.misclassifications = _find_worst_misclassifications(dataset, analysis.evaluation.samples)


def _add_generated_text(analysis: RunAnalysis, run: Path, run_config: RunConfig) -> None:
    model = load(run, device="numpy")  # avoids compiling kernels for the input shapes of sampling
    if isinstance(run_config.data, PoemSource):
        analysis.poems = write_poems(model, n=_POEM_COUNT, seed=0)
    else:
        analysis.generated_text = sample(model, "", _TEXT_LENGTH, seed=0)


def _extract_first_layer_filters(model: Model, image_shape: Shape) -> list[np.ndarray]:
    """Return the weights of the first convolution or dense layer, if they can be displayed as images."""
    first_node = next((node for node in model.graph.nodes if node.layer.has_filters), None)
    if first_node is None:
        return []
    weight = model.state_dict()[first_node.parameters["weight"]][:_MAX_FILTERS]
    if weight.shape[1:] == (math.prod(image_shape),):  # each row of a dense layer is a filter of the image's size
        weight = weight.reshape(-1, *image_shape)
    return list(weight) if is_image_shape(weight.shape[1:]) else []


def _find_worst_misclassifications(dataset: Dataset, samples: ClassifiedSamples) -> list[Misclassification]:
    """Return the misclassified samples whose true class has the lowest probability."""
    misclassified_rows = np.flatnonzero(samples.predicted_classes != samples.true_classes)
    worst_order = np.argsort(samples.true_probabilities[misclassified_rows])
    worst_rows = misclassified_rows[worst_order[:_MAX_MISCLASSIFICATIONS]]
    images = dataset.take_rows(dataset.inputs[0], worst_rows)
    return [
        Misclassification(
            image,
            true_index=int(samples.true_classes[row]),
            predicted_index=int(samples.predicted_classes[row]),
            predicted_probability=float(samples.predicted_probabilities[row]),
        )
        for row, image in zip(worst_rows, images, strict=True)
    ]
