"""Writing a model as a run directory."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mlcli.config import yaml
from mlcli.data.metadata import DatasetMetadata
from mlcli.data.normalization import InputScaler
from mlcli.errors import InputError
from mlcli.runs import standalone
from mlcli.runs.config import parse_config
from mlcli.training.config import TrainConfig
from mlcli.training.losses import Identity
from mlcli.training.objective import Objective

if TYPE_CHECKING:
    from mlcli.model.base import ModelBase


def save_model(model: ModelBase, path: Path) -> Path:
    """Write `model` as a new run. A loaded model keeps its run's data section and preprocessing, but not its scores."""
    train_config = _get_train_config(model)
    dataset_metadata = describe_data(model)
    metadata = standalone.create_run_metadata(model.ops, dataset_metadata)
    metadata.feature_names = model.feature_names
    config: dict[str, Any]
    if model.origin is None:
        data_section = {"source": "npz", "path": standalone.PLACEHOLDER_DATA_PATH}
        config = {"data": data_section, "model": _create_model_section(model)}
    else:
        config = model.origin.config.to_resolved_config()
        metadata.label_means = model.origin.label_means
        if standalone.find_run_without_data(model.origin.config):
            config["data"]["path"] = standalone.PLACEHOLDER_DATA_PATH
    config |= {
        "name": standalone.derive_run_name(path),
        "seed": model.seed,
        "train": train_config.to_config(include_defaults=True),
    }
    _validate_round_trip(model, config, dataset_metadata)
    return standalone.write_standalone_run(path, config, model.state_dict(), metadata)


def describe_data(model: ModelBase) -> DatasetMetadata:
    """Return the metadata of the model's run, or else infer it from the layers, the loss and the training data."""
    if model.origin is not None:
        metadata = model.origin.dataset_metadata
    else:
        losses = _get_train_config(model).loss
        label_losses = (loss for loss in losses if loss.uses_target and loss.target == "label")
        metadata = standalone.infer_dataset_metadata(model.graph, next(label_losses, losses[0]))
    return replace(
        metadata,
        classes=model.classes or metadata.classes,
        input_scaler=model.input_scaler or model.pixel_scaler or InputScaler.create_identity(),
        target_scaler=model.target_scaler,
        class_weights=model.trainer.objective.class_weights if _get_train_config(model).class_weights else None,
    )


def _get_train_config(model: ModelBase) -> TrainConfig:
    """A run requires a loss, so a model that is not compiled gets the one that its output suggests."""
    if model.train_config is not None:
        return model.train_config
    has_output_per_sample = model.graph.has_independent_samples(model.graph.outputs)
    return TrainConfig(loss=(standalone.infer_loss(model.graph) if has_output_per_sample else Identity(),))


def _create_model_section(model: ModelBase) -> dict[str, Any]:
    """Return the model's config with its shapes declared, because the run has no data that determines them."""
    graph = model.graph
    first_sample_axis = 1 if model.config.batched else 0
    section = dict(model.config_section)
    if model.config.input_shapes is None:
        shapes = {name: list(graph.shapes[value][first_sample_axis:]) for name, value in graph.inputs.items()}
        section |= {"input": shapes["input"]} if "input" in shapes else {"inputs": shapes}
    _, used_values = graph.find_dependencies(value for node in graph.nodes for value in node.outputs)
    if graph.label in used_values and (label_shape := graph.shapes[graph.label][first_sample_axis:]):
        section["label"] = list(label_shape)
    return section


def _validate_round_trip(model: ModelBase, config: dict[str, Any], metadata: DatasetMetadata) -> None:
    """Raise InputError unless the text of `config` builds the model again, with a loss that fits it."""
    try:
        graph = parse_config(yaml.dump_yaml(config)).build_graph(metadata)
    except InputError as error:
        hint = "A custom layer needs a `kind`, and fields that YAML can hold."
        raise InputError(f"The model cannot be written as a config. {error.message} {hint}") from None
    for saved_node, node in zip(graph.nodes, model.graph.nodes, strict=True):
        if type(saved_node.layer) is not type(node.layer) or saved_node.path != node.path:
            raise InputError(f"The layer {node.path} cannot be written as a config. Give its class a unique `kind`.")
    if model.config.batched and len(graph.inputs) == 1:  # loading checks the losses of such a model
        Objective(graph, _get_train_config(model), None, metadata.classes, metadata.label_names).check_shapes()
