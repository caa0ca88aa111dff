import numpy as np
import pytest

from mlcli import Model
from mlcli.graph.passes.batch_splitting import compute_max_batch_size
from tests.helpers import assert_close
from tests.strategies import build_test_graph


@pytest.mark.parametrize(
    ("image_size", "filters", "expected_size"), [(32, 16, 512), (32, 20, 256), (112, 32, 16), (1000, 64, 8)]
)
def test_max_batch_size_follows_largest_image(image_size, filters, expected_size):
    layers = [{"conv2d": {"filters": filters, "kernel": 1}}, "globalavgpool"]
    graph = build_test_graph({"input": [3, image_size, image_size], "layers": layers})
    assert compute_max_batch_size(graph) == expected_size


@pytest.mark.parametrize(("axis", "expected_batch_sizes"), [(1, [4, 3]), (0, [11])])
def test_prediction_is_split_only_if_samples_are_independent(axis, expected_batch_sizes, monkeypatch):
    model = Model.from_config({"input": [2, 3, 3], "layers": [{"softmax": {"axis": axis}}]})
    network = model.network
    network.max_batch_size = 4
    batch_sizes = []
    forward = network.forward

    def record_forward(targets, arrays, **options):
        batch_sizes.append(len(arrays[0]))
        return forward(targets, arrays, **options)

    monkeypatch.setattr(network, "forward", record_forward)
    x = np.random.default_rng(0).standard_normal((11, 2, 3, 3))
    assert_close(model.predict(x), np.exp(x) / np.exp(x).sum(axis, keepdims=True))
    assert batch_sizes == expected_batch_sizes  # a repeated size is replayed
