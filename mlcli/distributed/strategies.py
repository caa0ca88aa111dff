"""Data-parallel training strategies: gradient all-reduce at every step, and local SGD."""

import dataclasses
import itertools
import time
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from mlcli.data.dataset import Dataset, Indices
from mlcli.distributed.communicator import MpiCommunicator
from mlcli.distributed.load_balancer import LoadBalancer, normalize_shares, partition_rows
from mlcli.layers.sharding import BatchShard, ShardReducer
from mlcli.training.metrics import MetricAccumulator, Statistics
from mlcli.training.split_metrics import SplitAccumulator
from mlcli.training.state import Progress, WorkerStats, restore_progress, serialize_progress
from mlcli.training.strategy import Strategy
from mlcli.training.trainer import Trainer

# The interval between timing exchanges is a quarter of the training time so far, clamped to this range in seconds.
_MIN_TIMING_INTERVAL = 0.25
_MAX_TIMING_INTERVAL = 2.0
_MIN_TIMED_STEPS = 3  # between two timing exchanges


@dataclass(frozen=True)
class WorkerGroup:
    """The workers of a run, as seen from one rank."""

    communicator: MpiCommunicator
    names: Sequence[str]  # by rank
    fixed_shares: Sequence[float] | None  # by rank; None to balance by measured speed
    seconds_per_input_value: float | None  # this rank's, in a full-batch step; None if such a step does not fit


@dataclass
class _StepTimings:
    """One rank's totals since the previous timing exchange."""

    step_count: int = 0
    row_count: int = 0  # in this rank's shards
    input_value_count: int = 0  # in the full batches
    compute_time: float = 0.0
    wait_time: float = 0.0


