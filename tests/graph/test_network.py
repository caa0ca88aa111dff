import numpy as np
import pytest

from mlcli import InputError
from mlcli import layers as L
from mlcli.backends import open_backend
from mlcli.graph.network import Network
from tests.strategies import build_test_graph

CACHE_CAPACITY = 64


class DropsLastColumn(L.Layer):
    def forward(self, ctx, x):
        return x[:, :-1]


def create_network(input_shape, *layers):
    graph = build_test_graph({"input": input_shape, "layers": list(layers)})
    return Network(graph, open_backend("numpy"), seed=0, fused=False)


def compute_outputs(network, batch_shape):
    return network.compute_values(network.graph.outputs, [np.zeros(batch_shape, np.float32)])


def test_cache_is_keyed_by_task_and_shapes():
    network = create_network([2], "relu")
    cached_object = network.get_or_create_cached("task", [np.zeros(2)], object)
    assert network.get_or_create_cached("task", [np.ones(2)], object) is cached_object
    assert network.get_or_create_cached("task", [np.zeros(3)], object) is not cached_object
    assert network.get_or_create_cached("other task", [np.zeros(2)], object) is not cached_object
    network.clear_cache()
    assert network.get_or_create_cached("task", [np.zeros(2)], object) is not cached_object


def test_cache_evicts_least_recently_used_entry():
    network = create_network([2], "relu")
    cached_objects = [network.get_or_create_cached(task, [], object) for task in range(CACHE_CAPACITY)]
    network.get_or_create_cached(0, [], object)
    network.get_or_create_cached("new task", [], object)
    assert network.get_or_create_cached(0, [], object) is cached_objects[0]
    assert network.get_or_create_cached(1, [], object) is not cached_objects[1]


def test_image_size_may_differ_if_no_parameter_depends_on_it():
    network = create_network([1, 4, 6], {"conv2d": 2}, "globalavgpool", {"dense": 3})
    (y,) = compute_outputs(network, (5, 1, 9, 9))
    assert y.shape == (5, 3)


@pytest.mark.parametrize(
    ("batch_shape", "expected_message"),
    [
        ((2, 24), r"input must have the shape \(N, 1, 4, 6\), not \(2, 24\)"),
        ((2, 4, 6, 1), r"Images are \(N, C, H, W\)"),
        ((0, 1, 4, 6), "input must have the shape"),
        ((2, 1, 6, 4), r"flatten_0: the layer was built for inputs of \(N, 1, 4, 6\), not \(N, 1, 6, 4\)"),
        ((2, 1, 5, 5), r"dense_0: the layer was built for inputs of \(N, 24\), not \(N, 25\)"),
    ],
)
def test_incompatible_input_shape_raises_input_error(batch_shape, expected_message):
    network = create_network([1, 4, 6], "flatten", {"dense": 3})
    with pytest.raises(InputError, match=expected_message):
        compute_outputs(network, batch_shape)


def test_missing_parameters_error_counts_the_unlisted_names():
    network = create_network([2], {"dense": {"units": 2, "repeat": 6}})
    with pytest.raises(InputError, match=r"dense_0\.4\.bias and 2 more\.$"):
        network.store.load_arrays({})


def test_output_that_contradicts_output_shape_raises_input_error():
    network = create_network([3], DropsLastColumn())
    with pytest.raises(InputError, match=r"forward returned the shapes \[\(2, 2\)\]; expected \[\(N, 3\)\]"):
        compute_outputs(network, (2, 3))
