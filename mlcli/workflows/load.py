"""Building the model for a config and its data, and loading the model of a stored run."""

from pathlib import Path
from typing import NamedTuple

from mlcli.data.dataset import Dataset
from mlcli.data.metadata import DatasetMetadata
from mlcli.errors import InputError
from mlcli.model import Model
from mlcli.model.base import ModelOrigin
from mlcli.runs import checkpoints
from mlcli.runs.config import RunConfig, read_config
from mlcli.runs.directory import RunDirectory
from mlcli.runs.standalone import find_run_without_data
from mlcli.training.losses import BCE, CrossEntropy


class LoadedRun(NamedTuple):
    model: Model
    config: RunConfig
    metadata: DatasetMetadata

    @property
    def label_means(self) -> list[float] | None:
        """The baseline's prediction, if the run stores it."""
        return self.model.origin.label_means if self.model.origin else None

    def load_split(self, split: str) -> Dataset:
        """Read the run's "train", "validation" or "test" split."""
        config = self.config
        if find_run_without_data(config):
            raise InputError("The run has no data of its own. Pass a dataset with --data.")
        return config.require_data().load_split(split, config.seed, config.data_requirements, self.metadata)


def load(run: str | Path, checkpoint: str | None = None, *, device: str = "cpu", threads: int | None = None) -> Model:
    """Load a run's model, compiled with its training settings. It applies the run's normalization to every input.

    Args:
        run: The run directory, or a checkpoint file in it.
        checkpoint: "best" or "last". The default is the file that `run` names, or else the best checkpoint.
        device: The backend to compute on.
        threads: The number of CPU threads, or None for the default.

    Raises:
        InputError: If `run` is not a run, or its files are damaged.
    """
    return open_run(Path(run), checkpoint, device, threads).model


def open_run(path: Path, checkpoint: str | None, device: str, threads: int | None) -> LoadedRun:
    """Load a run's model together with its config and dataset metadata. See `load` for the arguments."""
    run_directory = RunDirectory.find(path)
    if not run_directory.config_path.is_file():
        raise InputError(f"{run_directory.path} has no {run_directory.config_path.name}. Copy the run again.")
    run_metadata = run_directory.read_metadata()
    metadata = run_metadata.data
    config = read_config(run_directory.config_path)
    model = build_model(config, metadata, device, threads)
    model.origin = ModelOrigin(config, metadata, run_metadata.label_means)
    model.feature_names = run_metadata.feature_names

    checkpoint_path = run_directory.resolve_checkpoint(path, checkpoint)
    weights = checkpoints.load_weights(checkpoint_path)
    with checkpoints.report_mismatch(checkpoint_path):
        model.load_state_dict(weights)
    return LoadedRun(model, config, metadata)


def build_model(config: RunConfig, metadata: DatasetMetadata, device: str, threads: int | None) -> Model:
    """Build and compile the model of `config`, with freshly initialized weights, for the data of `metadata`.

    Raises:
        InputError: If the model's input, output or loss does not fit the data.
    """
    model = Model(config.model, seed=config.seed, device=device, threads=threads)
    model.origin = ModelOrigin(config, metadata)
    if metadata.is_imported and not _has_single_batched_input(config):
        # No data source can feed such an imported model, so it is built from its declared inputs alone.
        return model.compile_from_config(config.train).build()

    _validate_declared_input(config, metadata)
    model.compile_from_config(config.effective_train_config)
    model.build(metadata.input_shape, label=metadata.label_shape, vocabulary=metadata.vocabulary_size)
    model.input_scaler = metadata.input_scaler
    model.target_scaler = metadata.target_scaler
    model.classes = metadata.classes
    if config.data is not None:
        model.tokenizer = config.data.create_tokenizer(metadata)
    _validate_losses(model, config, metadata)
    if config.train.class_weights == "balanced" and metadata.class_weights is not None:
        model.trainer.objective.restore_class_weights(metadata.class_weights)
    return model


def require_single_batched_input(config: RunConfig) -> None:
    """Raise InputError unless a data source can feed the model."""
    if not _has_single_batched_input(config):
        raise InputError("The model has several inputs or no batch axis. Use it from Python, with mlcli.load.")


def _has_single_batched_input(config: RunConfig) -> bool:
    return config.model.batched and len(config.model.inputs or ()) <= 1


def _validate_declared_input(config: RunConfig, metadata: DatasetMetadata) -> None:
    declared_shapes = list((config.model.input_shapes or {}).values())
    if _has_single_batched_input(config) and declared_shapes in ([], [metadata.input_shape]):
        return
    declaration = [list(shape) for shape in declared_shapes] or "no batch axis"
    hint = "Remove the declaration"
    if shape_field := config.require_data().input_shape_field:
        hint += f", or set data.{shape_field}"
    raise InputError(
        f"The data has one input of shape {list(metadata.input_shape)}, but the model declares {declaration}. {hint}.",
        config.model.get_location("input" if config.model.input else "inputs"),
    )


def _validate_losses(model: Model, config: RunConfig, metadata: DatasetMetadata) -> None:
    graph = model.network.graph
    objective = model.trainer.objective
    loss_location = config.train.get_location("loss")
    uses_cross_entropy = any(isinstance(loss, CrossEntropy) for loss in config.train.loss)
    if uses_cross_entropy and metadata.label_names and metadata.classes is None:
        raise InputError(
            f"cross_entropy requires one column of classes, but data.label is {', '.join(metadata.label_names)}. "
            "For numeric targets, set train.loss to mse.",
            loss_location,
        )
    objective.check_shapes()

    class_count = len(metadata.classes or ())
    for term in objective.terms:
        if term.target != graph.label:
            continue
        if isinstance(term.loss, BCE) and class_count > 2:
            raise InputError(
                f"bce supports two classes, but the data has {class_count}. Set train.loss to cross_entropy.",
                loss_location,
            )
        if isinstance(term.loss, CrossEntropy) and class_count:
            logits_shape = graph.shapes[term.loss_input]
            unit_count = logits_shape[term.loss.get_class_axis(logits_shape)]
            if unit_count < class_count:
                nodes = graph.find_dependencies([term.output])[0]
                head = next((node for node in reversed(nodes) if node.parameters), None)
                raise InputError(
                    f"The data has {class_count} classes, but the model has only {unit_count} outputs. "
                    f"Set the last layer's units to {class_count}.",
                    head.location if head else None,
                )
