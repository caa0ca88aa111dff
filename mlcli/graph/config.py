"""The `model` section of a config."""

from typing import Any, Self

from pydantic import field_validator, model_validator

from mlcli.config.base import Settings
from mlcli.config.fields import Dimensions, Name, Names
from mlcli.config.source_locations import get_entry_location
from mlcli.errors import InputError, Location
from mlcli.layers.containers import LayerList
from mlcli.layers.parser import BlockConfig, use_blocks
from mlcli.utils.shapes import Shape


def _normalize_block(block: Any) -> Any:
    """Expand the short form of a block, which is a bare list of layers."""
    return {"layers": block} if isinstance(block, list) else block


def _parse_blocks(model_mapping: Any, location: Location | None) -> dict[str, BlockConfig]:
    """Parse the `blocks` field ahead of the layers that use it. A value of the wrong type is left to validation."""
    block_specs = model_mapping.get("blocks") if isinstance(model_mapping, dict) else None
    if not isinstance(block_specs, dict):
        return {}
    return {
        name: BlockConfig.from_mapping(_normalize_block(spec), get_entry_location(block_specs, name, location))
        for name, spec in block_specs.items()
    }


class ModelConfig(Settings):
    """The layers of a model, with its inputs and outputs.

    Attributes:
        layers: The top-level layers, in execution order.
        blocks: Reusable lists of layers, by name.
        input: The shape of one sample of the only input.
        inputs: The shape of one sample of each named input.
        label: The shape of one sample's label, if it is not taken from the data.
        outputs: The names of the values that the model returns. Defaults to the outputs of the last layer.
        batched: If False, the declared shapes are complete and no batch axis is added.
    """

    layers: LayerList
    blocks: dict[Name, BlockConfig] | None = None
    input: Dimensions | None = None
    inputs: dict[Name, Dimensions] | None = None
    label: Dimensions | None = None
    outputs: Names | None = None
    batched: bool = True

    @classmethod
    def from_mapping(cls, mapping: Any, location: Location | None = None) -> Self:
        if isinstance(mapping, list):
            raise InputError("'model' must be a mapping, not a list. Put the list of layers under 'layers:'.", location)
        with use_blocks(_parse_blocks(mapping, location)):
            return super().from_mapping(mapping, location)

    @field_validator("blocks", mode="before")
    @classmethod
    def _normalize_blocks(cls, blocks: Any) -> Any:
        if not isinstance(blocks, dict):
            return blocks
        return {name: _normalize_block(block) for name, block in blocks.items()}

    @model_validator(mode="after")
    def _check_layers_and_inputs(self) -> Self:
        if not self.layers:
            raise ValueError("'layers' needs at least one layer")
        if self.input is not None and self.inputs is not None:
            raise ValueError("set 'input' or 'inputs', not both")
        if self.inputs is not None and not self.inputs:
            raise ValueError("'inputs' needs at least one name")
        if self.inputs is not None and "label" in self.inputs:
            raise ValueError("the name 'label' in 'inputs' is reserved for the labels")
        return self

    @property
    def input_shapes(self) -> dict[str, Shape] | None:
        """The declared shape of each input, without the batch axis, or None if the data determines it."""
        return self.inputs if self.input is None else {"input": self.input}

    @property
    def takes_token_ids(self) -> bool:
        """Whether the first layer takes token ids. The data loader needs this before the graph can be built."""
        return self.layers[0].get_first_layer().takes_token_ids
