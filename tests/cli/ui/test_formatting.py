import pytest

from mlcli.cli.ui.formatting import escape_multiline_text, escape_text, format_main_score
from mlcli.report.scores import format_score_columns
from mlcli.runs.summary import RunSummary
from mlcli.training.metrics import format_score
from mlcli.utils.formatting import format_duration, format_quantity


def test_only_non_printable_characters_are_escaped():
    assert escape_text("春\u3000\\\x1b\n\u202e\udc80") == "春\u3000\\\\x1b\\n\\u202e\\udc80"
    assert escape_multiline_text("a\tb\nc\x00") == "a   b\nc\\x00"


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [(0.01234, "12.3 ms"), (0.9994, "999 ms"), (0.9996, "1.0 s"), (61, "1 min 01 s"), (3720, "1 h 02 min")],
)
def test_duration_uses_the_largest_fitting_unit(seconds, expected):
    assert format_duration(seconds) == expected


@pytest.mark.parametrize(
    ("value", "expected"), [(0, "0 B"), (999, "999 B"), (999.5, "1 kB"), (1234567, "1.23 MB"), (5e15, "5e+03 TB")]
)
def test_quantity_has_three_digits_and_an_si_prefix(value, expected):
    assert format_quantity(value, "B") == expected


@pytest.mark.parametrize(
    ("metric_name", "value", "expected"),
    [
        ("val_accuracy", 0.5, "50.00%"),
        ("perplexity", 123.456, "123.5"),
        ("loss", 0.5, "0.5000"),
        ("loss", 1e-5, "1e-05"),
        ("mae", 12345.6, "12,346"),
    ],
)
def test_score_format_depends_on_metric_and_magnitude(metric_name, value, expected):
    assert format_score(metric_name, value) == expected


def test_main_score_prefers_a_metric_to_the_loss():
    assert format_main_score({"loss": 0.5, "accuracy": 0.25}) == "accuracy 25.00%"
    assert format_main_score({}) == "-"


def test_score_columns_mark_missing_scores():
    runs = [RunSummary("a", "finished", validation={"loss": 1.0}), RunSummary("b", "finished", test={"mae": 2.0})]
    columns = format_score_columns(runs)
    assert columns == {"validation loss": ["1.0000", "-"], "test mae": ["-", "2.0000"]}