class DataParallelStrategy(Strategy, ABC):
    """The base class of strategies that shard each batch across workers.

    Every rank holds the whole dataset and runs the whole training loop. The ranks make the same decisions, such as
    early stopping, because they see the same all-reduced metrics.

    Args:
        min_rows: The minimum size of a non-empty shard.
    """

    def __init__(self, trainer: Trainer, group: WorkerGroup, min_rows: int = 1) -> None:
        super().__init__(trainer)
        self._group = group
        self._communicator = group.communicator
        self._min_rows = min_rows
        self._bucket = np.empty(0, trainer.network.ops.dtype)  # the reused buffer of `_all_reduce_bucket`
        self._timings = _StepTimings()
        self._captured_shapes: set[Hashable] = set()
        self._is_stop_agreed = False
        self._is_timing_exchange_agreed = False

    @abstractmethod
    def train_on_shard(self, shard: list[np.ndarray], row_count: int, batch_size: int) -> tuple[Statistics, float]:
        """Run one training step on this rank's rows.

        Args:
            shard: The inputs and labels. If `row_count` is 0, they hold one dummy row that must not affect the result.
            row_count: The number of rows assigned to this rank.
            batch_size: The number of rows in the full batch.

        Returns:
            The statistics, and the number of samples or tokens that they are means over.
        """

    def start_training(self, progress: Progress) -> None:
        """Broadcast rank 0's loop state, weights and optimizer state, and choose the initial shares."""
        communicator = self._communicator
        restore_progress(progress, communicator.broadcast_object(serialize_progress(progress)))
        for buffer in self.trainer.get_state_buffers():
            communicator.broadcast(buffer)
        self.trainer.set_step_count(progress.step)

        self._progress = progress
        self._load_balancer = LoadBalancer(progress.batch_size, self._min_rows)
        self._start_time = time.perf_counter()
        self._last_timing_exchange_time = self._start_time
        self._set_shares(self._choose_initial_shares(), progress.step)

    def step(self, dataset: Dataset, indices: Indices, progress: Progress) -> tuple[Statistics, float]:
        start_time = time.perf_counter()
        initial_wait_time = self._communicator.total_wait_time
        batch_size = dataset.count_samples(indices)
        local_rows = partition_rows(batch_size, self._shares, self._min_rows)[self._communicator.rank]
        row_count = local_rows.stop - local_rows.start

        rng = self.trainer.network.rng
        shard = dataset.get_batch(indices, rng.seed_and_step, local_rows if row_count else slice(0, 1))
        rng.set_first_sample_index(local_rows.start)  # dropout masks depend on a row's index in the full batch
        result = self.train_on_shard(shard, row_count, batch_size)

        # The first step with a new shape includes capturing it, so it is not timed.
        shape_key = (self._shares, batch_size, shard[0].shape[1:])
        if shape_key in self._captured_shapes:
            wait_time = self._communicator.total_wait_time - initial_wait_time
            timings = self._timings
            timings.step_count += 1
            timings.row_count += row_count
            timings.input_value_count += batch_size * shard[0][0].size
            timings.compute_time += time.perf_counter() - start_time - wait_time
            timings.wait_time += wait_time
        self._captured_shapes.add(shape_key)
        if self._is_timing_exchange_agreed:
            self._exchange_timings()
        return result

    def evaluate(self, dataset: Dataset) -> dict[str, float]:
        """Evaluate in parallel. Ranks take whole batches, the same ones that a single process would evaluate."""
        batches = self.trainer.get_evaluation_batches(dataset)
        local_batches = batches[partition_rows(len(batches), self._shares)[self._communicator.rank]]
        local_metrics = self.trainer.accumulate_metrics(dataset, local_batches)
        global_metrics = SplitAccumulator()
        for content in self._communicator.all_gather_object(local_metrics.serialize()):
            global_metrics.merge_serialized(content)
        return global_metrics.compute_scores()

    def should_stop_after_step(self, progress: Progress) -> bool:
        """A stop request travels with the next all-reduce, so that all ranks stop after the same step."""
        return self._is_stop_agreed

    def should_stop_before_epoch(self, progress: Progress) -> bool:
        progress.stop = any(self._communicator.all_gather_object(bool(progress.stop)))
        return progress.stop

    def _all_reduce_bucket(self, arrays: Sequence[np.ndarray], weight: float) -> None:
        """Replace each 1-D array with the sum over ranks of `weight * array`, in one all-reduce.

        The bucket ends in two control flags, which thus cost no extra call: whether any rank requests a stop, and
        whether rank 0 requests a timing exchange.
        """
        requests_timing_exchange = self._communicator.rank == 0 and self._is_timing_exchange_due()
        flags = np.array([self._progress.stop, requests_timing_exchange], np.float32)
        payload_size = sum(map(len, arrays))
        if len(self._bucket) != payload_size + len(flags):
            self._bucket = np.empty(payload_size + len(flags), self._bucket.dtype)
        bucket = self._bucket
        np.concatenate([*arrays, flags], out=bucket, casting="same_kind")
        if weight == 0:
            bucket[:payload_size] = 0  # not a multiplication, because 0 * NaN is NaN
        elif weight != 1:
            bucket[:payload_size] *= weight

        self._communicator.all_reduce(bucket)

        offset = 0
        for array in arrays:
            array[:] = bucket[offset : offset + len(array)]
            offset += len(array)
        stop_votes, timing_exchange_votes = bucket[payload_size:]
        self._is_stop_agreed = bool(stop_votes)
        self._is_timing_exchange_agreed = bool(timing_exchange_votes)
        if self._is_stop_agreed:
            self._progress.stop = True

    def _is_timing_exchange_due(self) -> bool:
        if self._timings.step_count < _MIN_TIMED_STEPS:
            return False
        progress = self._progress
        if progress.step + 1 == progress.total_steps and not progress.worker_stats:
            return True  # even a short run reports its timings once
        now = time.perf_counter()
        interval = min(max((now - self._start_time) / 4, _MIN_TIMING_INTERVAL), _MAX_TIMING_INTERVAL)
        return now - self._last_timing_exchange_time > interval

    def _exchange_timings(self) -> None:
        """Gather every rank's timings into `progress.worker_stats`, and rebalance the shares unless they are fixed."""
        group = self._group
        local_report = [dataclasses.asdict(self._timings), group.seconds_per_input_value]
        worker_stats = []
        throughputs = []
        for rank, (timing_fields, seconds_per_value) in enumerate(self._communicator.all_gather_object(local_report)):
            timings = _StepTimings(**timing_fields)
            compute_time = timings.compute_time / timings.step_count
            wait_time = timings.wait_time / timings.step_count
            single_worker_time = None
            if seconds_per_value is not None:
                single_worker_time = seconds_per_value * timings.input_value_count / timings.step_count
            name = group.names[rank]
            worker_stats.append(WorkerStats(name, self._shares[rank], compute_time, wait_time, single_worker_time))
            throughputs.append(timings.row_count / timings.compute_time)
        self._progress.worker_stats = worker_stats

        self._timings = _StepTimings()
        self._is_timing_exchange_agreed = False
        self._last_timing_exchange_time = time.perf_counter()
        if group.fixed_shares is None:
            self._set_shares(self._load_balancer.rebalance(self._shares, throughputs), self._progress.step + 1)

    def _choose_initial_shares(self) -> tuple[float, ...]:
        """Return the fixed shares, else the checkpoint's if it has one for every worker, else equal shares."""
        names = list(self._group.names)
        if self._group.fixed_shares is not None:
            return normalize_shares(self._group.fixed_shares)
        stored_shares = self._progress.current_shares
        if list(stored_shares) == names:
            return tuple(stored_shares[name] for name in names)  # normalizing again could change the last decimal
        if all(name in stored_shares for name in names):
            return normalize_shares([stored_shares[name] for name in names])
        return normalize_shares([1.0] * len(names))

    def _set_shares(self, shares: tuple[float, ...], first_step: int) -> None:
        self._shares = shares
        self._progress.record_shard_assignment(dict(zip(self._group.names, shares, strict=True)), first_step)


