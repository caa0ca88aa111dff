"""The JSON Schema (draft 7) of a config, derived from the settings classes and the registries."""

import inspect
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from mlcli.config.base import Settings, to_plain_value
from mlcli.config.registry import Registered
from mlcli.data.augmentation import Augmentation
from mlcli.data.config import DataSource
from mlcli.graph.config import ModelConfig
from mlcli.layers import Layer
from mlcli.layers.initializers import Initializer
from mlcli.layers.parser import BlockConfig
from mlcli.training.config import TrainConfig
from mlcli.training.losses import Loss
from mlcli.training.optimizers import Optimizer
from mlcli.training.parameter_groups import GroupConfig
from mlcli.training.schedules import Schedule

Schema = dict[str, Any]

FAMILIES: tuple[type[Registered], ...] = (Layer, Initializer, Optimizer, Schedule, Loss)


def build_config_schema() -> Schema:
    """Build the schema that editors use to complete and validate configs. It includes registered user classes."""
    model_file = {"type": "string", "description": "The path of a file that contains the model."}
    sections: dict[str, Schema] = {
        "extends": {"type": "string", "description": "A config to inherit from."},
        "name": {"type": ["string", "number"]},
        "seed": {"type": "integer", "minimum": 0},
        "data": _build_data_schema(),
        "model": {"anyOf": [_build_model_schema(), model_file]},
        "train": _build_train_schema(),
    }
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        **_create_object_schema(sections),
        "definitions": _build_definitions(),
    }


def build_field_schemas(settings_class: type[Settings]) -> dict[str, Schema]:
    """Build the schema of each field, with its default value in config syntax."""
    schemas = settings_class.model_json_schema(schema_generator=_FieldSchemaGenerator)["properties"]
    for name, field in settings_class.model_fields.items():
        if not field.is_required() and field.default is not None:
            schemas[field.alias or name]["default"] = to_plain_value(field.default)
    resolved_schemas: dict[str, Schema] = _insert_references(schemas)
    return resolved_schemas


def get_description(registered_class: type[Registered]) -> str:
    """Return the class's own docstring, dedented."""
    return inspect.cleandoc(registered_class.__doc__ or "")


class _FieldSchemaGenerator(GenerateJsonSchema):
    """Generates draft 7 schemas without titles, defaults or `null` alternatives."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def default_schema(self, schema: Any) -> Any:
        return self.generate_inner(schema["schema"])

    def nullable_schema(self, schema: Any) -> Any:
        return self.generate_inner(schema["schema"])

    def tuple_schema(self, schema: Any) -> Any:
        json_schema = super().tuple_schema(schema)
        if "prefixItems" in json_schema:  # not in draft 7
            json_schema["items"] = json_schema.pop("prefixItems")[0]
        return json_schema


def _build_data_schema() -> Schema:
    properties = build_field_schemas(DataSource)
    properties["source"] = {"enum": list(DataSource.get_source_classes())}
    properties["augment"] = {
        "anyOf": [_create_object_schema(build_field_schemas(Augmentation)), {"type": ["array", "string"]}]
    }
    return _create_object_schema(properties)


def _build_model_schema() -> Schema:
    block = {"anyOf": [_create_object_schema(build_field_schemas(BlockConfig)), _create_reference("layers")]}
    properties = build_field_schemas(ModelConfig)
    properties["blocks"] = {"type": "object", "additionalProperties": block}
    return _create_object_schema(properties)


def _build_train_schema() -> Schema:
    group = _create_object_schema(build_field_schemas(GroupConfig)) | {"required": ["parameters"]}
    properties = build_field_schemas(TrainConfig)
    properties["groups"] = {"anyOf": [group, {"type": "array", "items": group}]}
    return _create_object_schema(properties)


def _build_definitions() -> dict[str, Schema]:
    layer = _create_reference(Layer.family)
    loss = _create_reference(Loss.family)
    definitions = {family.family: _build_spec_schema(family) for family in FAMILIES}
    definitions["argument"] = {"type": "string", "pattern": r"^\$", "description": "An argument of a block."}
    definitions["layers"] = {"type": "array", "items": {"anyOf": [layer, _create_reference("layers")]}}
    definitions["losses"] = {"anyOf": [loss, {"type": "array", "items": loss}]}
    return definitions


def _build_spec_schema(family: type[Registered]) -> Schema:
    """Build the schema of a spec of `family`: a bare name, or a mapping from one name to its value."""
    value_schemas = {name: _build_spec_value_schema(cls) for name, cls in family.registry.items()}
    name_schemas: list[Schema] = [{"enum": list(value_schemas)}]
    mapping_schema = _create_object_schema(value_schemas) | {"minProperties": 1, "maxProperties": 1}
    if family is Layer:  # any other name may refer to a block
        name_schemas.append({"type": "string"})
        mapping_schema["additionalProperties"] = True
    return {"anyOf": [*name_schemas, mapping_schema]}


def _build_spec_value_schema(registered_class: type[Registered]) -> Schema:
    """Build the schema of what follows `name:` in a spec: a mapping of fields, null, or the short form."""
    field_schemas = build_field_schemas(registered_class)
    if issubclass(registered_class, Layer):  # inside a block, any field may be `$argument`
        argument = _create_reference("argument")
        field_schemas = {name: {"anyOf": [schema, argument]} for name, schema in field_schemas.items()}
    alternatives = [_create_object_schema(field_schemas), {"type": "null"}]
    if registered_class.positional:
        alternatives.append(field_schemas[registered_class.positional[0]])
    return {"description": get_description(registered_class), "anyOf": alternatives}


def _create_object_schema(properties: dict[str, Schema]) -> Schema:
    return {"type": "object", "properties": properties, "additionalProperties": False}


def _create_reference(definition_name: str) -> Schema:
    return {"$ref": f"#/definitions/{definition_name}"}


def _insert_references(schema: Any) -> Any:
    """Replace each `"definition": name` placeholder with a `$ref`, which pydantic would try to resolve itself."""
    if isinstance(schema, list):
        return [_insert_references(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    converted = {key: _insert_references(item) for key, item in schema.items() if key != "definition"}
    if "definition" in schema:
        converted |= _create_reference(schema["definition"])
    return converted
