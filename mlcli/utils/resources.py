"""Directories of the configs and datasets that ship with mlcli."""

from pathlib import Path

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
# A wheel has them inside the package; a checkout has them beside it.
_WHEEL_ROOT = _PACKAGE_DIRECTORY / "_shipped"
_ROOT = _WHEEL_ROOT if _WHEEL_ROOT.is_dir() else _PACKAGE_DIRECTORY.parent

CONFIG_DIRECTORY = _ROOT / "configs"
DATASET_DIRECTORY = _ROOT / "datasets"
