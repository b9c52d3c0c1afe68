"""Plain tables for the commands' answers."""

from collections.abc import Iterator, Sequence

from rich.cells import cell_len

from mfu_meter.base.text import printable


def print_table(rows: Sequence[Sequence[str]], text_columns: int = 1) -> None:
    print(*table_lines(rows, text_columns), sep="\n")


def table_lines(rows: Sequence[Sequence[str]], text_columns: int = 1) -> Iterator[str]:
    """The first columns are set left and the rest right. No cell is ever cut, whatever the terminal's width."""
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        gaps = (" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True))
        cells = (
            cell + gap if index < text_columns else gap + cell
            for index, (cell, gap) in enumerate(zip(row, gaps, strict=True))
        )
        yield "  ".join(cells).rstrip()
