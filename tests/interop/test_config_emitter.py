"""The configs that are emitted for layer graphs."""

import numpy as np

from mlcli import Model, layers
from mlcli.interop.config_emitter import emit_model_config
from mlcli.interop.ir import LayerGraph, apply_layer, create_graph_input
from mlcli.utils.shapes import N


def apply_dense(x, name=""):
    return apply_layer(layers.Dense(3), x, name=name, weight=np.ones((3, x.shape[-1])), bias=np.zeros(3))


def emit_loadable_config(x, y):
    """Emit the config of the graph from `x` to `y`, and check that its weights load into the model it describes."""
    definition = emit_model_config(LayerGraph({"x": x}, [y]))
    Model.from_config(definition.config, device="numpy").load_state_dict(definition.state_dict)
    return definition.config


def test_activation_becomes_field_of_preceding_layer():
    x = create_graph_input((N, 4))
    y = apply_layer(layers.ReLU(), apply_dense(x, "fc"))
    assert emit_loadable_config(x, y) == {
        "input": [4],
        "layers": [{"dense": {"units": 3, "activation": "relu", "name": "fc"}}],
    }


def test_activation_stays_separate_if_its_input_has_another_consumer():
    x = create_graph_input((N, 4))
    hidden = apply_dense(x, "fc")
    y = apply_layer(layers.Eltwise("prod"), hidden, apply_layer(layers.ReLU(), hidden))
    assert emit_loadable_config(x, y)["layers"] == [
        {"dense": {"units": 3, "name": "fc"}},
        "relu",
        {"eltwise": {"op": "prod", "from": ["fc", "relu_0"]}},
    ]


def test_layer_names_are_valid_and_unique():
    x = create_graph_input((N, 4))
    y = x
    for name in ("block.0.fc", "block.0.fc", "7", "input", ""):
        y = apply_dense(y, name)
    emitted_names = [spec["dense"]["name"] for spec in emit_loadable_config(x, y)["layers"]]
    assert emitted_names == ["block_0_fc", "block_0_fc_2", "dense_7", "input_2", "dense_4"]


def test_graph_without_layers_gets_identity_layer():
    x = create_graph_input((2, 3))
    assert emit_loadable_config(x, x) == {"batched": False, "input": [2, 3], "layers": ["power"]}
