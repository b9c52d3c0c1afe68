"""Plain tables for the commands' answers."""

from collections.abc import Sequence

from rich.cells import cell_len

from mfu_meter.base.text import printable


def print_table(rows: Sequence[Sequence[str]]) -> None:
    """The first column is set left and the rest right. No cell is ever cut, whatever the terminal's width."""
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for first, *rest in rows:
        cells = (" " * (width - cell_len(cell)) + cell for cell, width in zip(rest, widths[1:], strict=True))
        print("  ".join([first + " " * (widths[0] - cell_len(first)), *cells]).rstrip())
