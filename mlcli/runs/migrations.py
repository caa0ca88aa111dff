"""Upgrades what earlier releases stored to the current schemas, so that readers handle only one form.

Each function takes parsed JSON and returns an upgraded copy. Stored runs are never rewritten by reading them.
"""

from collections.abc import Mapping
from typing import Any

# 2: `data.rules` selects how the data is read and split. Without that key, a run keeps the rules of format 1.
FORMAT_VERSION = 2


class NewerFormatError(Exception):
    """The run has a format version above `FORMAT_VERSION`."""

    def __init__(self, version: int) -> None:
        super().__init__(version)
        self.version = version


def migrate_metadata(content: Any) -> Any:
    """Upgrade the content of run.json. Malformed content is returned unchanged, for validation to reject.

    Raises:
        NewerFormatError: If a later release wrote the run.
    """
    if not isinstance(content, dict):
        return content
    version = content.get("format")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise NewerFormatError(version)
    # Runs written before distributed training existed have neither key.
    return {"workers": None, "shares": [], **content}


def migrate_checkpoint_state(state: Mapping[str, Any]) -> dict[str, Any]:
    """Upgrade the `state` entry of a checkpoint's metadata."""
    # Checkpoints written before distributed training existed have no shard assignments.
    return {"shares": [], **state}
