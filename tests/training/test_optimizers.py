"""The optimizer interface. The built-in optimizers are checked in test_against_pytorch.py."""

from typing import ClassVar
from unittest import mock

import numpy as np
import pytest
from safetensors.numpy import load_file

import mlcli
from mlcli.training.optimizers import Optimizer
from tests.helpers import assert_close

LR = 0.02
LAYERS = [{"conv2d": {"filters": 3, "kernel": 2, "activation": "tanh"}}, "flatten", {"dense": 4}]


class Lion(Optimizer):
    """An elementwise optimizer."""

    def get_slot_names(self):
        return ("momentum",)

    def compute_update(self, weight, gradient, slots, scalars, weight_decay):
        (momentum,) = slots
        (lr,) = scalars
        direction = np.sign(0.9 * momentum + 0.1 * gradient) + weight_decay * weight
        return weight - lr * direction, 0.99 * momentum + 0.01 * gradient


class Muon(Lion):
    """An optimizer that needs shapes and matrix products. Vectors fall back on the elementwise update."""

    def step(self, ops, groups):
        for group in groups:
            for views in group.parameters.values():
                if views.weight.ndim == 1:
                    self.apply_update(ops, group, views)
                else:
                    self.update_matrix(ops, group, views)

    def update_matrix(self, ops, group, views):
        (momentum,) = views.slots
        ops.map(lambda momentum, gradient: 0.95 * momentum + gradient, momentum, views.gradient, out=momentum)
        x = ops.reshape(momentum, (len(momentum), -1))
        squared_norm = ops.reduce("add", np.square, x, axes=[0, 1])
        x = ops.map(lambda x, squared_norm: x / np.sqrt(squared_norm), x, squared_norm)
        for _ in range(3):  # Newton-Schulz iterations
            x = ops.map(lambda x, cubed: 1.5 * x - 0.5 * cubed, x, ops.matmul(ops.matmul(x, x.T), x))

        def update(weight, direction, lr):
            return weight - lr * (direction + group.weight_decay * weight)

        ops.map(update, views.weight, ops.reshape(x, momentum.shape), group.step_scalars, out=views.weight)


def compute_lion_update(gradient, momentum):
    return np.sign(0.9 * momentum + 0.1 * gradient), 0.99 * momentum + 0.01 * gradient


def compute_muon_update(gradient, momentum):
    if gradient.ndim == 1:
        return compute_lion_update(gradient, momentum)
    momentum = 0.95 * momentum + gradient
    x = momentum.reshape(len(momentum), -1) / np.linalg.norm(momentum)
    for _ in range(3):
        x = 1.5 * x - 0.5 * x @ x.T @ x
    return x.reshape(gradient.shape), momentum


def create_model(optimizer, device, **options):
    return mlcli.Sequential(LAYERS, input=(2, 3, 3), device=device).compile(optimizer, lr=LR, **options)


def create_batch(rng):
    return rng.standard_normal((6, 2, 3, 3)), rng.integers(0, 4, 6)


@pytest.mark.parametrize(
    ("optimizer_class", "compute_update"), [(Lion, compute_lion_update), (Muon, compute_muon_update)]
)
def test_custom_optimizer_matches_its_numpy_reference(optimizer_class, compute_update, device, rng):
    model = create_model(optimizer_class(weight_decay=0.1), device)
    expected = model.state_dict()
    momenta = dict.fromkeys(expected, 0.0)
    for _ in range(4):  # one capture and three replays
        model.train_step(*create_batch(rng))
        for name, gradient in model.gradients().items():
            direction, momenta[name] = compute_update(gradient, momenta[name])
            expected[name] = expected[name] - LR * (direction + 0.1 * expected[name])
    for name, weight in model.state_dict().items():
        assert_close(weight, expected[name], 1e-5)


@pytest.mark.parametrize("optimizer_class", [Lion, Muon])
def test_frozen_parameters_are_in_no_group(optimizer_class, device, rng):
    model = create_model(optimizer_class(weight_decay=0.1), device, freeze="conv2d_0")
    before = model.state_dict()
    model.train_step(*create_batch(rng))
    changed_names = [name for name, weight in model.state_dict().items() if (weight != before[name]).any()]
    assert changed_names == ["dense_0.weight", "dense_0.bias"]


def test_each_group_has_its_own_learning_rate_and_weight_decay(device, rng):
    model = create_model({"sgd": {"weight_decay": 0.5}}, device)
    trainer = model.trainer
    trainer.parameter_groups = [
        trainer.create_parameter_group(["conv2d_0.weight", "dense_0.weight"]),
        trainer.create_parameter_group(["conv2d_0.bias", "dense_0.bias"], lr_scale=3, weight_decay=0),
    ]
    for _ in range(2):
        before = model.state_dict()
        model.train_step(*create_batch(rng))
        for name, gradient in model.gradients().items():
            change = 3 * LR * gradient if name.endswith("bias") else LR * (gradient + 0.5 * before[name])
            assert_close(model.state_dict()[name], before[name] - change, 1e-6)


def test_registered_custom_optimizer_trains_and_resumes_from_a_config(workspace):
    with mock.patch.dict(Optimizer.registry):

        class RegisteredMuon(Muon):
            kind: ClassVar = "custom_muon"

        mlcli.train("small.yaml", ["train.optimizer=custom_muon", "train.epochs=2"], run="reference", device="numpy")
        mlcli.train("small.yaml", ["train.optimizer=custom_muon", "train.epochs=1"], run="resumed", device="numpy")
        mlcli.resume("resumed", ["train.epochs=2"])
    tensors = load_file("resumed/checkpoints/last.safetensors")
    assert "optimizer/momentum/head.weight" in tensors
    np.testing.assert_equal(tensors, load_file("reference/checkpoints/last.safetensors"))
