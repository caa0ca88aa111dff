"""The arithmetic of data-parallel training, on local workers with real MPI."""

from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import mlcli
from mlcli import Workers
from mlcli.data.dataset import IGNORE_INDEX, Dataset
from mlcli.distributed.strategies import LocalSGDStrategy, WorkerGroup
from mlcli.training.state import Progress
from tests.distributed.helpers import STRESS_OVERRIDES, assert_runs_close, read_last_checkpoint, read_metrics

pytest.importorskip("mpi4py")


@pytest.mark.parametrize(
    ("workers", "device"), [(Workers(2), "cpu"), (Workers(3, shares="5,2,1"), "cpu"), (3, "numpy")]
)
def test_all_reduce_matches_a_single_process(workers, device, workspace):
    overrides = [*STRESS_OVERRIDES, "data.limit=119"]  # the last batch has 2 samples, so a third worker gets none
    result = mlcli.train("small.yaml", overrides, workers=workers, device=device)
    assert result.steps == 20
    assert_runs_close(result.run, mlcli.train("small.yaml", overrides, device=device).run)


def test_all_reduce_weights_tokens_equally_with_uneven_padding(workspace, rng):
    poems = ["".join(rng.choice(list("山水风月花鸟"), length)) + "。" for length in rng.integers(3, 30, 300)]
    Path("poems.txt").write_text("\n\n".join(poems), encoding="utf-8")
    overrides = [
        "data={source: poems, path: poems.txt, validation: 0.3}",
        "model.layers=[embedding: 4, dropout: 0.2, gru: 8, dense: vocab]",
        "train={optimizer: sgd, lr: 0.5, batch_size: 11, epochs: 1, freeze: embedding_0}",
    ]
    contexts = []
    expected = mlcli.train("small.yaml", overrides, on_setup=contexts.append)

    dataset = contexts[0].splits.train
    padding_counts = [
        (dataset.get_batch(indices)[1] == IGNORE_INDEX).sum(axis=1) for indices in dataset.create_batch_indices(11)
    ]
    assert any(len(set(counts)) > 1 for counts in padding_counts)
    assert_runs_close(mlcli.train("small.yaml", overrides, workers=2).run, expected.run)


def test_all_reduce_matches_with_several_losses_and_scaled_targets(workspace, rng):
    x = rng.random((700, 3), np.float32)
    np.savez("table.npz", x=x, y=100 * x.sum(axis=1))
    overrides = [
        "data={source: npz, path: table.npz, validation: 0.75}",  # three validation batches for two workers
        "model.layers=[dense: {units: 3, name: middle}, dense: 1]",
        "train={optimizer: sgd, lr: 0.05, batch_size: 9, loss: [mse, mae: {output: middle, target: input}]}",
    ]
    assert_runs_close(mlcli.train("small.yaml", overrides, workers=2).run, mlcli.train("small.yaml", overrides).run)


def test_local_sgd_is_the_weighted_mean_of_independent_workers(workspace):
    contexts = []
    initial_weights = {}

    def record_initial_state(context):
        contexts.append(context)
        initial_weights.update(context.model.state_dict())

    overrides = ["model.layers=[flatten, dense: 3]", "train={optimizer: sgd, lr: 0.1, batch_size: 40, epochs: 1}"]
    workers = Workers(2, shares="3,1", average_every=5)  # the epoch has three steps, and ends with an average
    run = mlcli.train("small.yaml", overrides, workers=workers, on_setup=record_initial_state).run

    (context,) = contexts
    model = context.model
    dataset = context.splits.train
    batches = [
        dataset.get_batch(indices) for indices in dataset.create_batch_indices(40, np.random.default_rng([0, 1]))
    ]
    expected_weights = dict.fromkeys(initial_weights, 0)
    expected_loss = 0
    for rows, share in ((slice(0, 30), 0.75), (slice(30, 40), 0.25)):
        model.load_state_dict(initial_weights)
        losses = []
        for x, y in batches:
            statistics, _ = model.trainer.step([x[rows], y[rows]], 0.1)
            losses.append(statistics["loss"])
        expected_loss += share * np.mean(losses)
        for name, array in model.state_dict().items():
            expected_weights[name] += share * array

    for name, array in read_last_checkpoint(run).items():
        np.testing.assert_allclose(array, expected_weights[name], atol=1e-6)
    assert read_metrics(run)[-1]["loss"] == pytest.approx(expected_loss, abs=1e-5)


def test_local_sgd_synchronizes_with_one_all_reduce(rng):
    trainer = mlcli.Sequential([{"dense": 3}], input=(2,), device="numpy").compile().trainer
    dataset = Dataset([rng.random((4, 2), np.float32)], rng.integers(0, 3, 4))
    communicator = mock.Mock(rank=0, total_wait_time=0.0, broadcast_object=lambda value: value)
    strategy = LocalSGDStrategy(trainer, WorkerGroup(communicator, ["only"], [1.0], None), average_every=2)
    progress = Progress(epochs=1, steps_per_epoch=1, batch_size=4)
    strategy.start_training(progress)
    communicator.reset_mock()

    statistics, count = strategy.step(dataset, slice(0, 4), progress)
    assert list(statistics) == ["loss", "accuracy"]
    assert count == 4
    assert communicator.method_calls == [mock.call.all_reduce(mock.ANY)]
