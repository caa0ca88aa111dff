"""Comparison of runs: the settings in which they differ, their curves, and which is best."""

import collections
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlcli.config import yaml
from mlcli.config.layer_names import assign_layer_names
from mlcli.errors import InputError
from mlcli.runs.directory import RunDirectory
from mlcli.runs.metrics_log import CurvePoints, read_curves
from mlcli.runs.summary import RunSummary, list_runs, summarize_run
from mlcli.training.metrics import LOSS, get_selection_key, get_selection_metric, to_cost

_FINGERPRINT_KEY = "data.fingerprint"
_FINGERPRINT_LENGTH = 8
_DATASET_KEY_PREFIXES = ("data.source", "data.path", "data.label", "data.split_by", _FINGERPRINT_KEY)
_ENCODING_KEY_PREFIXES = (
    "data.",
    "seed",
    "train.init_from",
    "train.loss",
)  # what a fingerprint depends on
_LOSS_KEY_PREFIXES = ("train.loss", "data.normalize")  # the settings that change the loss or its units
_SPEC_FIELDS = ("optimizer", "schedule", "loss")  # written as {kind: {field: value}}
_LAYER_LIST_FIELDS = ("layers", "shortcut")


@dataclass(frozen=True)
class Comparison:
    """Several runs. Every list has one entry for each run."""

    runs: list[RunSummary]
    settings: dict[str, list[Any]]  # only those that differ, by override key; None where a run lacks the setting
    curves: list[dict[str, CurvePoints]]

    @property
    def best(self) -> RunSummary | None:
        """The run with the best validation scores. None unless two or more have the same data and score names."""
        validated_runs = [run for run in self.runs if run.validation]
        if len(validated_runs) < 2 or any(key.startswith(_DATASET_KEY_PREFIXES) for key in self.settings):
            return None
        score_names = validated_runs[0].validation.keys()
        if any(run.validation.keys() != score_names for run in validated_runs):
            return None
        same_loss = not any(key.startswith(_LOSS_KEY_PREFIXES) for key in self.settings)
        if not same_loss and score_names == {LOSS}:
            return None
        return min(validated_runs, key=lambda run: get_run_sort_key(run, same_loss))


def get_run_sort_key(run: RunSummary, same_loss: bool) -> tuple[float, ...]:
    """Return a key that sorts the run with the best validation scores first.

    Runs are ranked like epochs. Unless they have the `same_loss`, their losses are not comparable, so if no metric
    selects the best epoch, the metrics decide in their order.
    """
    if same_loss or get_selection_metric(run.validation) is not None:
        return get_selection_key(run.validation)
    return tuple(to_cost(name, value) for name, value in run.validation.items() if name != LOSS)


def compare_runs(paths: str | Path | Sequence[str | Path]) -> Comparison:
    """Compare the settings, scores and curves of runs.

    Args:
        paths: Each is a run, or a directory of runs such as a sweep's.

    Raises:
        InputError: If a path is neither. A damaged run gets the status "damaged" instead.
    """
    if isinstance(paths, str | Path):
        paths = [paths]
    run_by_path = {run.run: run for path in paths for run in _summarize_runs_at(Path(path))}
    runs = list(run_by_path.values())
    configs = [_read_flat_config(Path(run.run)) for run in runs]
    differing_keys = find_differing_keys([config for config in configs if config])
    differing_keys.sort(key=lambda key: key.partition(".")[0])  # group by section
    settings = {key: [config.get(key) for config in configs] for key in differing_keys if key != "name"}
    if _has_edited_data(runs, configs):
        settings[_FINGERPRINT_KEY] = [run.fingerprint[:_FINGERPRINT_LENGTH] or None for run in runs]
    return Comparison(runs, settings, [read_curves(Path(run.run)) for run in runs])


def _has_edited_data(runs: Sequence[RunSummary], configs: Sequence[Mapping[str, Any]]) -> bool:
    """Return whether two runs read different data with the same settings."""
    fingerprints = collections.defaultdict(set)
    for run, config in zip(runs, configs, strict=True):
        settings = {key: value for key, value in config.items() if key.startswith(_ENCODING_KEY_PREFIXES)}
        if run.fingerprint and settings:
            fingerprints[repr(settings)].add(run.fingerprint)
    return any(len(distinct_fingerprints) > 1 for distinct_fingerprints in fingerprints.values())


def find_differing_keys(flat_configs: Sequence[Mapping[str, Any]]) -> list[str]:
    """Return the keys whose value is not the same in all configs, in order of first occurrence."""
    keys = dict.fromkeys(key for config in flat_configs for key in config)
    return [key for key in keys if any(config.get(key) != flat_configs[0].get(key) for config in flat_configs)]


def flatten_config(config: Mapping[str, Any], max_depth: int | None = None) -> dict[str, Any]:
    """Map each setting's override key, such as "train.lr" or "model.layers.head.units", to its value.

    Args:
        config: A config as plain values. It is not modified.
        max_depth: The maximum number of components in a key. Deeper values stay nested.
    """
    return {".".join(path): value for path, value in _iterate_settings(dict(config), (), max_depth)}


def _iterate_settings(value: Any, path: tuple[str, ...], max_depth: int | None) -> Iterator[tuple[Sequence[str], Any]]:
    field_name = path[-1] if path else None
    if len(path) == max_depth:
        yield path, value
    elif field_name in _SPEC_FIELDS and isinstance(value, dict) and len(value) == 1:
        ((kind, fields),) = value.items()
        yield path, kind
        if isinstance(fields, dict):
            for name, item in fields.items():
                yield from _iterate_settings(item, (*path, str(name)), max_depth)
    elif field_name in _LAYER_LIST_FIELDS and isinstance(value, list):
        for name, layer in _iterate_named_layers(value):
            yield from _iterate_settings(layer, (*path, name), max_depth)
    elif isinstance(value, dict):
        for name, item in value.items():
            yield from _iterate_settings(item, (*path, str(name)), max_depth)
    else:
        yield path, value


def _iterate_named_layers(specs: list[Any]) -> Iterator[tuple[str, Any]]:
    """Pair each layer's name with its fields, or its kind if it has none. By name, an insertion is one difference."""
    kinds_and_names = []
    values = []
    for spec in specs:
        kind, fields = _split_layer_spec(spec)
        name = None
        if isinstance(fields, dict):
            fields = dict(fields)
            name = fields.pop("name", None)
        kinds_and_names.append((kind, str(name) if name else None))
        values.append(kind if fields in (None, {}) else fields)
    return zip(assign_layer_names(kinds_and_names), values, strict=True)


def _split_layer_spec(spec: Any) -> tuple[str, Any]:
    """Return the kind and the fields. Unlike the layer parser it accepts anything, as the config may be damaged."""
    if isinstance(spec, dict) and spec:
        return next(iter(spec.items()))
    if isinstance(spec, list):
        return "sequential", {"layers": spec}
    return str(spec), None


def _summarize_runs_at(path: Path) -> list[RunSummary]:
    if path.is_dir() and (runs := list_runs(path)):
        return runs
    return [summarize_run(RunDirectory.find(path).path)]


def _read_flat_config(run: Path) -> dict[str, Any]:
    """Empty if the config is missing or damaged, so that the other runs can still be compared."""
    try:
        config = yaml.read_yaml_file(RunDirectory(run).config_path)
    except InputError:
        return {}
    return flatten_config(config) if isinstance(config, dict) else {}
