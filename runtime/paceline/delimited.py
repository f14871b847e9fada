"""Tables of text as people and programs save them, read as a stream.

    table = delimited.read("edges.csv.gz", is_header=lambda names: "time" in names)
    for line, text in table.rows:
        cells = table.cells(text)

xopen finds the compression, and CleverCSV the separator. A row that holds data is never skipped in
silence. A fault is a ValueError, which names the line but leaves the file's name to the caller.
"""

import csv
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from paceline.common.log import logger

try:
    from clevercsv.consistency import ConsistencyDetector
    from clevercsv.dialect import SimpleDialect
    from xopen import xopen
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "reading files needs CleverCSV and xopen: pip install clevercsv xopen", name=error.name
    ) from None

__all__ = ["Table", "lines", "read"]

Row = tuple[int, str]
"""A line's number, and its text."""

_SEPARATORS = "\t;,|"
"""Of those that fit equally well, the first is taken."""
_FILLING = _SEPARATORS + ' "\n\xa0\x1a'
_SAMPLE_ROWS, _SAMPLE_WIDTH = 50, 4096
# A time of day belongs to the date before it, though a blank stands between them.
_WORD = re.compile(
    r'"(?P<quoted>[^"]*)"(?!\S)'
    r"|(?P<plain>\d{4}[-/]\d\d[-/]\d\d \d\d:\d\d\S*(?: UTC| [+-]\d\d:?\d\d)?(?!\S)|\S+)"
)


class Table:
    """One pass over a table. Listing a row is cheap, and cutting it into cells is a second step."""

    separator: str
    """A space stands for any run of blanks."""
    comments: list[Row]
    """Those above the first row."""
    header: Row | None
    rows: Iterator[Row]
    """Without comments, empty rows, the header and what stands above it."""

    def __init__(
        self,
        numbered: Iterator[Row],
        is_header: Callable[[list[str]], bool],
        separator: str | None,
        marks: tuple[str, ...],
    ) -> None:
        head = _head(numbered, marks)
        self.separator = separator or _find_separator(
            [text[:_SAMPLE_WIDTH] for _, text in head if _has_content(text, marks)]
        )
        self.comments, self._has_warned = [], False
        rows = self._records(itertools.chain(head, numbered), marks, len(head))
        first = list(itertools.islice(rows, _SAMPLE_ROWS))
        self.header = self._find_header(first, is_header)
        last, names = self.header or (0, None)
        # Files that were joined repeat the header.
        self.rows = (r for r in itertools.chain(first, rows) if r[0] > last and r[1] != names)
        start = next((line for line, _ in first if line > last), len(head))
        self.comments = [row for row in self.comments if row[0] < start]

    def cells(self, text: str) -> list[str]:
        """The cells of a row, without quotes and without the blanks around them."""
        return _cells(text, self.separator)

    def _records(self, numbered: Iterator[Row], marks: tuple[str, ...], head: int) -> Iterator[Row]:
        for line, text in numbered:
            if text.lstrip().startswith(marks):
                self._note_comment(line, text.strip(), keep=line <= head)
            elif text.strip(_FILLING):
                if '"' in text and text.count('"') % 2:
                    text = self._continued(line, text, numbered)
                yield line, text.removesuffix("\n")

    def _continued(self, line: int, text: str, numbered: Iterator[Row]) -> str:
        """A row whose quoted cell goes on over several lines."""
        parsed, kept = itertools.tee(itertools.chain([text], (more for _, more in numbered)))
        reader = csv.reader(parsed, delimiter=self.separator, skipinitialspace=True, strict=True)
        try:
            next(reader)
        except csv.Error as error:
            raise ValueError(f"line {line}: a quote is not closed ({error})") from None
        return "".join(itertools.islice(kept, reader.line_num))

    def _note_comment(self, line: int, text: str, *, keep: bool) -> None:
        if keep:
            self.comments.append((line, text))
        if not self._has_warned and re.match(r"#\w", text) and _holds_data(self.cells(text)):
            self._has_warned = True
            logger.warning(
                "comments look like rows, from line %d on. Quote a cell that starts with #.", line
            )

    def _find_header(self, rows: list[Row], is_header: Callable[[list[str]], bool]) -> Row | None:
        """The first row that the caller knows, or else a full row of words just above the data.

        CSV libraries go by the columns' types, and so drop a first row that has one bad cell.
        """
        above = None
        for row in rows:
            if is_header(cells := self.cells(row[1])):
                return row
            if _holds_data(cells):
                return above
            above = row if _is_full(cells) else None
        return None


