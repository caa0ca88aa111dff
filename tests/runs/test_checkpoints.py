import json
import signal

import numpy as np
import pytest
import safetensors

import mlcli
from mlcli.runs import checkpoints
from tests.runs.helpers import assert_json_matches


def read_file(path):
    with safetensors.safe_open(path, "numpy") as file:
        return sorted(file.keys()), file.metadata()


def get_key_tree(value):
    if isinstance(value, dict):
        return [(key, get_key_tree(item)) for key, item in value.items()]
    if isinstance(value, list):
        return [get_key_tree(item) for item in value]
    return None


@pytest.mark.usefixtures("stored_runs")
@pytest.mark.parametrize("checkpoint_name", ["best", "last"])
def test_new_checkpoint_has_the_same_keys_as_a_stored_one(checkpoint_name):
    class InterruptAfterStep7(mlcli.Callback):
        def on_step_end(self, progress):
            if progress.step == 6:  # the request takes effect after the next step
                signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        mlcli.train("format-1-images/config.yaml", run="new", device="numpy", callbacks=[InterruptAfterStep7()])

    tensor_names, metadata = read_file(f"new/checkpoints/{checkpoint_name}.safetensors")
    expected_names, expected_metadata = read_file(f"format-1-images/checkpoints/{checkpoint_name}.safetensors")
    assert tensor_names == expected_names
    assert metadata.keys() == expected_metadata.keys()
    assert (metadata["epoch"], metadata["step"]) == (expected_metadata["epoch"], expected_metadata["step"])

    state = json.loads(metadata.get("state", "{}"))
    expected_state = json.loads(expected_metadata.get("state", "{}"))
    assert get_key_tree(state) == get_key_tree(expected_state)
    for timing_dependent_key in ("seconds", "metrics_bytes"):
        expected_state.pop(timing_dependent_key, None)
    assert_json_matches(state, expected_state)


def test_checkpoint_without_training_state_cannot_be_resumed(tmp_path):
    path = tmp_path / "best.safetensors"
    checkpoints.save_checkpoint(path, {"dense.weight": np.ones(2, np.float32)}, {"epoch": 1, "step": 5})
    assert checkpoints.load_weights(path)["dense.weight"].tolist() == [1, 1]
    with pytest.raises(mlcli.InputError, match="only weights"):
        checkpoints.load_checkpoint(path)


def test_float16_conversion_skips_tensors_outside_its_range():
    weights = {"normal": np.float32([0.5]), "large": np.float32([1e6]), "small": np.float32([1e-7])}
    dtypes = {name: array.dtype for name, array in checkpoints.convert_to_float16(weights).items()}
    assert dtypes == {"normal": np.float16, "large": np.float32, "small": np.float32}
