"""Every layer against PyTorch in float64, on every device."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlcli import Model
from mlcli.inspection.random_inputs import create_random_inputs
from tests.helpers import as_tuple, assert_close
from tests.strategies import CASES, build_test_graph, randomize_weights

torch = pytest.importorskip("torch")

from tests.torch_reference import LAYER_FUNCTIONS, TorchReference  # noqa: E402

KINDS_RANDOM_IN_TRAINING = ("dropout", "stochasticpool2d")


def assert_matches_pytorch(config, device, batch_size=3, check_training=True):
    """Compare the outputs in evaluation and, with `check_training`, outputs, gradients and statistics in training."""
    rng = np.random.default_rng(0)
    graph = build_test_graph(config)
    model = Model.from_config(config, device=device, threads=2)
    model.load_state_dict(randomize_weights(model.state_dict(), rng))
    reference = TorchReference(graph, model.state_dict(), torch.float64)
    inputs = create_random_inputs(graph, list(graph.inputs.values()), batch_size, rng)
    if not check_training:
        inputs = [np.abs(x) for x in inputs]  # stochastic pooling requires non-negative inputs
    input_tensors = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in inputs]

    def compare_outputs(training):
        expected_outputs = reference.build_forward(graph.outputs, training)(*input_tensors)
        actual_outputs = as_tuple(model.forward(*inputs, training=training))
        for actual, expected in zip(actual_outputs, expected_outputs, strict=True):
            assert_close(actual, expected.detach())
        return expected_outputs

    compare_outputs(training=False)
    if not check_training:
        return
    output_tensors = compare_outputs(training=True)

    output_gradients = [rng.standard_normal(y.shape) for y in output_tensors]
    loss = sum((y * torch.tensor(dy)).sum() for y, dy in zip(output_tensors, output_gradients, strict=True))
    loss.backward()
    for dx, x in zip(model.backward(*output_gradients), input_tensors, strict=True):
        assert_close(dx, torch.zeros_like(x) if x.grad is None else x.grad)
    for name, gradient in model.gradients().items():
        assert_close(gradient, reference.weights[name].grad)
    for name, value in model.state_dict().items():
        assert_close(value, reference.weights[name].detach())


@pytest.mark.parametrize("kind", LAYER_FUNCTIONS)
@given(data=st.data())
def test_layer_matches_pytorch(kind, device, data):
    config = data.draw(CASES[kind])
    batch_size = data.draw(st.integers(2, 5))
    assert_matches_pytorch(config, device, batch_size, check_training=kind not in KINDS_RANDOM_IN_TRAINING)


def test_strided_dilated_convolution_matches_pytorch(device):
    layer = {"conv2d": {"filters": 5, "kernel": 3, "stride": 2, "dilation": 2}}
    assert_matches_pytorch({"input": [3, 10, 10], "layers": [layer]}, device)


@pytest.mark.parametrize("is_learned", [False, True])
@pytest.mark.parametrize(("start_axis", "stop_axis"), [(0, 0), *itertools.combinations(range(5), 2)])
def test_scale_matches_pytorch_for_every_factor_shape(start_axis, stop_axis, is_learned, device):
    shape = [2, 3, 4, 5]
    inputs = {"x": shape}
    if not is_learned:
        inputs["factor"] = shape[start_axis:stop_axis]
    layer = {"scale": {"axis": start_axis, "num_axes": stop_axis - start_axis, "bias": True}}
    assert_matches_pytorch({"batched": False, "inputs": inputs, "layers": [layer]}, device)


@pytest.mark.parametrize(("a_shape", "b_shape"), [([4, 5], [5, 6]), ([2, 3, 4, 5], [5, 6]), ([4, 5], [3, 5, 6])])
def test_unbatched_matmul_matches_pytorch(a_shape, b_shape, device):
    assert_matches_pytorch({"batched": False, "inputs": {"a": a_shape, "b": b_shape}, "layers": ["matmul"]}, device)


@pytest.mark.parametrize("kind", ["lstm", "gru"])
@pytest.mark.parametrize(
    ("step_count", "batch_size", "units"),
    [(1, 3, 9), (2, 3, 9), (3, 3, 9), (20, 13, 40), (4, 2, 200)],  # the last two use several threads
)
def test_recurrent_layers_match_pytorch_for_every_length(kind, step_count, batch_size, units, device):
    layers = [
        {kind: {"units": units, "reverse": True}},
        {kind: {"units": units}},
        {kind: {"units": units, "reverse": step_count % 2 == 0, "sequences": False}},
    ]
    assert_matches_pytorch({"input": [step_count, 5], "layers": layers}, device, batch_size)


@pytest.mark.parametrize("kind", ["lstm", "gru"])
@pytest.mark.parametrize("batch_size", [1, 8])
def test_long_sequence_matches_pytorch(kind, batch_size):
    assert_matches_pytorch({"input": [3000, 5], "layers": [{kind: 9}]}, "cpu", batch_size)


def test_tied_weight_receives_sum_of_gradients(device):
    layers = [
        {"embedding": {"dim": 8, "vocab": 11, "name": "words"}},
        {"lstm": 8},
        {"dense": {"units": 11, "tie": "words"}},
    ]
    assert_matches_pytorch({"input": [5], "layers": layers}, device)


@pytest.mark.parametrize("activation", [[], ["tanh"], ["silu"]])
@pytest.mark.parametrize("norm", [[], ["batchnorm"]])
@pytest.mark.parametrize("has_shortcut", [False, True])
@pytest.mark.parametrize("groups", [1, 16])
def test_fused_convolution_chain_matches_pytorch(groups, has_shortcut, norm, activation):
    layers = [{"conv2d": {"filters": 16, "groups": groups, "padding": 1, "bias": not norm}}, *norm]
    if has_shortcut:
        layers = [{"residual": layers}]
    assert_matches_pytorch({"input": [16, 5, 7], "layers": layers + activation}, "cpu")


@pytest.mark.parametrize("batch_size", [1, 9])
def test_images_larger_than_cache_match_pytorch(batch_size, device):
    layers = [
        {"conv2d": {"filters": 24, "padding": 1, "activation": "tanh"}},
        {"conv2d": {"filters": 32, "padding": 1}},
        {"avgpool2d": 2},
        {"conv2d": {"filters": 70, "kernel": 5, "stride": 2, "padding": "same"}},
    ]
    assert_matches_pytorch({"input": [3, 67, 70], "layers": layers}, device, batch_size)
