import pytest

from mlcli.config.registry import is_built_in
from mlcli.training.losses import Loss
from mlcli.training.optimizers import Optimizer
from mlcli.training.schedules import Schedule


@pytest.mark.parametrize("family", [Optimizer, Schedule, Loss])
def test_every_built_in_field_has_a_description(family):
    built_in_classes = [cls for cls in family.registry.values() if is_built_in(cls)]
    assert built_in_classes
    for cls in built_in_classes:
        assert [name for name, field in cls.model_fields.items() if not field.description] == [], cls.kind
