"""`Model` and `Sequential`: training, inference and manual passes."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from mlcli.config.validation import format_value
from mlcli.data.dataset import Dataset, Inputs, require_finite, to_numeric_array
from mlcli.errors import InputError
from mlcli.graph.config import ModelConfig
from mlcli.graph.manual_pass import ManualPass
from mlcli.layers import Layer
from mlcli.model.base import Arguments, ModelBase
from mlcli.training import inference, loop
from mlcli.training.callbacks import Callback
from mlcli.training.config import TrainConfig
from mlcli.training.metrics import LOSS
from mlcli.training.strategy import Strategy
from mlcli.utils.shapes import Array, Shape


class Model(ModelBase):
    """A network of layers, with its parameters and optimizer state.

    If the config declares no input shape, the first data that the model receives determines it. With several inputs,
    `x` is a list of arrays, or a mapping from input names to arrays. With one input, it may also be a pandas or Polars
    DataFrame, whose columns are matched by name, or a list of Pillow images. Returned arrays belong to the caller.
    Threads may share a model; a lock serializes their calls. `copy.deepcopy` returns an independent model with the same
    weights and optimizer state.

    Args:
        config: The `model` section of a config.
        seed: Determines the initial weights, the shuffling and the dropout masks.
        device: "cpu", "numpy" or "cuda".
        threads: The number of CPU threads. Defaults to the available cores.
        fuse: Whether to fuse adjacent layers. Defaults to True, except on "numpy".

    Attributes:
        classes: For a loaded classifier, the label of each output unit. Otherwise None.

    Raises:
        InputError: If the config or an argument is invalid, or the device is unavailable.
    """

    @classmethod
    def from_config(cls, config: Mapping[str, Any], **options: Any) -> Model:
        """Create a model, and build it at once if the config declares its input shapes.

        Args:
            config: The `model` section of a config.
            **options: `seed`, `device`, `threads` and `fuse`, as for `Model`.

        Returns:
            The model, not yet compiled.

        Raises:
            InputError: If the config or an option is invalid.
        """
        model = Model(config, **options)
        if model.config.input_shapes is not None:
            model.build()
        return model

    # Training

    def compile(
        self, optimizer: Any = "adam", loss: Any = "cross_entropy", metrics: Any = None, **options: Any
    ) -> Self:
        """Configure training, and reset the optimizer's state. Values are written as in a config's `train` section.

        Args:
            optimizer: A name, or a mapping such as `{"sgd": {"momentum": 0.9}}`.
            loss: A name or a mapping, or a list of them for a weighted sum of losses.
            metrics: A metric name, or a list of them. Defaults to accuracy for a classification loss.
            **options: Other fields of the `train` section, such as `lr`, `schedule`, `groups` and `freeze`.

        Returns:
            This model.

        Raises:
            InputError: If a name or a value is invalid.
        """
        return self.compile_from_config(TrainConfig(optimizer=optimizer, loss=loss, metrics=metrics, **options))

    def compile_from_config(self, config: TrainConfig) -> Self:
        """Like `compile`, for an already validated `train` section."""
        self.train_config = config
        self._trainer = None
        return self

    def fit(
        self,
        x: Inputs | Dataset,
        y: Array = None,
        batch_size: int | None = None,
        epochs: int | None = None,
        *,
        validation_data: Sequence[Any] | Dataset | None = None,
        callbacks: Sequence[Callback] = (),
        shuffle: bool = True,
    ) -> dict[str, list[float]]:
        """Train the model. A later call keeps the optimizer's state, and restarts the schedule.

        Args:
            x: (N, ...) inputs.
            y: (N, ...) labels. Class labels are output unit indices, and -100 marks padding.
            batch_size: The number of samples in a step. Defaults to 64, or to a loaded run's value.
            epochs: The number of passes over the data. Defaults to 1, or to a loaded run's value.
            validation_data: A pair (x, y) to evaluate after each epoch.
            callbacks: `Callback` objects, called in order.
            shuffle: Whether to reorder the samples in each epoch.

        Returns:
            For the loss and each metric, its value in each epoch. Validation scores are prefixed with `val_`.

        Raises:
            InputError: If the model is not compiled, or the data or an argument is invalid.
            TrainingError: If training diverges.
        """
        with self.lock:
            dataset = self._create_dataset(x, y)
            self._record_input_format(x, dataset.inputs[0])
            validation_dataset = self._create_validation_dataset(validation_data)
            if not isinstance(callbacks, Sequence) or not all(isinstance(item, Callback) for item in callbacks):
                raise InputError(f"callbacks must be a list of mlcli.Callback objects, not {format_value(callbacks)}.")
            require_finite(dataset)
            require_finite(validation_dataset)

            trainer = self.trainer
            arguments = Arguments(batch_size=batch_size, epochs=epochs)
            batch_size = arguments.batch_size or trainer.config.batch_size
            epochs = arguments.epochs or trainer.config.epochs
            progress = loop.create_progress(trainer, dataset, batch_size, epochs)
            epoch_offset = self._started_epoch_count

            def start_epoch(epoch: int) -> np.random.Generator | None:
                self._pending_pass = None
                self._started_epoch_count = epoch_offset + epoch
                return loop.create_shuffle_rng(self.seed, self._started_epoch_count) if shuffle else None

            loop.run_training_loop(Strategy(trainer), dataset, progress, start_epoch, validation_dataset, callbacks)
            if not progress.history:
                return {}
            return {name: [scores[name] for scores in progress.history] for name in progress.history[0]}

    def train_step(self, x: Inputs, y: Array = None) -> float:
        """Run one optimizer step on one batch, at the base learning rate.

        Args:
            x: (N, ...) inputs.
            y: (N, ...) labels.

        Returns:
            The loss before the update. If it is not finite, the model is left unchanged.

        Raises:
            InputError: If the model is not compiled, or the batch is invalid. The model is left unchanged.
        """
        with self.lock:
            batch = self._prepare_batch(self._convert_inputs(x), y)
            self._record_input_format(x, batch[0])
            self._pending_pass = None
            try:
                statistics, _ = self.trainer.step(batch, self.trainer.config.base_lr)
            finally:
                self.trainer.apply_weight_average()
            return statistics[LOSS]

    # Inference

    def evaluate(self, x: Inputs | Dataset, y: Array = None, batch_size: int | None = None) -> dict[str, float]:
        """Compute the loss and the metrics in evaluation mode.

        Args:
            x: (N, ...) inputs.
            y: (N, ...) labels.
            batch_size: The number of samples computed at once. Defaults to 256, or fewer for large images.

        Returns:
            The loss and each metric over all samples, by name.

        Raises:
            InputError: If the model is not compiled, or the data is invalid or not finite.
        """
        with self.lock:
            dataset = self._create_dataset(x, y)
            require_finite(dataset)
            return self.trainer.evaluate(dataset, Arguments(batch_size=batch_size).batch_size)

    def predict(self, x: Inputs | Dataset, batch_size: int | None = None) -> Any:
        """Compute the model's outputs in evaluation mode.

        Args:
            x: (N, ...) inputs, a data frame, or a list of Pillow images. A loaded model converts a frame or images as
                `mlcli predict` converts files.
            batch_size: The maximum number of samples computed at once. Defaults to 256. It is ignored if a layer
                mixes the samples of a batch.

        Returns:
            An (N, ...) array, or a tuple of them for several outputs. A loaded regression model returns values in the
            targets' original units.

        Raises:
            InputError: If the inputs do not fit the model.
        """
        with self.lock:
            if batch_size is not None:
                batch_size = Arguments(batch_size=batch_size).batch_size
            batch_size = batch_size or inference.EVALUATION_BATCH_SIZE
            if isinstance(x, np.ndarray) and x.ndim > 0 and 0 < len(x) <= batch_size:
                # The low-latency path for a single batch.
                arrays = self._prepare_batch([to_numeric_array(x)])
                network = self.network
                outputs = network.compute_values(network.graph.outputs, arrays)
            else:
                dataset = self._create_dataset(x)
                outputs = inference.compute_in_batches(self.network, self.network.graph.outputs, dataset, batch_size)
            return _unwrap_single(self._unscale_outputs(outputs))

    def step(self, x: Inputs, state: Mapping[str, np.ndarray] | None = None) -> tuple[Any, dict[str, np.ndarray]]:
        """Continue sequences by one or more time steps, carrying the state of `lstm`, `gru` and `positions`.

        The result equals a pass over the whole sequence unless another layer, such as attention, mixes time steps.

        Args:
            x: (N, T, ...) inputs of the next T time steps.
            state: The state that the previous call returned, or None to start new sequences.

        Returns:
            The output (a tuple for several outputs), and the state for the next call.

        Raises:
            InputError: If `x` or `state` does not fit the model.
        """
        with self.lock:
            arrays = self._prepare_batch(self._convert_inputs(x))
            states = state or {}
            if unknown_paths := states.keys() - {node.path for node in self.graph.nodes}:
                raise InputError(f"state belongs to another model: this one has no layer {unknown_paths.pop()}.")
            outputs, next_state = self.network.continue_sequences(self.network.graph.outputs, arrays, states)
            return _unwrap_single(outputs), next_state

    # Manual forward and backward passes

    def forward(self, *inputs: Array, training: bool = False) -> Any:
        """Run a forward pass on one batch.

        Args:
            *inputs: One (N, ...) array for each input.
            training: If True, run in training mode, and keep what one call to `backward` needs.

        Returns:
            The output, or a tuple for several outputs.

        Raises:
            InputError: If the inputs do not fit the model.
        """
        with self.lock:
            self._pending_pass = None
            arrays = self._prepare_batch([to_numeric_array(array) for array in inputs])
            if not training:
                return _unwrap_single(self.network.compute_values(self.network.graph.outputs, arrays))
            network = self.network
            manual_pass = network.get_or_create_cached("manual_pass", arrays, lambda: ManualPass(network, arrays))
            outputs = manual_pass.forward(arrays)
            self._pending_pass = manual_pass
            return _unwrap_single(outputs)

    def backward(self, *gradients: Array) -> tuple[np.ndarray, ...]:
        """Backpropagate through the last `forward(..., training=True)`. `gradients()` then has the parameters'.

        Args:
            *gradients: The gradient of each output, with that output's shape.

        Returns:
            The gradient of each input, always as a tuple.

        Raises:
            InputError: If there is no unused forward pass in training mode, or the shapes differ from its outputs'.
        """
        with self.lock:
            manual_pass = self._pending_pass
            if manual_pass is None:
                raise InputError("backward needs a forward(…, training=True) just before it, and can use each once.")
            arrays = [to_numeric_array(gradient) for gradient in gradients]
            manual_pass.check_gradient_shapes(arrays)
            self._pending_pass = None
            try:
                return tuple(manual_pass.backward(arrays))
            except BaseException:
                self.network.clear_cache()  # a capture that was interrupted cannot be restarted
                raise

    # Conversion of arguments and results

    def _create_validation_dataset(self, validation_data: Sequence[Any] | Dataset | None) -> Dataset | None:
        if validation_data is None or isinstance(validation_data, Dataset):
            return validation_data
        if not isinstance(validation_data, tuple | list) or len(validation_data) not in (1, 2):
            raise InputError(f"validation_data must be a pair (x, y), not {format_value(validation_data)}.")
        return self._create_dataset(*validation_data)

    def _unscale_outputs(self, outputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        """Convert the outputs that were trained on standardized labels to the labels' original units."""
        if self.target_scaler is None:
            return outputs
        graph = self.network.graph
        scaled_values = [term.output for term in self.trainer.objective.terms if term.target == graph.label]
        return [
            self.target_scaler.inverse_transform(array) if value in scaled_values else array
            for value, array in zip(graph.outputs, outputs, strict=True)
        ]


class Sequential(Model):
    """A model that applies a list of layers in order.

    Args:
        layers: Layer objects, or names and mappings as in a config.
        input: The shape of one sample. By default, the first data determines it.
        **options: `seed`, `device`, `threads` and `fuse`, as for `Model`.

    Raises:
        InputError: If a layer or an option is invalid.
    """

    def __init__(
        self, layers: Sequence[Layer | str | Mapping[str, Any]], input: Shape | None = None, **options: Any
    ) -> None:
        super().__init__(ModelConfig.from_mapping({"layers": layers, "input": input}), **options)


def _unwrap_single(arrays: Sequence[np.ndarray]) -> Any:
    return arrays[0] if len(arrays) == 1 else tuple(arrays)
