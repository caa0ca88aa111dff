"""Muon against `torch.optim.Muon`, and the choice of the parameters that it orthogonalizes."""

from unittest import mock

import numpy as np
import pytest

import mlcli
from tests.helpers import assert_close, make_digits

LR = 0.02
# Wide, square and tall matrices in both memory orders, and two of one shape.
LAYERS = [
    {"conv2d": {"filters": 6, "kernel": 2, "activation": "tanh"}},
    {"conv2d": {"filters": 20, "kernel": 1, "activation": "tanh"}},
    "flatten",
    {"dense": {"units": 5, "activation": "tanh"}},
    {"dense": {"units": 5, "activation": "tanh", "repeat": 2}},
    {"dense": {"units": 4, "name": "head"}},
]


def compare_with_pytorch(layers, fields, adamw_lr, device, tolerance):
    """Give PyTorch's optimizers the model's gradients, and compare the total change of each parameter."""
    torch = pytest.importorskip("torch")
    rng = np.random.default_rng(0)
    model = mlcli.Sequential(layers, input=(2, 3, 3), device=device, threads=1).compile({"muon": fields}, "mse")
    initial = model.state_dict()
    tensors = {name: torch.tensor(weight.reshape(len(weight), -1)) for name, weight in initial.items()}
    hidden_names = [name for name in tensors if name.endswith("weight") and name != "head.weight"]
    torch_fields = {name: value for name, value in fields.items() if name != "adamw_lr_scale"}
    muon = torch.optim.Muon([tensors[name] for name in hidden_names], lr=LR, **torch_fields)
    other_tensors = [tensor for name, tensor in tensors.items() if name not in hidden_names]
    adamw = torch.optim.AdamW(other_tensors, lr=adamw_lr, weight_decay=muon.defaults["weight_decay"])
    for _ in range(4):
        x = rng.standard_normal((64, 2, 3, 3))
        model.train_step(x, rng.standard_normal(model.predict(x).shape))
        for name, gradient in model.gradients().items():
            tensors[name].grad = torch.tensor(gradient.reshape(len(gradient), -1))
        muon.step()
        adamw.step()
    for name, weight in model.state_dict().items():
        expected = tensors[name].numpy().reshape(weight.shape)
        assert np.linalg.norm(weight - expected) < tolerance * np.linalg.norm(expected - initial[name]), name


def test_muon_matches_pytorch_within_bfloat16_rounding():
    """The gradient has full rank, because the iteration would amplify rounding errors in its null space."""
    layers = ["flatten", {"dense": 8}, {"dense": {"units": 32, "name": "head"}}]
    compare_with_pytorch(layers, {}, 0.003, "numpy", tolerance=0.05)


@pytest.mark.parametrize(
    ("fields", "adamw_lr"),
    [
        ({}, 0.003),
        ({"nesterov": False, "momentum": 0.5, "weight_decay": 0, "adamw_lr_scale": 0.5}, 0.01),
        ({"adjust_lr_fn": "match_rms_adamw", "ns_steps": 7, "ns_coefficients": (2, -1.5, 0.5)}, LR),
    ],
)
def test_muon_matches_pytorch_iterating_in_float64(fields, adamw_lr, device):
    torch = pytest.importorskip("torch")
    with mock.patch.object(torch, "bfloat16", torch.float64):
        compare_with_pytorch(LAYERS, fields, adamw_lr, device, tolerance=1e-3)


def list_matrix_names(layers, shape, **options):
    trainer = mlcli.Sequential(layers, input=shape, device="numpy").compile("muon", **options).trainer
    return sorted(name for group in trainer.parameter_groups for name in group.matrix_names)


def test_embeddings_output_layers_and_tied_weights_are_not_orthogonalized():
    layers = [
        {"embedding": {"vocab": 7, "dim": 4, "name": "table"}},
        "positions",
        {"dense": {"units": 7, "tie": "table"}},
        {"lstm": 4},
        {"dense": {"units": 1, "name": "vector"}},
        {"dense": {"units": 7, "name": "head"}},
        "layernorm",
    ]
    assert list_matrix_names(layers, (3,)) == ["lstm_0.weight_hh", "lstm_0.weight_ih"]


def test_group_that_names_muon_orthogonalizes_an_output_layer():
    groups = [{"parameters": "dense_0", "optimizer": "muon"}]
    assert list_matrix_names([{"dense": 3}], (4,)) == []
    assert list_matrix_names([{"dense": 3}], (4,), groups=groups) == ["dense_0.weight"]


def test_equal_shaped_matrices_share_their_products():
    def count_products(hidden_count):
        layers = [{"dense": {"units": 4, "repeat": hidden_count}}, {"dense": 2}]
        model = mlcli.Sequential(layers, input=(4,), device="numpy").compile("muon")
        with mock.patch.object(model.ops, "matmul", wraps=model.ops.matmul) as matmul:
            model.trainer.config.optimizer.step(model.ops, model.trainer.parameter_groups)
        return matmul.call_count

    assert count_products(6) == count_products(2) == 15


def test_zero_gradient_only_decays_the_weights(device, rng):
    layers = [{"dense": 4}, {"dense": {"units": 2, "init": {"constant": 0}}}]
    model = mlcli.Sequential(layers, input=(9,), device=device, threads=1).compile("muon")
    expected = model.state_dict()["dense_0.weight"] * (1 - LR * 0.1)
    model.train_step(rng.standard_normal((8, 9)), rng.integers(0, 2, 8))
    assert_close(model.state_dict()["dense_0.weight"], expected, 1e-6)


def test_muon_alone_trains_a_model():
    images, labels = make_digits(96)
    x = images[:, None] / 255
    layers = [{"conv2d": {"filters": 4, "kernel": 3}}, "flatten", {"dense": 3}]
    model = mlcli.Sequential(layers, device="numpy").compile("muon")
    model.fit(x, labels, batch_size=16, epochs=4)
    assert model.evaluate(x, labels)["accuracy"] == 1
