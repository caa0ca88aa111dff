"""Tables in one style: left-aligned text columns, then right-aligned number columns, and a rule under the header."""

from collections.abc import Mapping, Sequence

from rich import box
from rich.cells import cell_len
from rich.segment import Segment, Segments
from rich.style import Style
from rich.table import Column, Table

from mlcli.cli.ui.console import stdout_console
from mlcli.cli.ui.formatting import escape_text

_COLUMN_SEPARATOR = "  "


def create_table(*headers: str, text_column_count: int = 1) -> Table:
    """Create an empty Rich table. In a narrow terminal, text wraps and numbers do not."""
    text_columns = [Column(header, justify="left", overflow="fold") for header in headers[:text_column_count]]
    number_columns = [Column(header, justify="right", no_wrap=True) for header in headers[text_column_count:]]
    return Table(
        *text_columns, *number_columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True
    )


def print_long_table(
    headers: Sequence[str],
    rows: Sequence[Sequence[str]],
    text_column_count: int,
    cell_colors: Mapping[str, str] | None = None,
) -> None:
    """Print a table without Rich's layout, which takes a second for a thousand rows.

    Args:
        headers: The column headers.
        rows: The cells of each row.
        text_column_count: The number of leading columns that are left-aligned.
        cell_colors: The color of a cell, keyed by its text.
    """
    cell_colors = cell_colors or {}
    headers = [escape_text(header) for header in headers]
    rows = [[escape_text(cell) for cell in row] for row in rows]

    widths = [max(map(cell_len, column)) for column in zip(headers, *rows, strict=True)]
    other_columns_width = sum(len(_COLUMN_SEPARATOR) + width for width in widths[1:])
    if stdout_console.is_terminal:  # in a file or a pipe, each row stays on one line for grep
        available_width = max(stdout_console.width - other_columns_width, cell_len(headers[0]))
        widths[0] = min(widths[0], available_width)
    rule_character = "-" if stdout_console.options.ascii_only else "─"
    rule = rule_character * min(widths[0] + other_columns_width, stdout_console.width)

    segments = [Segment(text, Style(bold=True)) for text in _align_cells(headers, widths, text_column_count)]
    segments.append(Segment(f"\n{rule}\n"))
    for row in rows:
        for cell, text in zip(row, _align_cells(row, widths, text_column_count), strict=True):
            segments.append(Segment(text, Style.parse(cell_colors.get(cell, "none"))))
        segments.append(Segment.line())
    stdout_console.print(Segments(segments))


def _align_cells(row: Sequence[str], widths: Sequence[int], text_column_count: int) -> list[str]:
    """Pad each cell to its column's width. After a cell that is too wide, the row continues on a new line."""
    aligned_cells = []
    for index, (cell, width) in enumerate(zip(row, widths, strict=True)):
        spare_width = width - cell_len(cell)
        padding = " " * spare_width if spare_width >= 0 else "\n" + " " * width
        text = cell + padding if index < text_column_count else padding + cell
        aligned_cells.append(_COLUMN_SEPARATOR + text if index > 0 else text)
    return aligned_cells
