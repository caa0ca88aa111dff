"""The training step (forward pass, loss, backward pass, update), and evaluation without an update."""

import functools
import logging
import math
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np

from mlcli.backends import Backend
from mlcli.data.dataset import Dataset, Indices
from mlcli.errors import InputError
from mlcli.graph.network import Network
from mlcli.graph.parameters import select_parameters
from mlcli.layers.base import ValueId
from mlcli.layers.sharding import FULL_BATCH, BatchShard, ShardReducer
from mlcli.training.config import TrainConfig
from mlcli.training.inference import EVALUATION_BATCH_SIZE
from mlcli.training.metrics import LOSS, Statistics
from mlcli.training.objective import BatchStatistics, Objective
from mlcli.training.optimizers import Optimizer, ParameterGroup, clip_gradient_norm
from mlcli.training.parameter_groups import (
    create_parameter_views,
    find_hidden_matrices,
    is_matrix_shape,
    select_group_parameters,
)
from mlcli.training.split_metrics import SplitAccumulator
from mlcli.training.weight_average import WeightAverage
from mlcli.utils import progress
from mlcli.utils.shapes import Array

# Receives the arrays of the objective's required values. They are valid until the next batch.
type BatchHook = Callable[[Mapping[ValueId, Array]], None]

_MAX_LR = 1e30  # large enough to diverge, and still finite in float32 after the optimizer scales it
_RAW_WEIGHTS_KEY = "raw_weights"  # stored like a slot, because a checkpoint's weights are their moving average

logger = logging.getLogger(__name__)


class _NonFiniteLossError(Exception):
    """Aborts a captured step before the update. A replay has no other form of branching."""

    def __init__(self, loss: float) -> None:
        super().__init__(loss)
        self.loss = loss


class _StepResult:
    """The return value of a captured step. Each replay refreshes it by calling `read`."""

    statistics: Statistics
    count: float

    def __init__(self, ops: Backend, batch_statistics: BatchStatistics) -> None:
        self._ops = ops
        self._batch_statistics = batch_statistics

    def read(self) -> tuple[()]:
        """The step's only synchronization with a GPU. The update then overlaps with preparing the next batch."""
        self.statistics, self.count = self._batch_statistics.read(self._ops)
        if not math.isfinite(self.statistics[LOSS]):
            raise _NonFiniteLossError(self.statistics[LOSS])
        return ()


