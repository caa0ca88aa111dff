import pytest

TRAINED_RUNS = ["format-1", "format-1-regression", "format-1-images", "format-1-text", "format-2", "format-2-table"]
ALL_RUNS = [*TRAINED_RUNS, "format-1-onnx"]
TOLERANCE = 2e-5  # NumPy's kernels round differently on different CPUs


def assert_json_matches(actual, expected):
    """Floats are compared with a tolerance, and `actual` may have additional keys."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_json_matches(actual[key], value)
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_json_matches(actual_item, expected_item)
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=TOLERANCE, abs=TOLERANCE)
    else:
        assert actual == expected
