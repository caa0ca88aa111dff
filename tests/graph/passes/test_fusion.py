import pytest

from mlcli import layers as L
from mlcli.backends import open_backend
from mlcli.graph.passes.fusion import FusionPattern, fuse_nodes
from tests.strategies import build_test_graph

CONV = {"conv2d": {"filters": 2, "padding": "same"}}


class UserTanh(L.Tanh):
    """Not recordable, like every subclass that does not opt in."""


def build_image_graph(layers):
    return build_test_graph({"input": [2, 8, 8], "layers": layers})


def get_type_names(nodes):
    return [node.layer.get_type_name() for node in nodes]


@pytest.mark.parametrize(
    ("layers", "expected_type_names"),
    [
        ([CONV, "relu", "maxpool2d"], ["conv2d + relu + maxpool2d"]),
        ([CONV, "maxpool2d", "relu"], ["conv2d + relu + maxpool2d"]),
        ([CONV, "maxpool2d", "batchnorm", "relu"], ["conv2d + maxpool2d + batchnorm + relu"]),
        ([{"residual": [CONV, "batchnorm"]}, "relu"], ["conv2d + batchnorm + relu"]),
        ([CONV, "relu", "batchnorm", "tanh"], ["conv2d + relu", "batchnorm + tanh"]),
        ([CONV, {"batchnorm": {"axis": 2}}], ["conv2d", "batchnorm"]),
        ([CONV, {"maxpool2d": {"kernel": 3, "stride": 2}}], ["conv2d", "maxpool2d"]),
        ([CONV, "gelu"], ["conv2d + gelu"]),
        ([CONV, "gelu", "maxpool2d"], ["conv2d + gelu", "maxpool2d"]),
        ([CONV, "batchnorm", "silu"], ["conv2d + batchnorm + silu"]),
        ([{"residual": [CONV]}, "hardswish"], ["conv2d + hardswish"]),
        ([{"residual": [CONV, "batchnorm"]}, "silu"], ["conv2d + batchnorm", "silu"]),
        ([{"residual": [CONV, "relu"]}], ["conv2d + relu", "eltwise"]),
        ([CONV, UserTanh()], ["conv2d", "tanh"]),
        ([CONV, {"residual": ["relu"]}], ["conv2d", "relu", "eltwise"]),
    ],
)
def test_patterns_fuse_expected_chains(layers, expected_type_names):
    graph = build_image_graph(layers)
    nodes = fuse_nodes(graph.nodes, graph.outputs, open_backend("cpu"))
    assert get_type_names(nodes) == expected_type_names


def test_target_value_is_not_fused_away():
    graph = build_image_graph([CONV, "relu"])
    nodes = fuse_nodes(graph.nodes, [graph.get_value("conv2d_0"), *graph.outputs], open_backend("cpu"))
    assert get_type_names(nodes) == ["conv2d", "relu"]


def test_backend_without_fused_convolutions_fuses_only_batchnorm():
    graph = build_image_graph([CONV, "batchnorm", "relu"])
    nodes = fuse_nodes(graph.nodes, graph.outputs, open_backend("numpy"))
    assert get_type_names(nodes) == ["conv2d", "batchnorm + relu"]


def test_custom_pattern_replaces_its_chain():
    def match_repeated_relu(relu, chain, ops):
        return chain.match_next(lambda layer: type(layer) is L.ReLU)

    graph = build_image_graph(["relu", "relu", "tanh", "relu"])
    nodes = fuse_nodes(graph.nodes, graph.outputs, open_backend("numpy"), [FusionPattern(L.ReLU, match_repeated_relu)])
    assert [node.path for node in nodes] == ["relu_0", "tanh_0", "relu_2"]
    assert nodes[0].outputs == nodes[1].inputs
