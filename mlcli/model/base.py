"""The state of a model: its network, parameters and preprocessing. `mlcli.model.model` adds training and inference."""

import copy
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from mlcli.backends import open_backend
from mlcli.config.base import Settings, to_plain_value
from mlcli.config.fields import NonNegativeInt, PositiveInt
from mlcli.data.dataset import Dataset, Inputs, to_input_arrays, to_numeric_array
from mlcli.data.metadata import DatasetMetadata, is_image_shape
from mlcli.data.normalization import InputScaler, TargetScaler
from mlcli.data.tokenizer import Tokenizer
from mlcli.errors import InputError
from mlcli.graph.builder import build_graph
from mlcli.graph.config import ModelConfig
from mlcli.graph.ir import Graph
from mlcli.graph.manual_pass import ManualPass
from mlcli.graph.network import Network
from mlcli.model import inputs as input_conversion
from mlcli.model.saving import describe_data, save_model
from mlcli.model.summary import ModelSummary, create_summary, format_html
from mlcli.runs.config import RunConfig
from mlcli.training.config import TrainConfig
from mlcli.training.objective import Objective
from mlcli.training.trainer import Trainer
from mlcli.utils.shapes import Array, Shape

# The attributes that belong to one backend, which a copy creates anew.
_BACKEND_ATTRIBUTES = ("ops", "_network", "_trainer", "_pending_pass", "lock")


class ModelOrigin(NamedTuple):
    """The run that a model was built for, or loaded from."""

    config: RunConfig
    dataset_metadata: DatasetMetadata
    label_means: list[float] | None = None


class Arguments(Settings):
    """Validates the integer arguments of `Model`, with the same messages as config fields."""

    seed: NonNegativeInt = 0
    threads: NonNegativeInt | None = None
    batch_size: PositiveInt | None = None
    epochs: PositiveInt | None = None

    @classmethod
    def get_display_name(cls) -> str:
        return "Argument"