class AllReduceStrategy(DataParallelStrategy, ShardReducer):
    """Sums the gradients over all ranks at every step. The result equals a single process's, up to rounding.

    A rank with no rows still runs the step, because the others expect it in every collective. It contributes zeros.

    Args:
        has_padded_labels: Whether labels contain padding, so that rows differ in their number of targets.
    """

    def __init__(self, trainer: Trainer, group: WorkerGroup, has_padded_labels: bool) -> None:
        super().__init__(trainer, group)
        self._has_padded_labels = has_padded_labels
        self._is_shard_empty = False

    def train_on_shard(self, shard: list[np.ndarray], row_count: int, batch_size: int) -> tuple[Statistics, float]:
        self._is_shard_empty = row_count == 0
        batch_shard = BatchShard(len(shard[0]), batch_size, self, self._has_padded_labels)
        return self.trainer.step(shard, self._progress.lr, batch_shard)

    def all_reduce(self, buffer: np.ndarray) -> None:
        if self._is_shard_empty:
            buffer.fill(0)
        self._communicator.all_reduce(buffer)

    def all_reduce_step_results(self, *arrays: np.ndarray) -> None:
        self._all_reduce_bucket(arrays, weight=0.0 if self._is_shard_empty else 1.0)


class LocalSGDStrategy(DataParallelStrategy):
    """For slow links: ranks train independently, and average their weights periodically and at the end of each epoch.

    The optimizer state and the batchnorm statistics are averaged too. All ranks are then identical, so one checkpoint
    is enough to resume from.

    Args:
        average_every: The number of steps between two synchronizations.
    """

    def __init__(self, trainer: Trainer, group: WorkerGroup, average_every: int) -> None:
        min_rows = 2 if trainer.uses_batch_statistics else 1  # batchnorm needs a variance, which one row does not have
        super().__init__(trainer, group, min_rows)
        self._average_every = average_every
        self._latest_statistics: Statistics = {}
        self._reset_accumulators()

    def train_on_shard(self, shard: list[np.ndarray], row_count: int, batch_size: int) -> tuple[Statistics, float]:
        """Run one local step.

        Returns:
            (local statistics, 0) between synchronizations, so that they carry no weight in the epoch's means. On a
            synchronization step, (all-reduced statistics, their count) of all steps since the previous one.
        """
        progress = self._progress
        statistics: Statistics = {}
        count = 0.0
        if row_count:
            statistics, count = self.trainer.step(shard, progress.lr)
        if not count and not self._latest_statistics:
            # Every rank must put the same number of values into the bucket, but without rows there are no statistics,
            # and a diverged step returns only its loss. An evaluation supplies the others, with a weight of 0.
            self._latest_statistics, _ = self.trainer.evaluate_batch(shard)
        self._latest_statistics = self._latest_statistics | statistics

        step = progress.step + 1
        self.trainer.set_step_count(step)  # keeps the step counters of all ranks equal, even if this one had no rows
        self._local_metrics.add(self._latest_statistics, count)
        self._local_row_count += row_count
        self._global_row_count += batch_size

        progress.is_synchronized = step % self._average_every == 0 or step % progress.steps_per_epoch == 0
        if progress.is_synchronized:
            return self._synchronize()
        return self._latest_statistics, 0

    def _synchronize(self) -> tuple[Statistics, float]:
        """Average the training state, weighted by each rank's rows, and sum the statistics in the same all-reduce."""
        weight = self._local_row_count / self._global_row_count
        local_means = self._local_metrics.compute_means()
        # [count, count · mean, ...]. The division cancels the bucket's `weight`, which applies only to the state.
        sums = np.hstack([1.0, *local_means.values()]) * self._local_metrics.count / (weight or 1)
        self._all_reduce_bucket([sums, *self.trainer.get_mutable_arrays()], weight)
        self._reset_accumulators()

        global_count = float(sums[0])
        global_means = sums[1:] / (global_count or 1)
        return _unflatten_statistics(global_means.tolist(), template=local_means), global_count

    def _reset_accumulators(self) -> None:
        self._local_metrics = MetricAccumulator()
        self._local_row_count = 0
        self._global_row_count = 0


def _unflatten_statistics(values: Sequence[float], template: Statistics) -> Statistics:
    """Group consecutive `values` into statistics with the names and sizes of `template`."""
    remaining_values = iter(values)
    statistics: Statistics = {}
    for name, means in template.items():
        if isinstance(means, list):
            statistics[name] = list(itertools.islice(remaining_values, len(means)))
        else:
            statistics[name] = next(remaining_values)
    return statistics
