from typing import ClassVar

import pytest

from mlcli import InputError
from mlcli import layers as L
from mlcli.config.registry import Registered
from mlcli.inspection.random_inputs import build_graph_from_config
from tests.config.helpers import create_model_yaml, isolate_registry


@pytest.fixture(autouse=True)
def isolated_layer_registry():
    with isolate_registry(L.Layer):
        yield


def define_layer(layer_kind):
    """Each call defines a new class with the same qualified name, as re-running a notebook cell does."""

    class UserLayer(L.Tanh):
        kind: ClassVar = layer_kind

    return UserLayer


def test_kinds_are_case_insensitive(load_config):
    config = load_config(create_model_yaml("conv2D: 3", "ReLU") + "train: {optimizer: SGD}")
    assert [entry.path for entry in build_graph_from_config(config).entries] == ["conv2d_0", "relu_0"]
    assert config.train.optimizer.kind == "sgd"


def test_replacing_a_built_in_class_logs_one_warning(log_records):
    define_layer("relu")
    redefined_class = define_layer("relu")
    assert L.Layer.get_class("relu") is redefined_class
    (record,) = log_records.records
    assert record.levelname == "WARNING"
    assert f"UserLayer replaces {L.ReLU.__module__}.ReLU as the layer 'relu'" in record.getMessage()


def test_redefining_a_class_logs_nothing(log_records):
    define_layer("custom")
    redefined_class = define_layer("custom")
    assert L.Layer.get_class("custom") is redefined_class
    assert log_records.records == []


def test_replacing_another_user_class_logs_a_warning(log_records):
    define_layer("custom")

    class OtherLayer(L.Tanh):
        kind: ClassVar = "custom"

    assert L.Layer.get_class("custom") is OtherLayer
    assert "OtherLayer replaces" in log_records.text


def test_built_in_class_imported_later_does_not_replace_a_user_class():
    user_class = define_layer("custom")

    class BuiltInLayer(L.Tanh):
        __module__ = "mlcli.layers.example"
        kind: ClassVar = "custom"

    assert L.Layer.get_class("custom") is user_class


def test_isolate_registry_restores_the_registry():
    original_classes = dict(L.Layer.registry)
    with isolate_registry(L.Layer):
        define_layer("relu")
        define_layer("custom")
        assert L.Layer.registry != original_classes
    assert L.Layer.registry == original_classes


def test_family_can_declare_its_name_and_has_its_own_registry():
    class Transform(Registered):
        family: ClassVar = "image transform"

    class Blur(Transform):
        kind: ClassVar = "blur"
        aliases: ClassVar = ("smooth",)
        positional: ClassVar = ("radius",)
        radius: int = 1

    assert Transform.from_spec({"smooth": 3}).to_config() == {"blur": {"radius": 3}}
    assert type(Transform.from_spec("blur")) is Blur
    with pytest.raises(InputError, match="Unknown image transform 'relu'"):
        Transform.from_spec("relu")
