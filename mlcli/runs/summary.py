"""One-line summaries of runs. It imports neither NumPy nor pydantic, so that listing a thousand runs is fast."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mlcli.errors import InputError
from mlcli.runs.directory import METADATA_FILE, RunDirectory, is_run_locked

_MAX_SEARCH_DEPTH = 2  # a sweep keeps its trials one level further down


@dataclass(frozen=True)
class RunSummary:
    """A run's path, status, progress and scores."""

    run: str
    status: str  # as in run.json; or "killed" if it is "running" but unlocked; or "damaged"
    steps: int = 0
    seconds: float = 0.0
    validation: dict[str, float] = field(default_factory=dict)
    test: dict[str, float] = field(default_factory=dict)
    error: str | None = None
    baseline: dict[str, float] = field(default_factory=dict)  # of `test`, or else of `validation`
    fingerprint: str = ""  # of the encoded training data


def list_runs(parent: str | Path = "runs") -> list[RunSummary]:
    """Summarize the runs in the directory `parent`, in natural order: mnist-2 precedes mnist-10.

    Raises:
        InputError: If `parent` is not a directory.
    """
    parent = Path(parent)
    if not parent.is_dir():
        problem = "is not a directory" if parent.exists() else "does not exist"
        raise InputError(f"{parent} {problem}. Name a directory that holds runs, or create a run with `mlcli train`.")
    paths = sorted(_find_run_paths(parent, _MAX_SEARCH_DEPTH), key=_get_natural_sort_key)
    return [summarize_run(path) for path in paths]


def summarize_run(path: Path) -> RunSummary:
    """Summarize the run in `path`. If its metadata is unreadable, the status is "damaged" and `error` says why."""
    try:
        metadata = RunDirectory(path).read_raw_metadata()
        status = str(metadata["status"])
        if status == "running" and not is_run_locked(path):
            status = "killed"
        milliseconds = round(metadata["seconds"] * 1000)  # raises for anything but a finite number
        return RunSummary(
            run=str(path),
            status=status,
            steps=int(metadata["steps"]),
            seconds=max(0.0, milliseconds / 1000),
            validation=_parse_scores(metadata.get("validation")),
            test=_parse_scores(metadata.get("test")),
            error=str(metadata["error"]) if metadata.get("error") else None,
            baseline=_parse_scores(metadata.get("baseline")),
            fingerprint=str(metadata.get("data", {}).get("fingerprint", "")),
        )
    except (OSError, ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        message = f"{METADATA_FILE} cannot be read ({type(error).__name__}: {error})."
        return RunSummary(str(path), "damaged", error=message)


def _find_run_paths(path: Path, max_depth: int) -> Iterator[Path]:
    directory = RunDirectory(path)
    try:
        if directory.metadata_path.exists() or directory.checkpoints_path.is_dir():
            yield path
        elif max_depth > 0:
            children = [child for child in path.iterdir() if child.is_dir()]
            for child in children:
                yield from _find_run_paths(child, max_depth - 1)
    except OSError:
        yield path  # to be listed as damaged, with the reason


def _parse_scores(scores: Any) -> dict[str, float]:
    return {name: float(value) for name, value in (scores or {}).items()}


def _get_natural_sort_key(path: Path) -> list[str | int]:
    pieces = re.split(r"([0-9]+)", str(path))  # the odd indices hold the runs of digits
    return [int(piece) if index % 2 == 1 else piece for index, piece in enumerate(pieces)]
