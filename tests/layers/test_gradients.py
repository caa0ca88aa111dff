"""Every layer through the gradient checker, which also compares the fused CPU kernels with NumPy in float64."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlcli.backends import open_backend
from mlcli.config.registry import is_built_in
from mlcli.inspection.gradcheck import check_gradients
from mlcli.layers import Layer
from tests.strategies import CASES, build_test_graph, nested_models

CONTAINER_KINDS = {"sequential", "residual", "parallel"}


def assert_gradient_checks_pass(config):
    checks = list(check_gradients(build_test_graph(config), open_backend("cpu", 2), 3))
    assert len(checks) >= 3  # a layer, the whole model and the fused kernels
    assert [check for check in checks if not check.passed] == []


def test_every_built_in_layer_has_a_strategy():
    built_in_kinds = {kind for kind, layer_class in Layer.registry.items() if is_built_in(layer_class)}
    assert built_in_kinds == CASES.keys() | CONTAINER_KINDS


@pytest.mark.parametrize("kind", CASES)
@settings(max_examples=settings.default.max_examples // 2)
@given(data=st.data())
def test_layer_passes_gradient_check(kind, data):
    assert_gradient_checks_pass(data.draw(CASES[kind]))


@given(nested_models())
def test_nested_model_passes_gradient_check(config):
    assert_gradient_checks_pass(config)
