"""Loading a config from a file or from text, and resolving its references to other files.

The result is an unvalidated `LocatedDict` in which `extends` is merged, a model file is inlined and paths are absolute.
"""

import os
import re
from pathlib import Path
from typing import Any

from mlcli.config.source_locations import LocatedDict, copy_tree, get_entry_location
from mlcli.config.validation import format_value
from mlcli.config.yaml import parse_yaml, read_yaml_file
from mlcli.errors import InputError, Location, suggest_names
from mlcli.utils import resources

MAX_EXTENDS_FILES = 16  # in one chain of `extends`

_SURROGATE_PATTERN = re.compile("[\ud800-\udfff]")  # how Python represents the undecodable bytes of a file name


def get_shipped_configs() -> dict[str, Path]:
    """Return the path of each config that is installed with mlcli, by name."""
    return {path.stem: path for path in sorted(resources.CONFIG_DIRECTORY.glob("*.yaml"))}


def find_config_file(name: str | Path, base_directory: Path = Path(), referenced_at: Location | None = None) -> Path:
    """Resolve `name` as a file, a shipped config or a run directory, in that order.

    Args:
        name: A path, or the name of a shipped config.
        base_directory: The directory that a relative path starts from.
        referenced_at: Where `name` was written.

    Raises:
        InputError: If no such config exists.
    """
    path = _resolve_path(name, base_directory)
    if path.is_file():
        return path
    shipped_paths = get_shipped_configs()
    if str(name) in shipped_paths:
        return shipped_paths[str(name)]
    run_config_path = path / "config.yaml"
    if run_config_path.is_file():
        return run_config_path
    sibling_names = []
    if path.name:
        sibling_names = [str(Path(name).with_name(sibling.name)) for sibling in path.parent.glob("*.y*ml")]
    hint = suggest_names(name, [*sibling_names, *shipped_paths])
    raise InputError(f"Cannot find the config file {path}. {hint}", referenced_at)


def load_config_file(path: Path) -> LocatedDict:
    """Load a config file. Relative paths in it start from its directory."""
    return _load_file(path, extending_files=())


def load_config_text(text: str, source: str, base_directory: Path = Path()) -> LocatedDict:
    """Load a config from YAML text. `source` names it in errors, and relative paths start from `base_directory`."""
    config = _copy_mapping(parse_yaml(text, source), Location(source))
    return _resolve_references(config, base_directory, file_chain=())


def normalize_config(config: LocatedDict, base_directory: Path, after_override: bool = False) -> None:
    """Rewrite `config` in place so that each setting has one representation, which merging and overrides rely on.

    Inlines a model file, expands the short form of `train.init_from`, makes paths absolute, and moves an optimizer's
    `lr` to `train.lr`, so that the learning rate that was set last takes effect.

    Args:
        config: The config to modify.
        base_directory: The directory that relative paths start from.
        after_override: If True, an optimizer's `lr` replaces `train.lr`. Otherwise a config that has both keeps both,
            and fails validation.
    """
    train = config.get("train")
    if isinstance(train, LocatedDict):
        _move_optimizer_lr(train, replace_existing=after_override)
        if isinstance(train.get("init_from"), str):
            train["init_from"] = LocatedDict({"run": train["init_from"]})

    if isinstance(config.get("model"), str):
        model_path = _resolve_path(config["model"], base_directory)
        content = _read_mapping(model_path, get_entry_location(config, "model"))
        is_complete_config = isinstance(content.get("model"), dict)
        config["model"] = content["model"] if is_complete_config else content

    _make_path_absolute(config.get("data"), "path", base_directory)
    _make_path_absolute(config.get("data"), "test", base_directory)
    if isinstance(train, dict):
        _make_path_absolute(train.get("init_from"), "run", base_directory)


