import numpy as np

import mlcli
from mlcli.inspection.gradcheck import check_gradients
from mlcli.inspection.random_inputs import build_graph_from_config
from mlcli.runs.config import read_config


def test_resnet_passes_despite_many_nondifferentiable_points():
    checks = list(check_gradients(build_graph_from_config(read_config("fashion-resnet")), backend=None))
    assert checks[-1].subject == "whole model"
    assert [check for check in checks if not check.passed] == []


def test_gradcheck_covers_each_layer_and_leaves_the_model_unchanged():
    model = mlcli.Model.from_config({"input": [3], "layers": [{"dense": 2}, "tanh"]}, device="numpy")
    original_state = model.state_dict()
    checks = mlcli.gradcheck(model)
    assert [check.subject for check in checks] == ["dense_0", "tanh_0", "whole model", "fused numpy kernels"]
    assert all(check.passed for check in checks)
    np.testing.assert_equal(model.state_dict(), original_state)
