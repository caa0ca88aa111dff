import numpy as np
import pytest

from mlcli import InputError
from tests.layers.helpers import build_single_layer_model


@pytest.mark.parametrize("token_id", [-1, 5, 1.5, np.nan])
def test_invalid_token_id_raises_input_error(token_id, device):
    model = build_single_layer_model({"embedding": {"dim": 3, "vocab": 5}}, [2], device)
    model.predict([[0, 4]])  # captures the function, so that the check must also run on replay
    with pytest.raises(InputError, match="from 0 to 4"):
        model.predict([[0, token_id]])


def test_stepping_beyond_positions_length_raises_input_error():
    model = build_single_layer_model("positions", [2, 3], "numpy")
    _, state = model.step(np.zeros((1, 2, 3)))
    with pytest.raises(InputError, match="reached 3 time steps, but length=2"):
        model.step(np.zeros((1, 1, 3)), state)
