"""Building a config's graph and model, and random inputs and labels for them, for gradient checks and benchmarks."""

import numpy as np

from mlcli.errors import InputError
from mlcli.graph.builder import build_graph
from mlcli.graph.ir import Graph
from mlcli.layers.base import ValueId
from mlcli.model import Model
from mlcli.runs.config import RunConfig
from mlcli.runs.standalone import find_run_without_data
from mlcli.training.config import TrainConfig
from mlcli.training.losses import BCE, CrossEntropy
from mlcli.training.objective import Objective
from mlcli.utils.shapes import Shape, is_batched


def build_graph_from_config(config: RunConfig) -> Graph:
    """Build the model's graph. The data is loaded only if neither the model nor its run has the input shapes."""
    if run_directory := find_run_without_data(config):
        return config.build_graph(run_directory.read_metadata().data)
    if config.model.input_shapes is not None:
        return build_graph(config.model, config.model.input_shapes)
    if config.data is None:
        message = "The model's input shape is unknown. Declare it, as in `input: [1, 28, 28]`, or add a 'data' section."
        raise InputError(message, config.model.get_location())
    return config.build_graph(config.load_splits().metadata)


def build_model_from_graph(config: RunConfig, graph: Graph, device: str = "cpu", threads: int | None = None) -> Model:
    """Build the compiled, untrained model for the `graph` that `build_graph_from_config` returned."""
    model = Model(config.model, seed=config.seed, device=device, threads=threads)
    return model.compile_from_config(_remove_class_weights(config.train)).build_from_graph(graph)


def create_random_inputs(
    graph: Graph, values: list[ValueId], batch_size: int, rng: np.random.Generator
) -> list[np.ndarray]:
    """Create a float32 array for each of `values`: uniform token IDs for an embedding, otherwise standard normal."""
    vocabulary_sizes = graph.find_vocabulary_sizes()
    arrays = []
    for value in values:
        shape = _set_batch_size(graph.shapes[value], batch_size)
        array: np.ndarray
        if value in vocabulary_sizes:
            array = rng.integers(0, vocabulary_sizes[value], shape)
        else:
            array = rng.standard_normal(shape)
        arrays.append(np.asarray(array, np.float32))
    return arrays


def _remove_class_weights(train_config: TrainConfig) -> TrainConfig:
    """Class weights refer to the names and the counts of the data's classes, which random labels lack."""
    return train_config.model_copy(update={"class_weights": None})


def create_random_batch(graph: Graph, train_config: TrainConfig, rng: np.random.Generator) -> list[np.ndarray]:
    """Create `[*inputs, labels]` for one training step, with values in the range that each loss accepts."""
    batch_size = train_config.batch_size
    inputs = create_random_inputs(graph, list(graph.inputs.values()), batch_size, rng)
    labels: np.ndarray = np.zeros(_set_batch_size(graph.shapes[graph.label], batch_size))
    for term in Objective(graph, _remove_class_weights(train_config)).terms:
        output_shape = _set_batch_size(graph.shapes[term.loss_input], batch_size)
        if term.target == graph.label and isinstance(term.loss, CrossEntropy):
            class_axis = term.loss.get_class_axis(output_shape)
            label_shape = (*output_shape[:class_axis], *output_shape[class_axis + 1 :])
            labels = rng.integers(0, output_shape[class_axis], label_shape)
        elif term.target == graph.label:
            labels = rng.random(output_shape, np.float32)
        elif isinstance(term.loss, BCE):  # the target derives from the inputs, and must be in [0, 1]
            inputs = [rng.random(x.shape, np.float32) for x in inputs]
    return [*inputs, labels]


def _set_batch_size(shape: Shape, batch_size: int) -> Shape:
    if not is_batched(shape):
        return shape
    return (batch_size, *shape[1:])