def _move_optimizer_lr(train: LocatedDict, replace_existing: bool) -> None:
    optimizer_spec = train.get("optimizer")
    if not isinstance(optimizer_spec, dict):
        return
    for fields in optimizer_spec.values():
        has_lr = isinstance(fields, dict) and "lr" in fields
        if has_lr and (replace_existing or "lr" not in train):
            train.set_entry("lr", fields.pop("lr"), get_entry_location(fields, "lr"))


def _make_path_absolute(section: Any, key: str, base_directory: Path) -> None:
    if not isinstance(section, dict) or not isinstance(section.get(key), str):
        return
    path = str(_resolve_path(section[key], base_directory).absolute())
    if _SURROGATE_PATTERN.search(path):
        message = f"A name in the path {path} is not UTF-8, so a run cannot store it. Rename the file or directory."
        raise InputError(message, get_entry_location(section, key))
    section[key] = path


def _resolve_path(path: str | Path, base_directory: Path) -> Path:
    return base_directory / os.path.expanduser(path)  # noqa: PTH111 (Path.expanduser raises for an unknown ~user)


def _read_mapping(path: Path, referenced_at: Location | None = None) -> LocatedDict:
    return _copy_mapping(read_yaml_file(path, referenced_at), Location(str(path)))


def _copy_mapping(content: Any, location: Location) -> LocatedDict:
    """Deep-copy the root of a config, so that an override of a YAML alias does not also change its anchor."""
    if not isinstance(content, dict):
        message = (
            f"A config must be a mapping with keys such as 'data', 'model' and 'train', not {format_value(content)}."
        )
        raise InputError(message, location)
    config: LocatedDict = copy_tree(content)
    return config


def _load_file(path: Path, extending_files: tuple[Path, ...]) -> LocatedDict:
    return _resolve_references(_read_mapping(path), path.parent, file_chain=(*extending_files, path.resolve()))


def _resolve_references(config: LocatedDict, base_directory: Path, file_chain: tuple[Path, ...]) -> LocatedDict:
    """Normalize `config` and merge it into the config that it extends. `file_chain` lists the files loaded so far."""
    normalize_config(config, base_directory)
    if "extends" not in config:
        return config
    location = get_entry_location(config, "extends")
    parent_path = find_config_file(str(config.pop("extends")), base_directory, location)
    if parent_path.resolve() in file_chain:
        cycle = " → ".join(path.name for path in (*file_chain, parent_path))
        raise InputError(f"A config may not extend itself: {cycle}. Remove one 'extends'.", location)
    if len(file_chain) >= MAX_EXTENDS_FILES:
        raise InputError(f"A chain of 'extends' may have at most {MAX_EXTENDS_FILES} files.", location)
    parent = _load_file(parent_path, file_chain)
    parent.pop("name", None)  # otherwise the child's run directories would be named after the parent
    return _merge_into_parent(parent, config)


def _merge_into_parent(parent: LocatedDict, child: LocatedDict, key_path: tuple[str, ...] = ()) -> LocatedDict:
    """Recursively update `parent` with the entries of `child`, and return it. Both are at `key_path` in a config."""
    if key_path == ("data",) and "source" in child and child["source"] != parent.get("source"):
        parent.pop("path", None)  # it belongs to the replaced source
    for key, value in child.items():
        inherited: Any = parent.get(key)
        entry_path = (*key_path, key)
        if _should_merge(inherited, value, entry_path):
            value = _merge_into_parent(inherited, value, entry_path)
        parent.set_entry(key, value, get_entry_location(child, key))
    return parent


def _should_merge(inherited: Any, value: Any, key_path: tuple[str, ...]) -> bool:
    """Return whether `value` is merged into `inherited` rather than replacing it."""
    if not isinstance(inherited, LocatedDict) or not isinstance(value, LocatedDict):
        return False
    if len(key_path) == 2 and key_path[0] == "train":
        # A different optimizer, schedule or loss must not inherit the fields of the one that it replaces.
        return inherited.keys() == value.keys()
    return key_path != ("model", "inputs")
