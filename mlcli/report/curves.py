"""Preparation of training curves for plotting."""

import itertools
from collections.abc import Sequence

from mlcli.runs.metrics_log import CurvePoints
from mlcli.training.metrics import LOSS, VALIDATION_PREFIX, get_metric

_LOG_SCALE_MIN_RATIO = 20  # of the largest value to the smallest
_STREAMING_CAPACITY = 512  # points; even, so that merging in pairs leaves equal buckets


def needs_log_scale(metric_name: str, values: Sequence[float]) -> bool:
    """Return whether a positive loss spans so wide a range that a linear axis would show only its initial drop."""
    is_loss = metric_name.removeprefix(VALIDATION_PREFIX) == LOSS
    if not is_loss and not get_metric(metric_name).allows_log_scale:
        return False
    return 0 < min(values) < max(values) / _LOG_SCALE_MIN_RATIO


def downsample_curve(curve: CurvePoints, max_points: int) -> CurvePoints:
    """Split a curve into at most `max_points` buckets of near-equal size, and return (last step, mean) of each."""
    if len(curve) <= max_points:
        return list(curve)
    boundaries = [len(curve) * index // max_points for index in range(max_points + 1)]
    points = []
    for start, stop in itertools.pairwise(boundaries):
        last_step, _ = curve[stop - 1]
        mean = sum(value for _, value in curve[start:stop]) / (stop - start)
        points.append((last_step, mean))
    return points


class StreamingCurve:
    """A curve that is downsampled as it grows, in bounded memory. The bucket size doubles whenever it is full.

    Attributes:
        points: The (last step, mean) of each bucket. The last bucket may be incomplete.
    """

    def __init__(self) -> None:
        self.points: CurvePoints = []
        self._bucket_size = 1
        self._value_count = 0

    def append(self, step: int, value: float) -> None:
        if self._value_count == _STREAMING_CAPACITY * self._bucket_size:
            self.points = downsample_curve(self.points, _STREAMING_CAPACITY // 2)
            self._bucket_size *= 2
        index_in_bucket = self._value_count % self._bucket_size
        if index_in_bucket == 0:
            self.points.append((step, value))
        else:
            _, mean = self.points[-1]
            self.points[-1] = (step, mean + (value - mean) / (index_in_bucket + 1))
        self._value_count += 1
