from mlcli.config.layer_names import assign_layer_names
from mlcli.inspection.random_inputs import build_graph_from_config
from tests.config.helpers import create_model_yaml


def test_only_unnamed_layers_of_the_same_kind_are_counted():
    layers = [("dense", None), ("relu", None), ("dense", "head"), ("dense", None)]
    assert assign_layer_names(layers) == ["dense_0", "relu_0", "head", "dense_1"]


def test_overrides_and_the_graph_use_the_same_names(load_config):
    text = create_model_yaml("flatten", "Dense: 2", "dense: {units: 2, name: middle}", "dense: 2")
    parameters = build_graph_from_config(load_config(text, "model.layers.dense_1.units=7")).parameters
    assert parameters["dense_1.weight"].shape == (7, 2)
