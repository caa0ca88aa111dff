"""Dicts and lists that record the file and line of each entry, and functions on trees of them."""

from collections.abc import Callable
from typing import Any

from mlcli.errors import Location

_CHARACTERS_PER_VALUE = 100


class LocatedDict(dict[Any, Any]):
    """A dict whose `locations` maps each key to where it was written."""

    def __init__(self, *entries: Any) -> None:
        super().__init__(*entries)
        self.locations: dict[Any, Location | None] = {}

    def set_entry(self, key: Any, value: Any, location: Location | None) -> None:
        self[key] = value
        self.locations[key] = location


class LocatedList(list[Any]):
    """A list whose `locations` maps each index to where that item was written."""

    def __init__(self, *items: Any) -> None:
        super().__init__(*items)
        self.locations: dict[Any, Location | None] = {}


def get_entry_location(container: Any, key: Any, default: Location | None = None) -> Location | None:
    """Return where `container[key]` was written, or `default` if the container does not record that."""
    return getattr(container, "locations", {}).get(key) or default


def get_node_size(node: Any) -> int:
    """Return how many values `node` counts as toward the size limits, excluding its children.

    A long string counts as several, so that aliases of it cannot expand without bound.
    """
    if isinstance(node, str):
        return 1 + len(node) // _CHARACTERS_PER_VALUE
    return 1


def measure_tree(root: Any) -> tuple[int, int]:
    """Return (size, depth) of nested dicts and lists. Both include `root`, and dict keys count as nodes."""
    size = 0
    depth = 0
    level = [root]
    while level:
        size += sum(map(get_node_size, level))
        depth += 1
        level = [child for node in level for child in _get_children(node)]
    return size, depth


def _get_children(node: Any) -> list[Any]:
    if isinstance(node, dict):
        return [*node.keys(), *node.values()]
    if isinstance(node, list):
        return node
    return []


def copy_tree(root: Any, transform_leaf: Callable[[Any], Any] = lambda leaf: leaf) -> Any:
    """Deep-copy nested dicts and lists with their locations, applying `transform_leaf` to all other values."""
    copy: LocatedDict | LocatedList
    if isinstance(root, dict):
        copy = LocatedDict({key: copy_tree(child, transform_leaf) for key, child in root.items()})
    elif isinstance(root, list):
        copy = LocatedList([copy_tree(child, transform_leaf) for child in root])
    else:
        return transform_leaf(root)
    copy.locations = dict(getattr(root, "locations", {}))
    return copy
