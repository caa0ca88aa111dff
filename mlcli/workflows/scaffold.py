"""The work of `mlcli init`: copying the shipped configs, or generating a config for a user's data.

The data's source supplies its own fields, description and recipe. This module assembles them.
"""

import contextlib
import os
import re
import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from mlcli.config.base import to_plain_value
from mlcli.config.loading import get_shipped_configs
from mlcli.data.config import DataSource, detect_source_class, find_source_class
from mlcli.data.description import DescriptionSection, describe_splits
from mlcli.data.recipes import Recipe, SuggestedField
from mlcli.data.sources.base import AUTO_VALIDATION, TrainingPlan
from mlcli.errors import InputError, suggest_names
from mlcli.runs.config import check_run_name
from mlcli.runs.directory import generate_numbered_names

_MAX_DERIVED_NAME_LENGTH = 50
# The fields of the `data` section that are also options of `init`, and how an error message names one.
_OPTION_FIELDS = "label|drop|keep|categorical|task|test|validation|encoding|decimal|date_order|sheet|source"
_OPTION_FIELD_PATTERN = re.compile(rf"(?<![\w./\\-])data\.({_OPTION_FIELDS})(?![\w-]|\.\w)")
_COMMON_FIELD_COMMENTS = {
    "task": "classify or regress",
    "split_by": "`time` holds out the latest rows, and `group` whole groups",
    "validation": "the fraction that chooses the best epoch; auto is 0.1, or 0 with `test: 0`",
    "test": "gives the final score",
}


@dataclass(frozen=True)
class GeneratedConfig:
    """The result of `mlcli.generate_config`.

    Attributes:
        path: The config file.
        description: How the data was understood: its columns or files, its classes and its splits.
    """

    path: Path
    description: list[DescriptionSection]


def copy_shipped_configs(directory: str | Path = ".") -> dict[Path, bool]:
    """Copy the shipped configs into `directory`, without overwriting. Return whether each path was written."""
    was_written = {}
    for config_path in get_shipped_configs().values():
        destination = Path(directory, config_path.name)
        was_written[destination] = _write_new_file(destination, config_path.read_bytes())
    return was_written


def generate_config(
    data: str | Path,
    directory: str | Path = ".",
    *,
    name: str | None = None,
    source: str | None = None,
    **fields: Any,
) -> GeneratedConfig:
    """Inspect the data, and write a commented config that trains on it.

    Args:
        data: A file or directory that a source can read, or a named dataset such as "mnist".
        directory: Where to write the config.
        name: The name of the config file, without its suffix, and so of its runs. Defaults to that of `data`.
        source: The value of `data.source`. By default it is detected.
        fields: Fields of the `data` section that must not be inferred, such as `label`, `drop`, `categorical`, `task`,
            `test`, `validation`, `encoding` and `decimal`. None counts as absent.

    Raises:
        InputError: If the data cannot be used for training, or the config already exists. Nothing is written.
    """
    data_path = Path(data)
    config_path = Path(directory, f"{_choose_name(name, data_path)}.yaml")
    if config_path.exists():
        raise _create_existing_config_error(config_path)

    fields = {name: value for name, value in fields.items() if value is not None}
    fields.setdefault("validation", AUTO_VALIDATION)
    with _reword_errors(fields.get("test")):
        plan = _create_source(data_path, source, fields).plan_training()
    recipe = plan.source.suggest_recipe(plan)
    metadata = plan.splits.metadata
    summary = f"{len(plan.splits.train):,} training samples of shape {list(metadata.input_shape)}, for {recipe.task}"
    description = [
        DescriptionSection("Data", [(plan.source.source, summary)]),
        *plan.source.describe_data(metadata),
        *describe_splits(plan.splits),
    ]
    text = f"# {summary}.\n{_format_sections(plan, recipe, fields['validation'], config_path.parent)}"
    if not _write_new_file(config_path, text.encode()):
        raise _create_existing_config_error(config_path)
    return GeneratedConfig(config_path, description)


def _choose_name(name: str | None, data_path: Path) -> str:
    if name is None:
        stem = Path(data_path.resolve().name.removesuffix(".gz")).stem
        return re.sub(r"[^\w-]+", "-", stem)[:_MAX_DERIVED_NAME_LENGTH].strip("-") or "data"
    try:
        return check_run_name(name.removesuffix(".yaml"))
    except ValueError as error:
        raise InputError(f"--name {error}; got {name!r}.") from None


def _create_existing_config_error(path: Path) -> InputError:
    unused_name = next(name for name in generate_numbered_names(path.stem) if not path.with_stem(name).exists())
    hint = f"Remove it, or add --name={shlex.quote(unused_name)}."
    return InputError(f"{path} already exists, and init does not overwrite files. {hint}")


