"""Columns of plain text, as kubectl prints them. rich's own take a millisecond for each row."""

from collections.abc import Iterable, Sequence

from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, RenderResult
from rich.segment import Segment
from rich.style import Style

from paceline_cli import terminal


class Columns:
    def __init__(self, headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
        self._rows = [[*map(_in_one_line, row)] for row in (headings, *rows)]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        widths = [max(map(cell_len, column)) + 2 for column in zip(*self._rows, strict=True)]
        heading, *lines = ("".join(map(_padded, row, widths)).rstrip() + "\n" for row in self._rows)
        yield Segment(heading, Style(bold=True))
        yield Segment("".join(lines))


def _in_one_line(cell: str) -> str:
    return cell if cell.isprintable() else " ".join(terminal.plain(cell).split())


def _padded(cell: str, width: int) -> str:
    return cell + " " * (width - cell_len(cell))
