"""Optimizers, losses and schedules must agree with PyTorch's."""

import numpy as np
import pytest

from mlcli import Model
from mlcli.training.schedules import Schedule
from tests.helpers import assert_close
from tests.strategies import build_test_graph

torch = pytest.importorskip("torch")

from tests.torch_reference import TorchReference  # noqa: E402

MLP = {"input": [6], "layers": [{"dense": {"units": 9, "activation": "tanh"}}, {"dense": 4}]}
BATCH_SIZE = 7
STEP_COUNT = 20


def assert_training_matches_pytorch(config, device, draw_labels, **compile_options):
    """Train on random batches, and compare each step's loss and the final weights."""
    rng = np.random.default_rng(0)
    model = Model.from_config(config, device=device).compile(**compile_options)
    reference = TorchReference(build_test_graph(config), model.state_dict(), torch.float64)
    run_reference_step = reference.build_train_step(model.trainer.config)
    for _ in range(STEP_COUNT):
        x = rng.random((BATCH_SIZE, *config["input"]))
        y = draw_labels(rng)
        assert_close(model.train_step(x, y), run_reference_step(torch.tensor(x), torch.tensor(y)))
    for name, weight in model.state_dict().items():
        assert_close(weight, reference.weights[name].detach())


def create_class_sampler(*shape):
    return lambda rng: rng.integers(0, 4, (BATCH_SIZE, *shape))


def create_float_sampler(*shape):
    return lambda rng: rng.random((BATCH_SIZE, *shape))


@pytest.mark.parametrize("weight_decay", [0, 0.1])
@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("sgd", {}),
        ("sgd", {"momentum": 0.9}),
        ("sgd", {"momentum": 0.9, "nesterov": True}),
        ("adam", {}),
        ("adam", {"betas": [0.5, 0.9], "eps": 1e-3}),
        ("adamw", {}),
        ("rmsprop", {}),
        ("rmsprop", {"momentum": 0.5, "alpha": 0.9}),
        ("adagrad", {}),
    ],
)
def test_optimizer_matches_pytorch(kind, fields, weight_decay, device):
    optimizer = {kind: fields | {"weight_decay": weight_decay}}
    assert_training_matches_pytorch(MLP, device, create_class_sampler(), optimizer=optimizer, lr=0.02)


def test_gradient_clipping_matches_pytorch(device):
    assert_training_matches_pytorch(MLP, device, create_class_sampler(), optimizer="sgd", lr=0.5, clip_norm=0.4)


@pytest.mark.parametrize(
    ("loss", "last_layers", "draw_labels"),
    [
        ("cross_entropy", ["softmax"], create_class_sampler()),
        ("sparse_categorical_crossentropy", [], create_class_sampler()),
        ({"cross_entropy": {"label_smoothing": 0.2, "weight": 3}}, [], create_class_sampler()),
        ("cross_entropy", [{"reshape": [2, 2]}, {"dense": 4}], create_class_sampler(2)),
        (
            "cross_entropy",
            [{"reshape": [1, 2, 2]}, {"conv2d": {"filters": 4, "kernel": 1, "activation": "softmax"}}],
            create_class_sampler(2, 2),
        ),
        ("bce", [], create_float_sampler(4)),
        ("bce", [{"dense": {"units": 1, "activation": "sigmoid"}}], create_float_sampler()),
        ("mse", [], create_float_sampler(4)),
        ("mse", [{"dense": 1}], create_float_sampler()),
        ("mae", [], create_float_sampler(4)),
        ("identity", [{"reduction": "sumsq"}], create_float_sampler()),
    ],
)
def test_loss_matches_pytorch(loss, last_layers, draw_labels, device):
    config = MLP | {"layers": MLP["layers"] + last_layers}
    assert_training_matches_pytorch(config, device, draw_labels, optimizer="sgd", lr=0.05, loss=loss)


def test_several_losses_on_sliced_labels_match_pytorch(device):
    layers = [
        {"dense": {"units": 5, "name": "code"}},
        {"dense": {"units": 6, "name": "decoded"}},
        {"dense": {"units": 4, "from": "code", "name": "first", "activation": "softmax"}},
        {"dense": {"units": 4, "from": "code", "name": "second"}},
        {"slice": {"from": "label", "outputs": ["first_label", "second_label"]}},
    ]
    losses = [
        {"mse": {"output": "decoded", "target": "input", "weight": 0.5}},
        {"cross_entropy": {"target": "first_label"}},
        {"cross_entropy": {"output": "second", "target": "second_label"}},
    ]
    config = {"input": [6], "label": [2], "layers": layers, "outputs": ["first", "second"]}
    assert_training_matches_pytorch(config, device, create_class_sampler(2), optimizer="sgd", lr=0.1, loss=losses)


@pytest.mark.parametrize(
    ("spec", "scheduler_name", "scheduler_arguments", "steps_per_scheduler_step"),
    [
        ({"step": {"every": 2, "gamma": 0.5}}, "StepLR", (2, 0.5), 5),
        ("exponential", "ExponentialLR", (0.9,), 5),
        ({"poly": {"power": 2}}, "PolynomialLR", (50, 2), 1),
        ({"cosine": {"final": 0.1}}, "CosineAnnealingLR", (50, 0.1), 1),
        ("one_cycle", "OneCycleLR", (1, 50), 1),
    ],
)
def test_schedule_matches_pytorch(spec, scheduler_name, scheduler_arguments, steps_per_scheduler_step):
    total_steps = 50
    steps_per_epoch = 5
    schedule = Schedule.from_spec(spec)
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1)
    scheduler = getattr(torch.optim.lr_scheduler, scheduler_name)(optimizer, *scheduler_arguments)
    for step in range(total_steps):
        expected = scheduler.get_last_lr()[0]
        assert schedule.compute_factor(step, total_steps, steps_per_epoch) == pytest.approx(expected, abs=1e-9)
        optimizer.step()
        if (step + 1) % steps_per_scheduler_step == 0:
            scheduler.step()
