"""Parsing of layer lists from a config, with block expansion and limits on size and depth."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from mlcli.config import yaml
from mlcli.config.base import Settings
from mlcli.config.fields import create_schema_reference
from mlcli.config.registry import expand_short_form, split_spec
from mlcli.config.source_locations import LocatedDict, copy_tree, get_entry_location, measure_tree
from mlcli.config.validation import format_value
from mlcli.errors import InputError, Location, suggest_names
from mlcli.layers.base import Layer

MAX_CONTAINER_DEPTH = 64
MAX_LAYERS = 10_000  # after expanding blocks and repeats
_MAX_BLOCK_VALUES = 1_000_000  # config values in all blocks, after substituting arguments

LayerSpecs: Any = create_schema_reference("layers")  # a list of layers that is not parsed yet


class BlockConfig(Settings):
    """A reusable list of layers. It is parsed at each use, with `$name` replaced by the argument `name`."""

    args: dict[str, Any] | None = None  # the default of each argument; None makes the argument required
    layers: LayerSpecs


def check_layer_count(layer_count: int, location: Location | None) -> None:
    if layer_count > MAX_LAYERS:
        raise InputError(f"The model exceeds the limit of {MAX_LAYERS:,} layers.", location)


def check_container_depth(depth: int, location: Location | None) -> None:
    if depth > MAX_CONTAINER_DEPTH:
        raise InputError(f"Containers are nested more than {MAX_CONTAINER_DEPTH} deep, which is the limit.", location)


class _LayerParser:
    """Parses the layers of one model, and counts them toward the limits."""

    def __init__(self, blocks: dict[str, BlockConfig]) -> None:
        self._blocks = blocks
        self._block_stack: list[str] = []  # the blocks that are being expanded, outermost first
        self._depth = 0
        self._layer_count = 0
        self._block_value_count = 0

    def parse_list(self, specs: Any) -> tuple[Layer, ...]:
        if isinstance(specs, Layer):
            return (specs,)
        if not isinstance(specs, list | tuple):
            raise InputError(
                f"Expected a list of layers, each on a line that starts with '- ', not {format_value(specs)}."
            )
        check_container_depth(self._depth, get_entry_location(specs, 0))
        self._depth += 1
        layers = [self._parse_layer(spec, get_entry_location(specs, index)) for index, spec in enumerate(specs)]
        self._depth -= 1
        return tuple(layers)

    def _parse_layer(self, spec: Any, location: Location | None) -> Layer:
        self._layer_count += 1
        check_layer_count(self._layer_count, location)
        if isinstance(spec, Layer):
            return spec
        if isinstance(spec, list | tuple):
            spec = {"sequential": spec}
        name, value, location = split_spec(spec, "layer", location)
        if name in self._blocks:
            return self._expand_block(name, value, location)
        layer_class = Layer.get_class(name, location, tuple(self._blocks))
        return layer_class.from_mapping(expand_short_form(name, value, layer_class.positional, location), location)

    def _expand_block(self, name: str, value: Any, location: Location | None) -> Layer:
        """Return one use of a block as a sequential container."""
        self._check_not_recursive(name, location)
        block = self._blocks[name]
        arguments, fields = _bind_arguments(name, block, value, location)

        def substitute_argument(leaf: Any) -> Any:
            if not (isinstance(leaf, str) and leaf.startswith("$")):
                return leaf
            argument_name = leaf.removeprefix("$")
            if argument_name not in arguments:
                hint = suggest_names(leaf, [f"${key}" for key in arguments])
                raise InputError(
                    f"Block '{name}' uses {leaf}, which is not declared in its 'args'. {hint}",
                    block.get_location("layers"),
                )
            self._add_to_block_value_count(arguments[argument_name], location)
            return arguments[argument_name]

        self._add_to_block_value_count(block.layers, location)
        fields.set_entry("layers", copy_tree(block.layers, substitute_argument), block.get_location("layers"))
        self._block_stack.append(name)
        container = Layer.get_class("sequential").from_mapping(fields, location)
        self._block_stack.pop()
        return container.copy_with_type_name(name)

    def _check_not_recursive(self, name: str, location: Location | None) -> None:
        if name not in self._block_stack:
            return
        cycle = " → ".join([*self._block_stack, name])
        message = f"A block may not include itself: {cycle}."
        if name in Layer.registry:
            message += f" Block '{name}' shadows the layer of the same name, so rename the block."
        raise InputError(message, location)

    def _add_to_block_value_count(self, value: Any, location: Location | None) -> None:
        """Enforce the size limits, because an argument can grow exponentially as blocks pass it on."""
        size, depth = measure_tree(value)
        self._block_value_count += size
        if self._block_value_count > _MAX_BLOCK_VALUES or depth > yaml.MAX_DEPTH:
            raise InputError(
                f"Blocks expand beyond the limit of {_MAX_BLOCK_VALUES:,} values or {yaml.MAX_DEPTH} levels.",
                location,
            )


def _bind_arguments(
    name: str, block: BlockConfig, value: Any, location: Location | None
) -> tuple[dict[str, Any], LocatedDict]:
    """Split the fields of one use of a block into its arguments and the common layer fields, such as `name`."""
    arguments = dict(block.args or {})
    layer_fields = LocatedDict()
    call_fields = expand_short_form(name, value, tuple(arguments), location)
    for key, field_value in call_fields.items():
        if key in arguments:
            arguments[key] = field_value
        elif key in Layer.get_field_names():
            layer_fields.set_entry(key, field_value, get_entry_location(call_fields, key))
        else:
            hint = suggest_names(key, [*arguments, *Layer.get_field_names()])
            raise InputError(
                f"Block '{name}' has no argument '{key}'. {hint}", get_entry_location(call_fields, key, location)
            )
    for key, argument in arguments.items():
        if argument is None:
            raise InputError(f"Block '{name}' needs '{key}', which has no default. Add it.", location)
    return arguments, layer_fields


# Containers parse their children inside pydantic validators, which cannot take the parser as an argument.
_active_parser: ContextVar[_LayerParser | None] = ContextVar("active_layer_parser", default=None)


@contextlib.contextmanager
def use_blocks(blocks: dict[str, BlockConfig]) -> Iterator[None]:
    """Let the layers that are parsed in this context use `blocks`. They share one set of limits."""
    with _active_parser.set(_LayerParser(blocks)):
        yield


def parse_layers(specs: Any) -> tuple[Layer, ...]:
    """Parse a list of layer specs, with the blocks of the enclosing `use_blocks` context if there is one."""
    parser = _active_parser.get()
    if parser is None:
        with use_blocks({}):
            return parse_layers(specs)
    return parser.parse_list(specs)