class Trainer:
    """A network, its objective, and the optimizer's state.

    Attributes:
        step_count: The number of optimizer steps taken.
        uses_batch_statistics: Whether a layer normalizes over the batch, which then needs two or more samples.
    """

    def __init__(self, network: Network, config: TrainConfig, objective: Objective) -> None:
        self.network = network
        self.config = config
        self.objective = objective
        self.step_count = 0
        self.uses_batch_statistics = network.graph.uses_batch_statistics()
        self._source_count = len(network.get_sources(self.objective.required_values))  # the inputs and any labels

        store = network.store
        self._frozen_names = select_parameters(store.declarations, config.freeze or (), config.get_location("freeze"))
        # Parameters that reach no loss get no update, and so no weight decay.
        nodes, _ = network.graph.find_dependencies(term.loss_input for term in self.objective.terms)
        self._trainable_names = {name for node in nodes for name in node.parameters.values()} - self._frozen_names
        self._trainable_spans = store.get_spans(self._trainable_names)
        self._group_selections = select_group_parameters(config.groups or (), store.gradients)
        self._weight_average: WeightAverage | None = None  # evaluation never allocates it

    @functools.cached_property
    def slots(self) -> dict[str, Array]:
        """The optimizer's state by slot name, each laid out like the flat gradients. Evaluation never allocates it."""
        shape = self.network.store.flat_gradients.shape
        names = dict.fromkeys(name for optimizer in self.config.optimizers for name in optimizer.get_slot_names())
        return {name: self.network.ops.persistent(shape) for name in names}

    @functools.cached_property
    def parameter_groups(self) -> list[ParameterGroup]:
        """A group of the parameters outside `train.groups`, and then those. Replace it only before the first step."""
        groups = [self.create_parameter_group(self._trainable_names.difference(*self._group_selections))]
        for group, names in zip(self.config.groups or (), self._group_selections, strict=True):
            lr_scale = group.compute_lr_scale(self.config.base_lr)
            groups.append(self.create_parameter_group(names, lr_scale, group.weight_decay, group.optimizer))
        return groups

    def create_parameter_group(
        self,
        names: Collection[str],
        lr_scale: float = 1.0,
        weight_decay: float | None = None,
        optimizer: Optimizer | None = None,
    ) -> ParameterGroup:
        """Create a group of the trainable parameters among `names`.

        `weight_decay` defaults to the optimizer's. `optimizer` is one of `config.optimizers`, by default the first.
        """
        store = self.network.store
        names = self._trainable_names.intersection(names)
        if optimizer is None:
            optimizer = self.config.optimizer
            loss_inputs = [term.loss_input for term in self.objective.terms]
            matrix_names = names & find_hidden_matrices(self.network.unoptimized_graph, loss_inputs)
        else:
            matrix_names = {name for name in names if is_matrix_shape(store.declarations[name].shape)}
        if weight_decay is None:
            weight_decay = optimizer.weight_decay

        flat_slots = [self.slots[name] for name in optimizer.get_slot_names()]
        parameters, flat_spans = create_parameter_views(store, names, flat_slots)
        scalar_count = len(optimizer.compute_step_scalars(0.0, weight_decay, 1))
        step_scalars = self.network.ops.persistent((scalar_count,))
        return ParameterGroup(parameters, flat_spans, lr_scale, weight_decay, step_scalars, optimizer, matrix_names)

    def check_trainable(self, has_validation: bool = True) -> None:
        """Raise an InputError if no parameter is trainable, or if early stopping lacks validation data."""
        if not self._trainable_spans:
            hint = "Freeze fewer layers." if self._frozen_names else "Add a layer such as dense."
            raise InputError(f"No trainable parameter affects the loss, so nothing can be trained. {hint}")
        if self.config.early_stopping and not has_validation:
            raise InputError("early_stopping needs validation data.", self.config.get_location("early_stopping"))

    def step(self, batch: Sequence[np.ndarray], lr: float, shard: BatchShard = FULL_BATCH) -> tuple[Statistics, float]:
        """Run one training step. If the batch is invalid or the loss is not finite, the model is left unchanged.

        Args:
            batch: The inputs, followed by the labels if there are any.
            lr: The learning rate.
            shard: The part of the full batch that `batch` is. The update and the result are those of the full batch.

        Returns:
            The statistics from before the update, and the number of samples or tokens that they are means over.
            For a loss that is not finite, only that loss, and a count of 0.

        Raises:
            InputError: If the shapes or the labels are invalid.
        """
        self.check_trainable()
        if self.objective.has_unfitted_class_weights and len(batch) >= self._source_count:
            raise InputError('class_weights="balanced" needs all training labels. Call fit first, or pass a mapping.')
        network = self.network
        if self.step_count == 0 and self.config.precision == "bf16" and not network.ops.has_bf16:
            logger.warning("bf16 needs cpu with AVX-512 BF16, or cuda on Ampere or later, so training uses fp32.")
        arrays = self._select_used_arrays(batch)
        self._write_step_scalars(lr)
        if average := self._get_weight_average():
            average.prepare_step(self.step_count + 1)

        # The forward pass updates the running statistics before the loss can validate the labels.
        running_statistics = network.store.flat_statistics.copy()
        network.rng.advance_step()
        try:
            result = network.run_captured((self, shard), functools.partial(self._train_on_batch, shard), arrays)
        except InputError:
            self._roll_back_step(running_statistics)
            raise
        except _NonFiniteLossError as error:
            self._roll_back_step(running_statistics)
            return {LOSS: error.loss}, 0
        self.step_count += 1
        return result.statistics, result.count

    def evaluate(
        self, dataset: Dataset, batch_size: int | None = None, on_batch: BatchHook | None = None
    ) -> dict[str, float]:
        """Return the loss and metrics on `dataset`, calling `on_batch` after each batch."""
        batches = self.get_evaluation_batches(dataset, batch_size)
        return self.accumulate_metrics(dataset, batches, on_batch).compute_scores()

    def get_evaluation_batches(self, dataset: Dataset, batch_size: int | None = None) -> list[Indices]:
        """Return the indices of each batch. Sequences default to the training batch size."""
        default_size = EVALUATION_BATCH_SIZE if dataset.lengths is None else self.config.batch_size
        if self.network.graph.has_independent_samples(self.network.graph.outputs):
            default_size = min(default_size, self.network.max_batch_size)
        return dataset.create_batch_indices(batch_size or default_size)

    def accumulate_metrics(
        self, dataset: Dataset, batches: Sequence[Indices], on_batch: BatchHook | None = None
    ) -> SplitAccumulator:
        """Evaluate `batches` of `dataset`, and return their accumulated statistics."""
        accumulator = SplitAccumulator()
        ops = self.network.ops
        collected_terms = [term for term in self.objective.terms if term in self.objective.split_metrics.values()]

        def collect_batch(arrays: Mapping[ValueId, Array]) -> None:
            for term in collected_terms:
                loss_input = ops.to_numpy(arrays[term.loss_input])
                target = ops.to_numpy(arrays[term.target])
                accumulator.add_samples(self.objective.collect_samples(term, loss_input, target))
            if on_batch:
                on_batch(arrays)

        for indices in progress.track_items("Scoring", batches):
            statistics, count = self.evaluate_batch(dataset.get_batch(indices), collect_batch)
            accumulator.add(statistics, count)
        return accumulator

    def evaluate_batch(
        self, batch: Sequence[np.ndarray], on_batch: BatchHook | None = None
    ) -> tuple[Statistics, float]:
        """Return the statistics of `batch` in evaluation mode, and the number of samples or tokens behind them."""
        arrays = self._select_used_arrays(batch)
        batch_statistics, array_by_value = self.network.run_captured((self, "evaluate"), self._score_batch, arrays)
        statistics, count = batch_statistics.read(self.network.ops)
        if on_batch:
            on_batch(array_by_value)
        return statistics, count

    def apply_weight_average(self) -> None:
        """With `train.ema`, give the model the averaged weights until the next step."""
        if self._weight_average:
            self._weight_average.apply()

    def reset_weight_average(self) -> None:
        """With `train.ema`, continue both training and averaging from the weights that have just been loaded."""
        if self._weight_average:
            self._weight_average.reset()

    def get_state_buffers(self) -> list[Array]:
        """Return the flat buffers that the next step starts from: all parameters, the slots, and any average."""
        buffers = [self.network.store.flat_parameters, *self.slots.values()]
        if average := self._get_weight_average():
            average.restore_raw_weights()
            buffers.append(average.buffer)
        return buffers

    def get_mutable_arrays(self) -> list[Array]:
        """Return the parts of `get_state_buffers` that a step changes, which excludes frozen weights."""
        store = self.network.store
        buffers = [store.flat_values, *self.slots.values()]
        arrays = [buffer[span] for buffer in buffers for span in self._trainable_spans]
        arrays.append(store.flat_statistics)
        if average := self._get_weight_average():
            average.restore_raw_weights()
            arrays += average.mutable_views
        return arrays

    def export_optimizer_state(self) -> dict[str, np.ndarray]:
        """Return copies of the slots, named `<slot>/<parameter>`. With `train.ema`, the raw weights are one."""
        return {
            f"{slot_name}/{name}": array
            for slot_name, views in self._get_slot_views().items()
            for name, array in self.network.store.export_arrays(views).items()
        }

    def load_optimizer_state(self, state: Mapping[str, np.ndarray]) -> None:
        """Undo `export_optimizer_state`. With `train.ema`, the averaged weights must have been loaded first."""
        if average := self._get_weight_average():
            average.reset()
            average.apply()
        for slot_name, views in self._get_slot_views().items():
            for name, view in views.items():
                self.network.store.write_array(name, state[f"{slot_name}/{name}"], view)

    def set_step_count(self, step_count: int) -> None:
        """Set the counters that the optimizer's bias correction and the dropout masks depend on."""
        self.step_count = step_count
        self.network.rng.step = step_count

    def _get_weight_average(self) -> WeightAverage | None:
        if self._weight_average is None and self.config.ema:
            network = self.network
            self._weight_average = WeightAverage(network.store, network.ops, self._trainable_spans, self.config.ema)
        return self._weight_average

    def _get_slot_views(self) -> dict[str, dict[str, Array]]:
        views_by_slot = {name: self.network.store.get_views(slot) for name, slot in self.slots.items()}
        if average := self._get_weight_average():
            views_by_slot[_RAW_WEIGHTS_KEY] = average.raw_views
        return views_by_slot

    def _select_used_arrays(self, batch: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        if len(batch) < self._source_count:
            raise InputError("The loss needs labels, but y=None. Pass them as y.")
        return batch[: self._source_count]

    def _write_step_scalars(self, lr: float) -> None:
        for group in self.parameter_groups:
            group_lr = min(lr * group.lr_scale, _MAX_LR)
            scalars = group.optimizer.compute_step_scalars(group_lr, group.weight_decay, self.step_count + 1)
            self.network.ops.write(group.step_scalars, scalars)

    def _roll_back_step(self, running_statistics: Array) -> None:
        self.network.store.flat_statistics[:] = running_statistics
        self.network.rng.step -= 1

    # The methods below are captured once for each input shape, and then replayed.

    def _score_batch(self, *arrays: Array) -> tuple[BatchStatistics, dict[ValueId, Array]]:
        objective = self.objective
        _, outputs = self.network.forward(objective.required_values, arrays, training=False)
        statistics, _ = objective.compute_batch(self.network.ops, outputs, _count_samples(arrays), with_gradient=False)
        return statistics, dict(zip(objective.required_values, outputs, strict=True))

    def _train_on_batch(self, shard: BatchShard, *arrays: Array) -> _StepResult:
        network = self.network
        ops = network.ops
        with ops.use_precision(self.config.precision):
            executor, outputs = network.forward(
                self.objective.required_values, arrays, training=True, frozen=self._frozen_names, shard=shard
            )
            statistics, output_gradients = self.objective.compute_batch(
                ops, outputs, _count_samples(arrays), with_gradient=True, shard=shard
            )
            del outputs  # lets the backward pass reuse their memory
            if network.observer:
                network.observer("loss", "forward")
            executor.backward(output_gradients)
        if shard.reducer:
            totals = ops.python(functools.partial(self._all_reduce, shard.reducer, statistics.arrays))
            statistics = BatchStatistics(totals, statistics.layout)
        result = _StepResult(ops, statistics)
        ops.python(result.read)

        if self.config.clip_norm:
            clip_gradient_norm(ops, network.store.flat_gradients, self.config.clip_norm)
        for optimizer in {id(group.optimizer): group.optimizer for group in self.parameter_groups}.values():
            optimizer.step(ops, [group for group in self.parameter_groups if group.optimizer is optimizer])
        if self._weight_average:
            self._weight_average.update()
        if network.observer:
            network.observer("optimizer", "backward")
        return result

    def _all_reduce(self, reducer: ShardReducer, statistics: Sequence[Array]) -> tuple[Array, ...]:
        """Sum the gradients in place over all workers, and return the summed statistics."""
        totals = np.array([array.item() for array in statistics])
        gradients = [self.network.store.flat_gradients[span] for span in self._trainable_spans]
        reducer.all_reduce_step_results(totals, *gradients)
        return tuple(totals)


def _count_samples(arrays: Sequence[Array]) -> int:
    return len(arrays[0]) if arrays[0].ndim else 1