def read(
    source: str | os.PathLike[str] | Iterable[Row],
    *,
    is_header: Callable[[list[str]], bool],
    separator: str | None = None,
    encoding: str = "utf-8",
    comments: tuple[str, ...] = ("#", "%", "//"),
) -> Table:
    """Open a table of three columns or more, from a file or from what `lines` gives.

    Args:
        is_header: Whether these cells are the columns' names. What stands above them is a title.
        separator: One character, for a file that has several readings.
        encoding: The file's, if it is not UTF-8.
        comments: What starts a line that is no row.
    """
    if separator is not None and len(separator) != 1:
        raise ValueError(f"separator must be one character, not {separator!r}")
    numbered = lines(source, encoding) if isinstance(source, str | os.PathLike) else iter(source)
    return Table(numbered, is_header, separator, comments)


def lines(path: str | os.PathLike[str], encoding: str = "utf-8") -> Iterator[Row]:
    """The numbered lines of a file, which may be compressed."""
    line = 0
    # Without its name the content decides: browsers unpack a .gz and keep the suffix.
    with Path(path).open("rb") as named, open(named.fileno(), "rb", closefd=False) as file:
        try:
            with xopen(file, "rt", encoding=encoding, threads=0) as texts:
                for line, text in enumerate(texts, 1):
                    if "\0" in text:
                        raise ValueError(f"line {line}: a NUL shows that {_not_text(encoding)}")
                    yield line, text.removeprefix("\ufeff")
        except UnicodeError as error:
            if isinstance(error, UnicodeDecodeError):  # A block of lines is decoded at a time.
                line += error.object.count(b"\n", 0, error.start)
            raise ValueError(f"line {line + 1}: {_not_text(encoding)}") from None
        except (LookupError, ValueError) as error:
            raise ValueError(str(error)) from None
        except Exception as error:  # Each kind of compression has errors of its own.
            raise ValueError(f"it is damaged or cut short after line {line}: {error}") from None


def _not_text(encoding: str) -> str:
    return (
        f"this is not text in {encoding}. Save it as CSV in UTF-8, or give its encoding, such as "
        '"utf-16" or "cp1252".'
    )


def _head(numbered: Iterator[Row], marks: tuple[str, ...]) -> list[Row]:
    head, count = [], 0
    for row in numbered:
        head.append(row)
        if (count := count + _has_content(row[1], marks)) == _SAMPLE_ROWS:
            break
    return head


def _has_content(text: str, marks: tuple[str, ...]) -> bool:
    return bool(text.strip(_FILLING)) and not text.lstrip().startswith(marks)


def _find_separator(texts: list[str]) -> str:
    """CleverCSV's choice. Blanks are left to last, since names and dates hold them too."""
    rows = {s: [_cells(text, s) for text in texts] for s in _SEPARATORS}
    usable = [s for s in _SEPARATORS if 3 * sum(map(_is_full, rows[s])) > len(texts)]
    usable = [s for s in usable if any(map(_holds_data, rows[s]))] or usable
    dialects = [SimpleDialect(separator, '"', "") for separator in usable]
    scores = ConsistencyDetector().compute_consistency_scores("".join(texts), dialects)
    return str(max(dialects, key=lambda d: scores[d].Q or 0).delimiter) if dialects else " "


def _cells(text: str, separator: str) -> list[str]:
    if separator == " ":
        if '"' not in text and ":" not in text:
            return text.split()
        return [(word["plain"] or word["quoted"]).strip() for word in _WORD.finditer(text)]
    if '"' not in text:
        return list(map(str.strip, text.split(separator)))
    try:
        cells = next(csv.reader([text], delimiter=separator, skipinitialspace=True))
    except csv.Error as error:
        raise ValueError(f"cannot cut {text[:40]!r} into cells: {error}") from None
    return list(map(str.strip, cells))


def _is_full(cells: list[str]) -> bool:
    """A title has one cell, and a note on an export has two."""
    return sum(map(bool, cells)) >= 3


def _holds_data(cells: list[str]) -> bool:
    return _is_full(cells) and any(re.match(r"[-+.]?\d", cell) for cell in cells)
