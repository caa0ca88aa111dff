"""The `Layer` base class: constructors, user-defined layers and traits."""

from typing import ClassVar

import numpy as np
import pytest

from mlcli import InputError, Model
from mlcli import layers as L
from mlcli.backends import open_backend
from mlcli.config.registry import is_built_in
from mlcli.inspection.gradcheck import check_gradients
from tests.config.helpers import isolate_registry
from tests.helpers import assert_close
from tests.strategies import build_test_graph


class Sine(L.Layer):
    """y = amplitude · sin(frequency · x), in plain NumPy."""

    kind: ClassVar = "sine"
    positional: ClassVar = ("frequency",)
    frequency: float = 1.0

    def parameters(self, x):
        return {"amplitude": L.Parameter(x[1:], L.initializers.ONES)}

    def forward(self, ctx, x):
        ctx.save(x)
        return ctx.params["amplitude"] * np.sin(self.frequency * x)

    def backward(self, ctx, dy):
        (x,) = ctx.saved
        ctx.grads["amplitude"][...] = (dy * np.sin(self.frequency * x)).sum(axis=0)
        return dy * ctx.params["amplitude"] * self.frequency * np.cos(self.frequency * x)


class SineWithWrongGradient(Sine):
    kind: ClassVar = "wrong_sine"

    def backward(self, ctx, dy):
        return 1.001 * super().backward(ctx, dy)


class Arctan(L.Activation):
    kind: ClassVar = "arctan"

    def compute_output(self, x):
        return np.arctan(x)

    def compute_gradient(self, y, dy):
        return dy * np.cos(y) ** 2


def test_constructor_suggests_field_for_misspelled_keyword():
    with pytest.raises(InputError, match="Did you mean 'kernel'"):
        L.Conv2D(3, kernal=3)


def test_constructor_validates_positional_argument():
    with pytest.raises(InputError, match="'rate' must be less than 1"):
        L.Dropout(1)


def test_user_layers_train_identically_on_cpu_and_numpy(rng):
    config = {
        "input": [4],
        "layers": [{"dense": {"units": 6, "activation": "arctan"}}, {"residual": [{"sine": 2}]}, {"dense": 1}],
    }
    cpu_model = Model.from_config(config, device="cpu").compile("sgd", "mse", lr=0.1)
    numpy_model = Model.from_config(config, device="numpy").compile("sgd", "mse", lr=0.1)
    batches = [(rng.standard_normal((8, 4)), rng.standard_normal(8)) for _ in range(5)]

    cpu_losses = [cpu_model.train_step(x, y) for x, y in batches]
    numpy_losses = [numpy_model.train_step(x, y) for x, y in batches]

    assert_close(cpu_losses, numpy_losses)
    assert "residual_0.sine_0.amplitude" in cpu_model.state_dict()
    assert all(check.passed for check in check_gradients(build_test_graph(config), open_backend("cpu")))


def test_gradient_checker_reports_layer_with_wrong_backward():
    graph = build_test_graph({"input": [40], "layers": [{"dense": 6}, "wrong_sine"]})
    failed_subjects = [check.subject for check in check_gradients(graph, None) if not check.passed]
    assert failed_subjects == ["wrong_sine_0", "whole model"]


def test_user_layer_and_block_shadow_built_in_kinds():
    with isolate_registry(L.Layer):

        class UserSiLU(L.Tanh):
            kind: ClassVar = "silu"

        graph = build_test_graph({"input": [2], "blocks": {"clip": ["relu"]}, "layers": ["silu", "clip"]})
    assert [type(node.layer) for node in graph.nodes] == [UserSiLU, L.ReLU]


def test_user_subclass_inherits_traits_except_recordable():
    assert L.Activation.recordable
    assert not Arctan.recordable
    assert Arctan.is_activation


RESHAPING_KINDS = {"flatten", "reshape", "split"}
VIEW_KINDS = RESHAPING_KINDS | {"crop", "slice", "transpose"}
POOLING_KINDS = {"avgpool2d", "globalavgpool", "globalmaxpool", "maxpool2d", "stochasticpool2d"}


@pytest.mark.parametrize(
    ("trait", "expected_kinds"),
    [
        ("mixes_samples", set()),
        ("uses_batch_statistics", {"batchnorm"}),
        ("mixes_time_steps", {"conv2d", "gru", "lstm", "matmul"}),
        ("carries_state", {"gru", "lstm", "positions"}),
        ("has_recordable_state", {"gru", "lstm"}),
        ("limits_sequence_length", {"positions"}),
        ("preserves_values", VIEW_KINDS | POOLING_KINDS | {"concat", "dropout", "pad", "tile"}),
        ("preserves_element_order", RESHAPING_KINDS),
        ("returns_views", VIEW_KINDS),
        (
            "is_activation",
            {"bnll", "clip", "elu", "gelu", "hardswish", "leaky_relu", "relu", "sigmoid", "silu", "tanh"},
        ),
        ("takes_token_ids", {"embedding"}),
        ("has_filters", {"conv2d", "dense"}),
        ("probability_function", {"sigmoid", "softmax"}),
    ],
)
def test_built_in_layers_declare_expected_traits(trait, expected_kinds):
    built_in_classes = [layer_class for layer_class in L.Layer.registry.values() if is_built_in(layer_class)]
    assert {layer_class.kind for layer_class in built_in_classes if getattr(layer_class, trait)} == expected_kinds


@pytest.mark.parametrize(
    ("layer", "expected_in_evaluation", "expected_in_training"),
    [
        (L.Dense(2), False, False),
        (L.BatchNorm(), False, True),
        (L.Softmax(), False, False),
        (L.Softmax(axis=0), True, True),
        (L.Softmax(axis=-2), True, True),
        (L.Reduction(axis=1), False, False),
        (L.Reduction(axis=0), True, True),
    ],
)
def test_sample_mixing_depends_on_fields_and_mode(layer, expected_in_evaluation, expected_in_training):
    input_shapes = [(8, 3)]
    assert layer.depends_on_other_samples(input_shapes, training=False) == expected_in_evaluation
    assert layer.depends_on_other_samples(input_shapes, training=True) == expected_in_training


@pytest.mark.parametrize(
    ("layer", "expected_axis"),
    [(L.Softmax(), 2), (L.Softmax(axis=1), 1), (L.Softmax(causal=True), None), (L.Sigmoid(), None)],
)
def test_only_unmasked_softmax_has_class_axis(layer, expected_axis):
    assert layer.get_class_axis((8, 3, 3)) == expected_axis
