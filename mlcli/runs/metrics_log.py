"""The rows of a run's metrics.jsonl, and the curves that are read from them."""

import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

from mlcli.runs.directory import RunDirectory
from mlcli.training.state import Progress

CurvePoints = list[tuple[int, float]]  # (step, value), in step order
RowKind = Literal["step", "epoch"]

_POSITION_KEYS = ("kind", "epoch", "step", "seconds")
# About the range of float32. Chart axes cannot be computed beyond it.
_MIN_MAGNITUDE = 1e-38
_MAX_MAGNITUDE = 1e38


def create_row(kind: RowKind, progress: Progress, scores: Mapping[str, float]) -> dict[str, Any]:
    """Return one row of the log. Its keys are part of the run format."""
    return {
        "kind": kind,
        "epoch": progress.epoch,
        "step": progress.step,
        "seconds": round(progress.seconds, 3),
        "lr": progress.lr,
        **{name: None if math.isnan(score) else score for name, score in scores.items()},  # JSON has no NaN
    }


def read_curves(run: Path) -> dict[str, CurvePoints]:
    """Return a curve for each logged name, such as loss, val_loss or lr.

    A name that occurs in step rows is read from those alone, because they are more frequent than epoch rows.
    """
    step_curves: dict[str, dict[int, float]] = {}
    epoch_curves: dict[str, dict[int, float]] = {}
    for row in _read_valid_rows(RunDirectory(run).metrics_path):
        curves = step_curves if row.get("kind") == "step" else epoch_curves
        for name, value in row.items():
            is_plottable = isinstance(value, int | float) and abs(value) < _MAX_MAGNITUDE
            if is_plottable and name not in _POSITION_KEYS:
                curve = curves.setdefault(name, {})
                curve[row["step"]] = value if abs(value) > _MIN_MAGNITUDE else 0.0
    return {name: sorted(curve.items()) for name, curve in (epoch_curves | step_curves).items()}


def _read_valid_rows(path: Path) -> Iterator[dict[str, Any]]:
    if not path.is_file():
        return
    for line in path.read_bytes().splitlines():
        try:
            row = json.loads(line)
        except ValueError, RecursionError:
            continue  # a crash can leave a partial line
        if isinstance(row, dict) and isinstance(row.get("step"), int) and 0 <= row["step"] < _MAX_MAGNITUDE:
            yield row
