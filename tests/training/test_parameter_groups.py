"""`train.groups`."""

import jsonschema
import numpy as np
import pytest

import mlcli
from mlcli import InputError
from mlcli.inspection.schema import build_config_schema
from mlcli.runs.config import read_config
from tests.helpers import assert_close

LAYERS = [{"dense": {"units": 5, "activation": "tanh"}}, {"dense": 5}, {"dense": {"units": 3, "name": "head"}}]
GROUPS = [
    {"parameters": "dense_*.bias", "lr_scale": 3, "weight_decay": 0},
    {"parameters": "dense_0.weight", "optimizer": {"adamw": {"betas": [0.5, 0.9]}}, "lr": 0.02},
    {"parameters": ["head"], "optimizer": "rmsprop"},
]


def test_groups_match_pytorch_under_a_schedule(device, rng):
    torch = pytest.importorskip("torch")
    model = mlcli.Sequential(LAYERS, input=(4,), device=device, threads=1)
    model.compile({"sgd": {"momentum": 0.9, "weight_decay": 0.1}}, lr=0.05, groups=GROUPS)
    tensors = {name: torch.tensor(weight) for name, weight in model.state_dict().items()}
    bias_group = {"params": [tensors["dense_0.bias"], tensors["dense_1.bias"]], "lr": 0.15, "weight_decay": 0}
    optimizers = [
        torch.optim.SGD([{"params": [tensors["dense_1.weight"]]}, bias_group], 0.05, momentum=0.9, weight_decay=0.1),
        torch.optim.AdamW([tensors["dense_0.weight"]], 0.02, betas=(0.5, 0.9)),
        torch.optim.RMSprop([tensors["head.weight"], tensors["head.bias"]]),
    ]
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5) for optimizer in optimizers]
    for step in range(4):
        model.trainer.step([rng.standard_normal((8, 4)), rng.integers(0, 3, 8)], 0.05 * 0.5**step)
        for name, gradient in model.gradients().items():
            tensors[name].grad = torch.tensor(gradient)
        for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
            optimizer.step()
            scheduler.step()
    for name, weight in model.state_dict().items():
        assert_close(weight, tensors[name], 1e-5)


def test_frozen_parameters_of_a_group_stay_frozen(rng):
    model = mlcli.Sequential(LAYERS, input=(4,), device="numpy").compile(groups=GROUPS, freeze=["dense_*"])
    before = model.state_dict()
    model.train_step(rng.standard_normal((8, 4)), rng.integers(0, 3, 8))
    changed_names = [name for name, weight in model.state_dict().items() if not np.array_equal(weight, before[name])]
    assert changed_names == ["head.weight", "head.bias"]


@pytest.mark.parametrize(
    ("group", "message"),
    [
        ("{parameters: haed, lr: 1}", "No layer with parameters is named 'haed'.*head"),
        ("{parameters: '*.gain'}", r"named '\*.gain'"),
        ("{parameters: '*.bias', lr: 1}", r"conv2d_0.bias is in two groups: \[conv2d_0\] and \[\*.bias\]"),
        ("{parameters: head, lr: 1, lr_scale: 2}", "lr=1 conflicts with lr_scale=2"),
        ("{parameters: head, lr: 1, optimizer: {sgd: {lr: 2}}}", "conflicts with the optimizer's lr=2"),
        ("{parameters: head, optimizer: adma}", "Unknown optimizer 'adma'"),
        ("{parameters: head, decay: 1}", "no field 'decay'"),
        ("{parameters: []}", "at least one"),
        ("{lr: 1}", "requires the field 'parameters'"),
        ("head", "must be a mapping"),
    ],
)
def test_invalid_group_is_rejected_with_its_line(group, message, workspace):
    text = f"extends: small.yaml\ntrain:\n  groups:\n    - {{parameters: conv2d_0}}\n    - {group}\n"
    (workspace / "groups.yaml").write_text(text)
    with pytest.raises(InputError, match=message) as error:
        mlcli.train("groups.yaml", run="run", device="numpy")
    assert "groups.yaml, line 5" in str(error.value)
    assert not (workspace / "run").exists()


def test_own_rate_of_a_group_needs_a_base_rate_above_zero():
    with pytest.raises(InputError, match="lr=0 cannot be combined"):
        mlcli.Sequential(LAYERS).compile(lr=0, groups=GROUPS)


def test_override_addresses_a_group_by_index_and_the_result_fits_the_schema(workspace):
    overrides = ["train.groups=[{parameters: head, optimizer: muon}]", "train.groups.0.lr=0.5"]
    config = read_config("small.yaml", overrides)
    assert config.train.groups[0].compute_lr_scale(config.train.base_lr) == 25
    validator = jsonschema.Draft7Validator(build_config_schema())
    assert list(validator.iter_errors(config.to_resolved_config())) == []
    assert not validator.is_valid({"train": {"groups": [{"parameters": "head", "decay": 1}]}})
