import json

import pytest

from mlcli.report.curves import StreamingCurve, downsample_curve, needs_log_scale
from mlcli.runs.metrics_log import read_curves


def test_step_rows_take_precedence_and_corrupt_rows_are_skipped(tmp_path):
    rows = [
        {"kind": "step", "step": 1, "loss": 3.0},
        {"kind": "step", "step": 2, "loss": float("nan")},
        {"step": 2, "epoch": 1, "loss": 2.5, "val_loss": 2.0},
    ]
    (tmp_path / "metrics.jsonl").write_text("\n".join(map(json.dumps, rows)) + '\n{"step": 3, "lo')
    assert read_curves(tmp_path) == {"loss": [(1, 3.0)], "val_loss": [(2, 2.0)]}


def test_downsampling_returns_the_last_step_and_mean_of_each_bucket():
    curve = [(1, 1.0), (2, 3.0), (3, 4.0), (4, 5.0), (5, 9.0)]
    assert downsample_curve(curve, 2) == [(2, 2.0), (5, 6.0)]
    assert downsample_curve(curve, 5) == curve
    assert downsample_curve([], 5) == []


def test_streaming_curve_equals_downsampling_of_the_full_curve():
    full_curve = [(step, float(step % 7)) for step in range(1, 2401)]
    streaming_curve = StreamingCurve()
    for step, value in full_curve:
        streaming_curve.append(step, value)
    expected = downsample_curve(full_curve, 300)  # buckets of 8 steps
    assert streaming_curve.points == [pytest.approx(point) for point in expected]


@pytest.mark.parametrize(
    ("metric_name", "values", "expected"),
    [
        ("val_loss", [2.1, 0.1], True),
        ("perplexity", [5000, 100], True),
        ("loss", [1.9, 0.1], False),
        ("loss", [2.1, 0.0], False),
        ("accuracy", [0.01, 0.99], False),
    ],
)
def test_only_a_positive_loss_with_a_wide_range_needs_a_log_scale(metric_name, values, expected):
    assert needs_log_scale(metric_name, values) == expected
