import pytest

from mlcli import InputError
from tests.strategies import build_test_graph


def test_default_names_count_unnamed_layers_per_kind_and_container():
    layers = [
        {"dense": {"units": 2, "activation": "relu"}},
        {"dense": {"units": 2, "name": "head"}},
        {"dense": {"units": 2, "repeat": 2}},
        {"residual": {"layers": [{"dense": 2}], "shortcut": [{"dense": 2}]}},
        "block",
    ]
    graph = build_test_graph({"input": [2], "blocks": {"block": ["tanh"]}, "layers": layers})
    assert [node.path for node in graph.nodes] == [
        "dense_0",
        "dense_0.relu",
        "head",
        "dense_1.0",
        "dense_1.1",
        "residual_0.dense_0",
        "residual_0.shortcut.dense_0",
        "residual_0",
        "block_0.tanh_0",
    ]


def test_tie_resolves_through_enclosing_containers_and_earlier_ties():
    layers = [
        {"dense": {"units": 2, "name": "first"}},
        {"dense": {"units": 2, "name": "second", "tie": "first"}},
        {"sequential": [{"dense": {"units": 2, "tie": "second"}}]},
    ]
    graph = build_test_graph({"input": [2], "layers": layers})
    assert [node.parameters["weight"] for node in graph.nodes] == ["first.weight"] * 3
    assert list(graph.parameters) == ["first.weight", "first.bias", "second.bias", "sequential_0.dense_0.bias"]


@pytest.mark.parametrize(
    ("layers", "expected_message"),
    [
        (["matmul"], "matmul_0: matmul takes 2 inputs, but gets 1"),
        ([{"split": 3}, "scale"], "scale_0: scale takes 1 to 2 inputs, but gets 3"),
        ([{"dense": {"units": 3, "name": "a"}}, {"dense": {"units": 3, "tie": "a"}}], "must have equal shapes"),
        ([{"scale": {"axis": 0}}], "depends on the batch size"),
        ([{"embedding": 3}], "vocabulary size is unknown"),
    ],
)
def test_invalid_graph_raises_input_error(layers, expected_message):
    with pytest.raises(InputError, match=expected_message):
        build_test_graph({"input": [2], "layers": layers})
