"""The graph's queries about layer traits."""

import pytest

import mlcli
from mlcli import layers as L
from tests.helpers import assert_close
from tests.strategies import build_test_graph


class SubtractBatchMean(L.Layer):
    mixes_samples = True

    def forward(self, ctx, x):
        return x - x.mean(axis=0)


class TrainingMixup(L.Layer):
    def depends_on_other_samples(self, input_shapes, training):
        return training

    def forward(self, ctx, x):
        return (x + x[::-1]) / 2 if ctx.training else x


class CumulativeSum(L.Layer):
    mixes_time_steps = True

    def forward(self, ctx, x):
        return x.cumsum(axis=1)


def build_sequence_graph(*layers):
    return build_test_graph({"input": [4, 4], "layers": list(layers)})


@pytest.mark.parametrize(
    ("layer", "is_independent_in_evaluation", "is_independent_in_training", "supports_sharding"),
    [
        ({"dense": 2}, True, True, True),
        ("batchnorm", True, False, True),
        (TrainingMixup(), True, False, False),
        (SubtractBatchMean(), False, False, False),
        ({"softmax": {"axis": 0}}, False, False, False),
        ("reduction", False, False, False),
        ({"transpose": [1, 0, 2]}, False, False, False),
    ],
)
def test_sample_independence_and_sharding_follow_traits(
    layer, is_independent_in_evaluation, is_independent_in_training, supports_sharding
):
    graph = build_sequence_graph(layer)
    assert graph.has_independent_samples(graph.outputs) == is_independent_in_evaluation
    assert graph.has_independent_samples(graph.outputs, training=True) == is_independent_in_training
    assert graph.supports_sharding(graph.outputs) == supports_sharding


def test_sample_independence_ignores_layers_after_targets():
    graph = build_sequence_graph({"relu": {"name": "features"}}, SubtractBatchMean())
    assert graph.has_independent_samples([graph.get_value("features")])


def test_unbatched_model_has_no_independent_samples():
    graph = build_test_graph({"batched": False, "input": [4, 4], "layers": ["relu"]})
    assert not graph.has_independent_samples(graph.outputs)


def test_predict_uses_one_batch_for_user_layer_that_mixes_samples(rng):
    x = rng.standard_normal((10, 3))
    model = mlcli.Sequential([SubtractBatchMean()], device="numpy")
    assert_close(model.predict(x, batch_size=4), x - x.mean(axis=0))


def test_causal_softmax_over_rows_of_samples_is_independent_of_batch_size(rng):
    x = rng.standard_normal((6, 6))
    model = mlcli.Sequential([{"softmax": {"causal": True}}], device="numpy")
    assert_close(model.predict(x, batch_size=2), model.predict(x, batch_size=6))


def test_batch_statistics_are_found_inside_containers():
    assert build_sequence_graph({"residual": ["batchnorm"]}).uses_batch_statistics()
    assert not build_sequence_graph({"residual": ["layernorm"]}).uses_batch_statistics()


@pytest.mark.parametrize(
    ("layers", "expected"),
    [
        ([{"dense": 2}, "layernorm"], True),
        ([{"lstm": 2}, {"gru": 2}], True),
        (["positions", {"lstm": 2}], False),
        (["split", "matmul"], False),
        ([{"reshape": [1, 4, 4]}, {"conv2d": 2}], False),
        ([{"lstm": 2}, CumulativeSum()], False),
        ([{"reshape": [1, 4, 4]}, {"avgpool2d": {"kernel": 3, "stride": 1, "padding": 1}}], False),
        ([{"dense": 2}, {"transpose": [2, 1]}, {"dense": 4}, {"transpose": [2, 1]}], False),
    ],
)
def test_incremental_decoding_requires_state_for_every_time_dependency(layers, expected):
    graph = build_sequence_graph(*layers)
    assert graph.supports_incremental_decoding(graph.outputs) == expected


def test_vocabulary_sizes_propagate_smallest_size_to_token_inputs():
    layers = [
        {"flatten": {"from": "tokens", "name": "flat"}},
        {"embedding": {"dim": 2, "vocab": 9}},
        {"embedding": {"dim": 2, "vocab": 5, "from": "tokens"}},
        {"dense": {"units": 2, "from": "features"}},
    ]
    graph = build_test_graph({"inputs": {"tokens": [3], "features": [3]}, "layers": layers})
    assert graph.find_vocabulary_sizes() == {graph.inputs["tokens"]: 5, graph.get_value("flat"): 9}
