from mlcli import Model
from mlcli.graph.summary import LayerCost, summarize_graph


def summarize_layers(*layers):
    graph = Model.from_config({"input": [2, 2], "layers": list(layers)}, device="numpy").graph
    summaries, total = summarize_graph(graph)
    return {summary.path: summary.cost for summary in summaries}, total


def test_container_sums_its_layers_and_views_cost_no_memory():
    costs, total = summarize_layers("flatten", [{"dense": 3}, "relu"])
    assert costs == {
        "flatten_0": LayerCost(0, 0, 0),
        "sequential_0": LayerCost(15, 24, 24),
        "sequential_0.dense_0": LayerCost(15, 24, 12),
        "sequential_0.relu_0": LayerCost(0, 0, 12),
    }
    assert total == costs["sequential_0"]


def test_tied_weight_is_counted_once():
    costs, _ = summarize_layers("flatten", {"dense": 4}, {"dense": {"units": 4, "tie": "dense_0", "bias": False}})
    assert costs["dense_0"].parameters == 20
    assert costs["dense_1"].parameters == 0
