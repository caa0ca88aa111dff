import numpy as np
import pytest

from mlcli import Model
from mlcli.graph.passes.flatten_elimination import eliminate_flatten_copies
from tests.helpers import assert_close
from tests.strategies import build_test_graph

CONV = {"conv2d": {"filters": 3, "padding": "same"}}
DENSE = {"dense": {"units": 2, "name": "head"}}


def create_config(layers):
    return {"input": [3, 4, 4], "layers": layers}


@pytest.mark.parametrize(
    ("layers", "expected_channels"),
    [
        ([CONV, "flatten", DENSE], 3),
        (["maxpool2d", "relu", "flatten", "dropout", DENSE], 3),
        (["flatten", DENSE], None),
        ([CONV, {"transpose": [1, 3, 2]}, "flatten", DENSE], None),
        ([CONV, {"flatten": {"axis": 2}}, DENSE], None),
        ([CONV, "flatten", DENSE, {"dense": {"units": 2, "from": "flatten_0", "tie": "head"}}], None),
    ],
)
def test_only_untied_weight_after_channels_last_flatten_is_reordered(layers, expected_channels):
    graph = build_test_graph(create_config(layers))
    assert eliminate_flatten_copies(graph).parameters["head.weight"].flattened_channels == expected_channels
    assert graph.parameters["head.weight"].flattened_channels is None


def test_state_dict_and_outputs_equal_those_of_unoptimized_model(rng):
    config = create_config([CONV, "flatten", "dropout", DENSE])
    model = Model.from_config(config, device="numpy", fuse=True)
    reference_model = Model.from_config(config, device="numpy", fuse=False)
    x = rng.standard_normal((5, 3, 4, 4))
    np.testing.assert_array_equal(model.state_dict()["head.weight"], reference_model.state_dict()["head.weight"])
    assert_close(model.forward(x, training=True), reference_model.forward(x, training=True))
