"""The documented limits on the size and depth of a config."""

import pytest

from mlcli import InputError, Model
from mlcli.config.yaml import dump_yaml


def create_nested_model(depth, container_kind="sequential"):
    children_field = "branches" if container_kind == "parallel" else "layers"
    layer = {"dense": 2}
    for _ in range(depth):
        layer = {container_kind: {children_field: [layer]}}
    return {"input": [2], "layers": [layer]}


@pytest.mark.parametrize("container_kind", ["sequential", "residual", "parallel"])
def test_maximum_container_depth_can_be_saved_and_trained(container_kind, load_config):
    config = load_config(dump_yaml({"data": {"source": "mnist"}, "model": create_nested_model(64, container_kind)}))
    model = Model(load_config(dump_yaml(config.to_resolved_config())).model).compile("sgd", "mse", lr=0.1)
    prefix = f"{container_kind}_0." * 64
    assert list(model.state_dict()) == [f"{prefix}dense_0.weight", f"{prefix}dense_0.bias"]
    first_loss = model.train_step([[1, 2]], [[0, 0]])
    second_loss = model.train_step([[1, 2]], [[0, 0]])
    assert second_loss < first_loss


def test_excessive_container_depth_is_rejected():
    with pytest.raises(InputError, match="more than 64 deep"):
        Model.from_config(create_nested_model(5000))


def test_excessive_yaml_depth_is_rejected(load_config):
    with pytest.raises(InputError, match="more than 270 levels"):
        load_config("model: " + "[" * 100_000)


def test_exponential_alias_expansion_is_rejected(load_config):
    doubling_lines = [f"a{index + 1}: &a{index + 1} [*a{index}, *a{index}]\n" for index in range(60)]
    with pytest.raises(InputError, match="500,000 values"):
        load_config("a0: &a0 [1, 1]\n" + "".join(doubling_lines))


def test_exponential_block_expansion_is_rejected():
    blocks = {f"b{index}": {"layers": [f"b{index + 1}"] * 9} for index in range(20)}
    blocks["b20"] = {"layers": ["relu"]}
    with pytest.raises(InputError, match="10,000 layers"):
        Model.from_config({"input": [2], "blocks": blocks, "layers": ["b0"]})


def test_parameters_that_exceed_memory_are_rejected():
    with pytest.raises(InputError, match=r"GB of memory.*dense_1\.weight"):
        Model.from_config({"input": [2], "layers": [{"dense": 10**7}, {"dense": 10**7}]})
