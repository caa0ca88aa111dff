import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlcli.config.loading import get_shipped_configs
from mlcli.config.yaml import read_yaml_file
from mlcli.inspection.schema import build_config_schema
from mlcli.runs.config import read_config
from tests.strategies import CASES


@pytest.fixture(scope="module")
def validator():
    schema = build_config_schema()
    jsonschema.Draft7Validator.check_schema(schema)
    return jsonschema.Draft7Validator(schema)


def test_definition_names_are_stable(validator):
    """The names of the families derive from class names, so renaming a class must not change them unnoticed."""
    family_names = ["layer", "initializer", "optimizer", "schedule", "loss"]
    assert list(validator.schema["definitions"]) == [*family_names, "argument", "layers", "losses"]


@pytest.mark.parametrize("name", get_shipped_configs())
def test_shipped_config_is_valid_before_and_after_resolving(name, validator):
    assert list(validator.iter_errors(read_yaml_file(get_shipped_configs()[name]))) == []
    assert list(validator.iter_errors(read_config(name).to_resolved_config())) == []


@given(st.one_of(*CASES.values()))
def test_random_layer_is_valid(validator, model):
    ((kind, fields),) = model["layers"][0].items()
    explicit_fields = {name: value for name, value in fields.items() if value is not None}
    assert validator.is_valid({"model": model | {"layers": [{kind: explicit_fields}]}})


@pytest.mark.parametrize(
    "config",
    [
        {"model": {"layers": [{"conv2d": {"filtres": 3}}]}},
        {"model": {"layers": [{"residual": [{"dropout": "much"}]}]}},
        {"train": {"optimizer": "adma"}},
        {"train": {"epochs": 0}},
    ],
)
def test_invalid_config_is_rejected(config, validator):
    assert not validator.is_valid(config)