class ModelBase:
    """The part of `Model` that builds, converts inputs, describes, copies and saves."""

    def __init__(
        self,
        config: ModelConfig | Mapping[str, Any],
        *,
        seed: int = 0,
        device: str = "cpu",
        threads: int | None = None,
        fuse: bool | None = None,
    ) -> None:
        arguments = Arguments(seed=seed, threads=threads)
        self.config = ModelConfig.from_mapping(config)
        self.train_config: TrainConfig | None = None
        self.seed = arguments.seed
        self.ops = open_backend(device, arguments.threads)

        # The config as plain values. Parsing expands blocks, and their names are part of the parameters' names.
        self.config_section = to_plain_value(config if self.config.blocks else self.config)

        # Set when a run is loaded.
        self.origin: ModelOrigin | None = None
        self.classes: list[Any] | None = None
        self.input_scaler: InputScaler | None = None  # applied to the first input
        self.target_scaler: TargetScaler | None = None  # if the run was trained on standardized targets
        self.tokenizer: Tokenizer | None = None  # if the run was trained on text

        # Set by the first training data.
        self.feature_names: list[str] | None = None  # if it was a data frame
        self.pixel_scaler: InputScaler | None = None  # if it was images: maps pixels to its range
        self._has_training_data = False

        self._fuse = self.ops.convolutions is not None if fuse is None else fuse
        self._network: Network | None = None
        self._trainer: Trainer | None = None
        self._pending_pass: ManualPass | None = None  # a forward pass that `backward` can still use
        self._started_epoch_count = 0  # over all calls to `fit`, so that each epoch is shuffled differently
        self.lock = threading.RLock()  # held while `network` runs, because calls share buffers

    # Building

    def build(self, *input_shapes: Shape, label: Shape = (), vocabulary: int | None = None) -> Self:
        """Create and initialize the parameters. The other methods call it when they first need them.

        Args:
            *input_shapes: The shape of one sample of each input. Shapes that the config declares take precedence.
            label: The shape of one label.
            vocabulary: The value of `vocab` in the layers' fields.

        Returns:
            This model.

        Raises:
            InputError: If the input shapes are unknown, or a layer rejects the shape of its input.
        """
        shape_by_name = self.config.input_shapes
        if shape_by_name is None and not input_shapes:
            raise InputError("The model's input shape is not known yet. Declare `input`, or pass it data first.")
        if not shape_by_name:
            if len(input_shapes) == 1:
                shape_by_name = {"input": input_shapes[0]}
            else:
                shape_by_name = {f"input_{index}": shape for index, shape in enumerate(input_shapes)}
        return self.build_from_graph(build_graph(self.config, shape_by_name, label, vocabulary))

    def build_from_graph(self, graph: Graph) -> Self:
        """Like `build`, for a `graph` that has already been built from this model's config."""
        self._network = Network(graph, self.ops, self.seed, self._fuse)
        self._trainer = None
        return self

    @property
    def network(self) -> Network:
        """The optimized graph with its parameters. Accessing it builds the model if necessary."""
        return self._network or self.build().network

    @property
    def graph(self) -> Graph:
        """The graph as the config describes it, before optimization passes."""
        return self.network.unoptimized_graph

    @property
    def trainer(self) -> Trainer:
        """The losses, metrics and optimizer state. Accessing it before `compile` raises an InputError."""
        if self.train_config is None:
            raise InputError('The model has no loss yet. Call compile first, as in model.compile("adam", "mse").')
        if self._trainer is None:
            label_names = self.origin.dataset_metadata.label_names if self.origin else None
            objective = Objective(self.network.graph, self.train_config, self.target_scaler, self.classes, label_names)
            self._trainer = Trainer(self.network, self.train_config, objective)
        return self._trainer

    # Parameters

    def state_dict(self) -> dict[str, np.ndarray]:
        """Return copies of the parameters and running statistics.

        Returns:
            Arrays with PyTorch's shapes, named `<layer>.<parameter>`.

        Raises:
            InputError: If the model's input shape is not known yet.
        """
        with self.lock:
            return self.network.store.export_arrays(self.network.store.values)

    def gradients(self) -> dict[str, np.ndarray]:
        """Return copies of the parameters' gradients from the last `backward` or training step.

        Returns:
            Arrays with the names and shapes of `state_dict`. Running statistics have none.

        Raises:
            InputError: If the model's input shape is not known yet.
        """
        with self.lock:
            return self.network.store.export_arrays(self.network.store.gradients)

    def load_state_dict(self, weights: Mapping[str, Array]) -> None:
        """Set all parameters and running statistics.

        Args:
            weights: Arrays with the names and shapes of `state_dict`.

        Raises:
            InputError: If a name is missing or unknown, or a shape differs. The model is left unchanged.
        """
        with self.lock:
            self.network.store.load_arrays(weights)
            if self._trainer is not None:
                self._trainer.reset_weight_average()
            self._pending_pass = None

    # Describing, copying and saving

    def summary(self) -> ModelSummary:
        """Return the table of the layers, with their output shapes, parameter counts and FLOPs.

        Raises:
            InputError: If the model's input shape is not known yet.
        """
        return create_summary(self.graph)

    def __repr__(self) -> str:
        title = f"{type(self).__name__} on {self.ops.name}"
        if self._network is None:
            return f"{title}, not built yet: {', '.join(layer.get_type_name() for layer in self.config.layers)}"
        input_shapes = " ".join(str(self.graph.shapes[value]) for value in self.graph.inputs.values())
        classes = f", {len(self.classes):,} classes" if self.classes else ""
        return f"{title}, input {input_shapes}{classes}\n{self.summary()}"

    def _repr_html_(self) -> str:
        return format_html(repr(self))

    def save(self, path: str | Path) -> Path:
        """Write the model as a run directory, which `mlcli.load` and the commands accept.

        The run has the layers, the weights, the `compile` settings, the classes and the preprocessing. It has no scores
        and no optimizer state, so it is trained further with `train.init_from`, not with `resume`.

        Args:
            path: A directory that is new or empty.

        Returns:
            The run directory.

        Raises:
            InputError: If `path` is in use, the input shape is not known yet, or a custom layer has no `kind`.
            OSError: If the run cannot be written. Nothing is left behind.
        """
        with self.lock:
            return save_model(self, Path(path))

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Return an independent model on the same device, which continues training exactly as this one would."""
        with self.lock:
            if self._trainer is not None:
                self._trainer.apply_weight_average()
            clone = copy.copy(self)
            memo[id(self)] = clone
            for name, value in vars(self).items():
                if name not in _BACKEND_ATTRIBUTES:
                    setattr(clone, name, copy.deepcopy(value, memo))
            clone.ops = open_backend(self.ops.name, self.ops.threads)
            clone.lock = threading.RLock()
            clone._pending_pass = None
            if self._network is not None:
                clone.build_from_graph(self.graph)
                clone.load_state_dict(self.state_dict())
                clone.ops.write(
                    clone.network.store.flat_gradients, self.ops.to_numpy(self.network.store.flat_gradients)
                )
                if self._trainer is not None and self._trainer.step_count:
                    clone.trainer.load_optimizer_state(self._trainer.export_optimizer_state())
                    clone.trainer.set_step_count(self._trainer.step_count)
                if self._trainer is not None:
                    clone.trainer.objective.class_weights = self._trainer.objective.class_weights
                clone.network.rng.step = self.network.rng.step
            return clone

    # Conversion of arguments and results

    def _convert_inputs(self, x: Inputs) -> list[np.ndarray]:
        """Return one array per input, before scaling."""
        if input_conversion.is_data_frame(x):
            x = self._convert_frame(x)
        elif input_conversion.is_image_list(x):
            x = self._convert_images(x)
        return to_input_arrays(x, self.config.input_shapes)

    def _convert_frame(self, frame: Any) -> Any:
        if self.origin and (encoder := self.origin.dataset_metadata.table_encoder):
            return encoder.encode_frame(frame)
        return input_conversion.select_columns(frame, self.feature_names) if self.feature_names else frame

    def _convert_images(self, images: Sequence[Any]) -> Any:
        scaler = self.input_scaler or self.pixel_scaler
        if scaler is None or not scaler.pixels or not is_image_shape(self._get_first_input_shape() or ()):
            return images  # converted like any other array
        source = self.origin.config.data if self.origin else None
        pixels = input_conversion.convert_images(images, describe_data(self), source)
        return pixels if self.input_scaler else scaler.transform(pixels)

    def _record_input_format(self, x: Inputs | Dataset, first_input: np.ndarray) -> None:
        """Remember the column names or the pixel range of the first training data, to convert later inputs alike."""
        if self._has_training_data or self.origin:
            return
        self._has_training_data = True
        if input_conversion.is_data_frame(x):
            self.feature_names = input_conversion.get_column_names(x)
        self.pixel_scaler = input_conversion.infer_pixel_scaler(first_input)

    def _ensure_built(self, inputs: Sequence[np.ndarray], labels: np.ndarray | None) -> None:
        if self.config.batched and len(inputs) == 1 and inputs[0].ndim == 4:
            input_conversion.reject_channels_last(inputs[0].shape, self._get_first_input_shape())
        if self._network is not None:
            return
        first_sample_axis = 1 if self.config.batched else 0
        input_shapes = [array.shape[first_sample_axis:] for array in inputs]
        label_shape = () if labels is None else labels.shape[first_sample_axis:]
        self.build(*input_shapes, label=label_shape)

    def _get_first_input_shape(self) -> Shape | None:
        """Return the shape of one sample, or None if it is neither built nor declared."""
        if self._network is None:
            return next(iter((self.config.input_shapes or {}).values()), None)
        return self.graph.shapes[next(iter(self.graph.inputs.values()))][1:]

    def _prepare_batch(self, inputs: list[np.ndarray], y: Array = None) -> list[np.ndarray]:
        """Return the preprocessed inputs, followed by the scaled labels if there are any."""
        labels = None if y is None else to_numeric_array(y)
        self._ensure_built(inputs, labels)
        if self.input_scaler and inputs:
            inputs[0] = self.input_scaler.transform(inputs[0])
        if labels is None:
            return inputs
        if self.target_scaler:
            labels = self.target_scaler.transform(labels)
        return [*inputs, labels]

    def _create_dataset(self, x: Inputs | Dataset, y: Array = None) -> Dataset:
        if isinstance(x, Dataset):
            dataset = x
        else:
            inputs = self._convert_inputs(x)
            labels = None if y is None else to_numeric_array(y)
            dataset = Dataset(
                inputs, labels, self.input_scaler, batched=self.config.batched, target_scaler=self.target_scaler
            )
        self._ensure_built(dataset.inputs, dataset.labels)
        return dataset
