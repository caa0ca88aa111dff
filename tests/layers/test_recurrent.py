import numpy as np
import pytest

from mlcli import InputError, Model
from tests.helpers import assert_close
from tests.layers.helpers import build_single_layer_model


@pytest.mark.parametrize("kind", ["lstm", "gru"])
@pytest.mark.parametrize("second_layer", ["positions", "tanh"])  # the state of positions prevents a capture
def test_stepping_with_state_equals_full_sequence(kind, second_layer, device, rng):
    layers = [{"embedding": {"dim": 6, "vocab": 9}}, second_layer, {kind: {"units": 7, "repeat": 2}}, {"dense": 9}]
    model = Model.from_config({"input": [5], "layers": layers}, device=device)
    token_ids = rng.integers(0, 9, (3, 5))
    expected = model.predict(token_ids)

    y, state = model.step(token_ids[:, :2])
    assert_close(y, expected[:, :2])
    for t in range(2, 5):
        y, state = model.step(token_ids[:, t : t + 1], state)
        assert_close(y, expected[:, t : t + 1])


def test_state_of_another_batch_size_raises_input_error():
    model = build_single_layer_model({"lstm": 4}, [1, 3], "numpy")
    _, state = model.step(np.zeros((2, 1, 3)))
    with pytest.raises(InputError, match=r"state must have the shape \(2, 5, 4\), not \(2, 2, 4\)"):
        model.step(np.zeros((5, 1, 3)), state)


def test_continuing_reversed_layer_raises_input_error():
    model = build_single_layer_model({"gru": {"units": 4, "reverse": True}}, [1, 3], "numpy")
    x = np.zeros((2, 1, 3))
    _, state = model.step(x)
    with pytest.raises(InputError, match="reverse=true cannot continue"):
        model.step(x, state)
