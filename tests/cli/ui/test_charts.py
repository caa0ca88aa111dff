import re

import pytest

from mlcli.cli.ui.charts import render_line_chart, render_sparkline


def test_curves_on_the_edges_are_drawn_and_end_in_their_numbers():
    chart = render_line_chart("loss", [[(0, 2.0), (10, 2.0)], [], [(0, 1.0), (5, 1.0)]])
    _title, top_row, *middle_rows, bottom_row, _step_axis = chart.plain.split("\n")
    assert re.fullmatch(r" +2 \|⠉+1", top_row)
    assert re.fullmatch(r" +1 \|⣀+⡀?3", bottom_row)
    assert all(row.endswith("|") for row in middle_rows)


@pytest.mark.parametrize("values", [[0, 0], [1, 1], [-3, 7], [1e-9, 40], [0.11, 2.9], [0.981, 0.992], [1e-3, 1e30]])
def test_value_axis_spans_the_curve(values):
    rows = render_line_chart("loss", [list(enumerate(values))]).plain.split("\n")[1:-1]
    top_tick = float(rows[0].partition("|")[0])
    bottom_tick = float(rows[-1].partition("|")[0])
    assert bottom_tick <= min(values) <= max(values) <= top_tick
    assert bottom_tick < top_tick


def test_sparkline_uses_a_log_scale_for_positive_values():
    assert render_sparkline([(step, 2.0**-step) for step in range(8)], width=20) == "█▇▆▅▄▃▂▁"


def test_sparkline_is_downsampled_to_its_width():
    assert render_sparkline([(step, -step) for step in range(60)], width=6, ascii_only=True) == "#*=-._"
