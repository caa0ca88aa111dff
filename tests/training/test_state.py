import json
import math

from mlcli.training.state import EarlyStoppingState, Progress, restore_progress, serialize_progress

STORED_STATE = {
    "epoch": 3,
    "step": 25,
    "samples": 400,
    "seconds": 1.5,
    "lr": 0.01,
    "first_loss": 2.25,
    "history": [{"loss": 1.0, "val_loss": 0.5}, {"loss": 0.75, "val_loss": 0.625}],
    "best_epoch": 1,
    "waited": 1,
    "average": {"count": 80.0, "_sums": {"loss": 40.0}},
    "shares": [[0, {"a": 0.5, "b": 0.5}], [12, {"a": 0.75, "b": 0.25}]],
}


def test_stored_state_restores_progress_and_serializes_identically():
    progress = Progress(epochs=5, steps_per_epoch=10)
    restore_progress(progress, STORED_STATE)
    assert progress.early_stopping == EarlyStoppingState(best_epoch=1, epochs_without_improvement=1)
    assert progress.get_validation_scores(progress.best_epoch) == {"loss": 0.5}
    assert progress.epoch_metrics.compute_scores() == {"loss": 0.5}
    assert json.dumps(serialize_progress(progress)) == json.dumps(STORED_STATE)


def test_serialized_state_is_a_snapshot():
    progress = Progress(epochs=5, steps_per_epoch=10)
    state = serialize_progress(progress)
    progress.history.append({"loss": 1.0})
    progress.epoch_metrics.add({"loss": 1.0}, 4)
    assert state == serialize_progress(Progress(epochs=5, steps_per_epoch=10))


def test_batch_holds_the_scores_of_the_latest_step():
    progress = Progress(epochs=1, steps_per_epoch=10)
    assert progress.batch == {}
    for loss in (2.0, 1.0):
        progress.record_step({"loss": loss, "accuracy": 0.5}, count=4, sample_count=4)
        assert progress.batch == {"loss": loss, "accuracy": 0.5}
    assert progress.first_loss == 2.0
    assert progress.epoch_metrics.compute_scores() == {"loss": 1.5, "accuracy": 0.5}


def test_shard_assignments_record_only_changes():
    progress = Progress(epochs=1, steps_per_epoch=10)
    progress.record_shard_assignment({}, 0)
    progress.record_shard_assignment({"a": 0.5, "b": 0.5}, 0)
    progress.record_shard_assignment({"a": 0.5, "b": 0.5}, 3)
    progress.record_shard_assignment({"a": 1.0}, 5)
    progress.record_shard_assignment({}, 5)
    assert progress.shard_assignments == [(0, {"a": 0.5, "b": 0.5}), (5, {})]


def test_batch_reports_the_perplexity_and_not_its_logarithm():
    progress = Progress(epochs=1, steps_per_epoch=1)
    progress.record_step({"loss": 2.0, "perplexity": 2.0}, count=10, sample_count=1)
    assert progress.batch == {"loss": 2.0, "perplexity": math.exp(2.0)}
