import copy

from mlcli.runs.comparison import find_differing_keys, flatten_config, get_run_sort_key
from mlcli.runs.summary import RunSummary

CONFIG = {
    "seed": 0,
    "model": {"layers": [{"dense": {"units": 4, "name": "head"}}, "relu", {"dense": 2}]},
    "train": {"optimizer": {"sgd": {"momentum": 0.9}}},
}


def test_flat_keys_are_override_keys_and_the_config_is_unchanged():
    config = copy.deepcopy(CONFIG)
    assert flatten_config(config) == {
        "seed": 0,
        "model.layers.head.units": 4,
        "model.layers.relu_0": "relu",
        "model.layers.dense_0": 2,
        "train.optimizer": "sgd",
        "train.optimizer.momentum": 0.9,
    }
    assert config == CONFIG


def test_schedules_that_differ_in_their_only_field_differ_in_that_key():
    configs = [flatten_config({"train": {"schedule": {"constant": {"warmup": warmup}}}}) for warmup in (0, 5)]
    assert configs[0]["train.schedule"] == "constant"
    assert find_differing_keys(configs) == ["train.schedule.warmup"]


def test_max_depth_keeps_deeper_values_nested():
    assert flatten_config(CONFIG, max_depth=2) == {
        "seed": 0,
        "model.layers": CONFIG["model"]["layers"],
        "train.optimizer": CONFIG["train"]["optimizer"],
    }


def test_differing_keys_include_those_that_a_config_lacks():
    assert find_differing_keys([{"a": 1, "b": 2}, {"a": 1, "b": 3, "c": 4}]) == ["b", "c"]


def test_runs_with_different_losses_are_ranked_by_their_metrics():
    lower_loss = RunSummary("a", "finished", validation={"loss": 0.1, "mae": 9.0})
    lower_error = RunSummary("b", "finished", validation={"loss": 0.5, "mae": 3.0})
    assert get_run_sort_key(lower_loss, same_loss=True) < get_run_sort_key(lower_error, same_loss=True)
    assert get_run_sort_key(lower_error, same_loss=False) < get_run_sort_key(lower_loss, same_loss=False)
