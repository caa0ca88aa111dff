import io

import pytest
from rich.console import Console

from mlcli.cli.ui.tables import print_long_table


@pytest.mark.parametrize(
    ("is_terminal", "expected_lines"),
    [(True, ["a/long/path", "        2"]), (False, ["a/long/path  2"])],
    ids=["terminal", "file"],
)
def test_row_wraps_after_a_long_first_cell_only_in_a_terminal(is_terminal, expected_lines, monkeypatch):
    stream = io.StringIO()
    console = Console(file=stream, force_terminal=is_terminal, width=9, soft_wrap=True)
    monkeypatch.setattr("mlcli.cli.ui.tables.stdout_console", console)
    print_long_table(["run", "n"], [["a", "1"], ["a/long/path", "2"]], text_column_count=1)
    assert stream.getvalue().splitlines()[3:] == expected_lines
