"""Initializing a model from another run's weights (`train.init_from`)."""

import logging
from collections.abc import Collection, Iterable
from dataclasses import replace

import numpy as np

from mlcli.config.loading import load_config_file
from mlcli.data.pretrained import PretrainedData
from mlcli.data.tokenizer import SPECIAL_TOKEN_COUNT, Tokenizer
from mlcli.errors import InputError
from mlcli.graph.ir import Graph, Node
from mlcli.graph.parameters import select_parameters
from mlcli.model import Model
from mlcli.runs import checkpoints
from mlcli.runs.config import RunConfig
from mlcli.runs.directory import RunDirectory
from mlcli.training.config import InitFromConfig

logger = logging.getLogger(__name__)


def read_pretrained_data(config: RunConfig) -> PretrainedData | None:
    """Return what the layers that `train.init_from` loads require of the data, or None if they require nothing."""
    init_from = config.train.init_from
    if init_from is None:
        return None
    run_directory = RunDirectory.find(init_from.run)
    run_metadata = run_directory.read_metadata()
    metadata = run_metadata.data
    if _read_source_name(run_directory) not in (None, config.require_data().source):
        metadata = replace(metadata, source_state=None)  # only the source that fitted it can apply it
    try:
        graph = config.build_graph(metadata)
    except InputError:  # the model requires another input shape; the names of its layers do not depend on it
        graph = config.build_graph(config.load_splits().metadata)

    pretrained_weights = checkpoints.load_weights(run_directory.resolve_checkpoint(init_from.run))
    matching_names = _match_names(graph.parameters, pretrained_weights, init_from)
    loaded_names = {name for name in matching_names if pretrained_weights[name].shape == graph.parameters[name].shape}

    def is_loaded(node: Node | None) -> bool:
        return node is not None and not loaded_names.isdisjoint(node.parameters.values())

    keeps_inputs = is_loaded(next((node for node in graph.nodes if node.parameters), None))
    head = _find_head(config, graph)
    head_name = head.path if head and is_loaded(head) else None
    if not keeps_inputs and head_name is None:
        return None
    return PretrainedData(metadata, keeps_inputs, head_name, init_from.get_location(), run_metadata.feature_names)


def load_pretrained_weights(model: Model, init_from: InitFromConfig) -> None:
    """Copy the parameters that have the same name in `init_from.run` and are not skipped, and log their layers.

    Raises:
        InputError: If no name matches, or a matching parameter has another shape.
    """
    run_directory = RunDirectory.find(init_from.run)
    weights = model.state_dict()
    pretrained_weights = checkpoints.load_weights(run_directory.resolve_checkpoint(init_from.run))
    pretrained_characters = run_directory.read_metadata().data.characters

    loaded_names = _match_names(weights, pretrained_weights, init_from)
    if not loaded_names:
        raise InputError(
            f"{run_directory.path} shares no parameter name with this model. Use the same layer names in both.",
            init_from.get_location(),
        )

    for name in loaded_names:
        pretrained = pretrained_weights[name]
        if pretrained_characters is not None and model.tokenizer is not None:
            pretrained_tokenizer = Tokenizer(pretrained_characters)
            pretrained = _remap_token_rows(pretrained, pretrained_tokenizer, weights[name], model.tokenizer)
        if pretrained.shape != weights[name].shape:
            raise InputError(
                f"{name} has shape {pretrained.shape} in {run_directory.path}, but {weights[name].shape} in this "
                f"model. To train the layer from scratch, add `skip: [{_get_layer_name(name)}]`.",
                init_from.get_location(),
            )
        weights[name] = pretrained
    model.load_state_dict(weights)

    summary = f"Loaded from {run_directory.path}: {_format_layer_names(loaded_names)}."
    if new_names := [name for name in weights if name not in loaded_names]:
        summary += f" New: {_format_layer_names(new_names)}."
    logger.info("%s", summary)


def _read_source_name(run_directory: RunDirectory) -> object:
    """Return the run's `data.source` without validating its config, which may use classes that are not defined here."""
    if not run_directory.config_path.is_file():  # a sweep's worker receives only the metadata and the weights
        return None
    data_section = load_config_file(run_directory.config_path).get("data")
    return data_section.get("source") if isinstance(data_section, dict) else None


def _match_names(names: Collection[str], pretrained_names: Collection[str], init_from: InitFromConfig) -> list[str]:
    """Return the parameter `names` that the pretrained run has too, and that are not skipped."""
    skipped_names = select_parameters([*names, *pretrained_names], init_from.skip, init_from.get_location("skip"))
    return [name for name in names if name in pretrained_names and name not in skipped_names]


def _find_head(config: RunConfig, graph: Graph) -> Node | None:
    """Return the last layer with parameters before the first loss that reads the labels."""
    if not config.label_losses:
        return None
    loss = config.label_losses[0]
    output = graph.get_value(loss.output, config.train.get_location("loss")) if loss.output else graph.outputs[0]
    nodes, _ = graph.find_dependencies([output])
    return next((node for node in reversed(nodes) if node.parameters), None)


def _remap_token_rows(
    pretrained: np.ndarray, pretrained_tokenizer: Tokenizer, initial: np.ndarray, tokenizer: Tokenizer
) -> np.ndarray:
    """Convert a parameter with one row per token to the vocabulary of `tokenizer`; return any other unchanged.

    Special tokens and shared characters take their `pretrained` rows, and new characters keep their `initial` rows.
    """
    has_token_rows = pretrained.shape[:1] == (len(pretrained_tokenizer),) and initial.shape[:1] == (len(tokenizer),)
    if not has_token_rows or pretrained.shape[1:] != initial.shape[1:]:
        return pretrained
    shared_text = "".join(
        character for character in tokenizer.characters if character in pretrained_tokenizer.token_ids
    )
    special_rows = list(range(SPECIAL_TOKEN_COUNT))
    source_rows = special_rows + pretrained_tokenizer.encode(shared_text)
    destination_rows = special_rows + tokenizer.encode(shared_text)
    remapped = initial.copy()
    remapped[destination_rows] = pretrained[source_rows]
    return remapped


def _get_layer_name(parameter_name: str) -> str:
    return parameter_name.rpartition(".")[0]


def _format_layer_names(parameter_names: Iterable[str]) -> str:
    distinct_layer_names = dict.fromkeys(_get_layer_name(name) for name in parameter_names)
    return ", ".join(distinct_layer_names)