def _write_new_file(path: Path, content: bytes) -> bool:
    """Write `path` unless it exists, and return whether it was written. A failed write leaves no file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        file = path.open("xb")
    except FileExistsError:
        return False
    try:
        with file:
            file.write(content)
    except BaseException:
        path.unlink()
        raise
    return True


def replace_fields_with_options(message: str) -> str:
    """Replace `data.decimal` with `--decimal`, and so on, for each field that is also an option of `mlcli init`."""
    return _OPTION_FIELD_PATTERN.sub(lambda match: _format_option(match[1]), message)


@contextlib.contextmanager
def _reword_errors(test_path: object) -> Iterator[None]:
    """Make an error name options instead of fields, since there is no config to edit yet."""
    try:
        yield
    except InputError as error:
        message = replace_fields_with_options(error.message)
        if error.location and Path(error.location.source) == Path(str(test_path)):
            message += " --test requires labeled data like that of --data; unlabeled data is for `mlcli predict`."
        raise InputError(message, error.location) from None


def _format_option(field_name: str) -> str:
    return f"--{field_name.replace('_', '-')}"


def _create_source(data_path: Path, source_name: str | None, fields: Mapping[str, Any]) -> DataSource:
    fields = dict(fields)
    if data_path.exists():
        source_class = _get_source_class(source_name) if source_name else _detect_source_class(data_path)
        fields["path"] = data_path
    else:
        source_class = _get_named_dataset(data_path)

    for name in fields:
        if name not in source_class.model_fields:
            raise InputError(
                f"{_format_option(name)} does not apply to {data_path}, whose source is {source_class.kind}. Remove it."
            )
    return source_class.from_mapping(fields)


def _get_source_class(name: str) -> type[DataSource]:
    source_classes = DataSource.get_source_classes()
    if name not in source_classes:
        raise InputError(f"Unknown --source '{name}'. {suggest_names(name, source_classes)}")
    return source_classes[name]


def _get_named_dataset(data_path: Path) -> type[DataSource]:
    datasets = {name: source for name, source in DataSource.get_source_classes().items() if not source.requires_path}
    if str(data_path).lower() not in datasets:
        raise InputError(f"{data_path} does not exist. Give --data a file, a directory, or {', '.join(datasets)}.")
    return datasets[str(data_path).lower()]


def _detect_source_class(data_path: Path) -> type[DataSource]:
    """Detect the source, and reject a directory that merely contains data files."""
    if data_path.is_dir() and find_source_class(data_path) is None:
        entries = sorted(data_path.glob("[!.]*"), key=lambda path: ("train" not in path.name.lower(), path))
        has_subdirectories = any(entry.is_dir() for entry in entries)
        data_file = None if has_subdirectories else next(filter(find_source_class, entries), None)
        if data_file:
            raise InputError(
                f"{data_path} is a directory of separate data files. Choose one, as in "
                f"--data {shlex.quote(str(data_file))}, and pass a file of labeled test data with --test."
            )
    return detect_source_class(data_path)


def _format_sections(plan: TrainingPlan, recipe: Recipe, validation: float | str, config_directory: Path) -> str:
    """`validation` is the value before parsing, which replaces `auto` with a number."""
    source = plan.source
    fields = [SuggestedField("source", source.source, ""), SuggestedField("path", source.path, "")]
    fields += source.suggest_fields(plan.splits.metadata)
    values = dict(source) | {"validation": validation}
    fields += [SuggestedField(name, values[name], comment) for name, comment in _COMMON_FIELD_COMMENTS.items()]
    fields += recipe.data_fields
    suggested_names = {field.name for field in fields}
    fields += [
        SuggestedField(name, value, "") for name, value in source.to_config().items() if name not in suggested_names
    ]

    data_lines = [_format_field(field, config_directory) for field in fields if field.value not in (None, (), [])]
    sections: dict[str, Sequence[str]] = {"data": data_lines, "model": recipe.model_lines, "train": recipe.train_lines}
    return "".join(f"{name}:\n" + "".join(f"  {line}\n" for line in lines) for name, lines in sections.items())


def _format_field(field: SuggestedField, config_directory: Path) -> str:
    value = field.value
    if isinstance(value, Path):
        if not value.is_absolute():
            value = Path(os.path.relpath(value.resolve(), config_directory.resolve()))
        value = value.as_posix()
    line = f"{field.name}: {_format_yaml(to_plain_value(value))}"
    return f"{line}  # {field.comment}" if field.comment else line


def _format_yaml(value: Any) -> str:
    """Format a value on one line. Strings are quoted, so that column names such as `no` or `2e5` stay strings."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_format_yaml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_format_yaml, value)) + "]"
    if isinstance(value, str):
        return yaml.safe_dump(value, default_style='"', allow_unicode=True, width=sys.maxsize).rstrip("\n")
    return str(value).lower()
