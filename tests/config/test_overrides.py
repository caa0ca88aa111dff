import pytest

from mlcli import InputError
from tests.config.helpers import MODEL_YAML, create_model_yaml


def test_overrides_set_layers_specs_and_top_level_keys(load_config):
    config = load_config(
        MODEL_YAML + "train: {optimizer: sgd}\n",
        "model.layers.head.units=5",
        "model.layers.conv2d_0.kernel=[1, 2]",
        "train.optimizer.momentum=0.5",
        "train.schedule={cosine: {warmup: 3}}",
        "name=2e5",
    )
    conv, _, head = config.model.layers
    assert conv.filters == 4
    assert conv.kernel == (1, 2)
    assert head.units == 5
    assert config.train.optimizer.momentum == 0.5
    assert config.train.schedule.warmup == 3
    assert config.name == "2e5"


def test_override_addresses_layers_in_containers_and_block_arguments(load_config):
    text = create_model_yaml("residual: {name: body, layers: [dropout: 0.1]}", "wide: 3")
    text += "  blocks: {wide: {args: {n: 1}, layers: [dense: $n]}}"
    body, wide = load_config(text, "model.layers.body.dropout_0.rate=0.3", "model.layers.wide_0.n=6").model.layers
    assert body.layers[0].rate == 0.3
    assert wide.layers[0].units == 6


def test_override_sets_field_of_block_that_is_a_bare_list(load_config):
    text = create_model_yaml("stage") + "  blocks: {stage: [relu]}"
    (stage,) = load_config(text, "model.layers.stage_0.repeat=2").model.layers
    assert stage.repeat == 2


def test_override_of_a_field_creates_the_default_spec(load_config):
    optimizer = load_config(MODEL_YAML, "train.optimizer.adam.eps=0.1").train.optimizer
    assert optimizer.kind == "adam"
    assert optimizer.eps == 0.1


@pytest.mark.parametrize(
    ("override", "expected_message"),
    [
        ("train.epoch=3", "Did you mean 'epochs'"),
        ("model.layers.haed.units=3", "Did you mean 'head'"),
        ("epochs=3", "train.epochs"),
        ("train.epochs", "KEY=VALUE"),
        ("train.epochs=many", "must be an integer"),
        ("model.input.0.x=1", "its parent is a scalar"),
        ("model.head.activation.slope=1", "Set 'activation' before"),
    ],
)
def test_error_quotes_the_invalid_override(override, expected_message, load_config):
    with pytest.raises(InputError) as error:
        load_config(MODEL_YAML, override)
    assert f"'{override}'" in str(error.value)
    assert expected_message in str(error.value)
