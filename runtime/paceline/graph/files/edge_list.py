"""Parsing a timestamped edge list. A row is read right, or named in an error."""

import itertools
import re
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from paceline.common.log import logger
from paceline.graph.files import values

if TYPE_CHECKING:
    from paceline.delimited import Row, Table

Roles = tuple[str | None, ...]

_NAMES = {
    "source": "source src from sender u i node1 start origin",
    "target": "target dst dest destination to receiver recipient v j node2 end tgt",
    "time": "time timestamp ts t date datetime unixts unixtime epoch day snapshot createdat",
    "weight": "weight weights w count",
}
_NEEDED = ("source", "target", "time")
_REMARK = re.compile(r'(?<=\S)\s+#\s[^"]*\Z')
_SPOILED = re.compile(
    r"nan|n/?a|<na>|null|none|-?inf|\\n|[-?]|#.*|[\d.,]+e[+-]\d+|\d{1,3}([,.\s]\d{3})+",
    re.IGNORECASE,
)
_SAY_COLUMNS = 'Say what they hold, as in columns=["source", "target", "weight", "time"].'


@dataclass
class Edges:
    names: dict[str, int] = field(default_factory=dict)
    """Node ids, numbered as they first appear."""
    ends: "array[int]" = field(default_factory=lambda: array("q"))
    """Source and target in turn."""
    times: "array[float]" = field(default_factory=lambda: array("d"))
    weights: "array[float]" = field(default_factory=lambda: array("d"))
    lines: "array[int]" = field(default_factory=lambda: array("q"))
    dated: bool = False
    """The times were written as dates, and are now Unix time."""

    def line_of(self, name: str) -> int:
        return self.lines[self.ends.index(self.names[name]) // 2]


def check_columns(columns: Sequence[str | None] | None) -> Roles | None:
    if columns is None:
        return None
    given = [role for role in columns if role is not None]
    if not {*_NEEDED} <= {*given} <= {*_NAMES} or len({*given}) < len(given):
        raise ValueError(
            'columns must list "source", "target", "time" and perhaps "weight" once each, with '
            f"None for other columns, not {columns!r}"
        )
    return tuple(columns)


def without_remarks(lines: Iterable["Row"]) -> Iterator["Row"]:
    return ((n, _REMARK.sub("\n", text) if "#" in text else text) for n, text in lines)


def is_header(cells: list[str]) -> bool:
    roles = set(map(_role, cells))
    named = "time" in roles or {"source", "target"} <= roles
    return named and sum(map(bool, cells)) >= 3 and not any(map(values.is_time, cells))


def parse(table: "Table", roles: Roles | None) -> Edges:
    if (first := next(table.rows, None)) is None:
        raise ValueError("it has no edges")
    if table.header and not is_header(table.cells(table.header[1])):
        logger.warning("taking line %d for a header: %r", *table.header)
    edges = _edges(table, itertools.chain([first], table.rows), roles or _roles(table, first))
    _check_ids(edges)
    return edges


def _roles(table: "Table", first: "Row") -> Roles:
    """What each column holds: by the header, by a comment that names them, or by their order."""
    if table.header and is_header(names := table.cells(table.header[1])):
        return _named(_trimmed(names), table.header[0])
    cells = _trimmed(table.cells(first[1]))
    for _, comment in table.comments:
        roles = tuple(map(_role, re.findall(r"[^\s,;|#%/]+", re.sub(r"\(.*?\)", "", comment))))
        if len(roles) == len(cells) and all(roles.count(role) == 1 for role in _NEEDED):
            return roles
    return _ordered(cells, first[0])


def _trimmed(cells: list[str]) -> list[str]:
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _role(name: str) -> str | None:
    word = re.sub(r"\(.*\)|[^a-z0-9]", "", name.lower())
    stem = re.sub(r"(node|user)?id$|node$|user$", "", word)
    return next((role for role, names in _NAMES.items() if {word, stem} & {*names.split()}), None)


def _named(header: list[str], number: int) -> Roles:
    roles = list(map(_role, header))
    others = [place for place, role in enumerate(roles) if role is None and header[place]]
    if len(others) == 2 and "source" not in roles and "target" not in roles:
        roles[others[0]], roles[others[1]] = "source", "target"
    elif len(roles) == 3 and len(others) == 1 and "time" not in roles:
        roles[others[0]] = "time"
    for role in _NAMES:
        if roles.count(role) > 1 or (role in _NEEDED and role not in roles):
            raise ValueError(
                f"line {number}: cannot tell which of the columns {header} is the {role}. "
                + _SAY_COLUMNS
            )
    if unused := [name for name, role in zip(header, roles, strict=True) if name and not role]:
        logger.warning(
            "line %d: the column(s) %s are not used. To take one for the weight, pass columns.",
            *(number, ", ".join(map(repr, unused))),
        )
    return tuple(roles)


def _ordered(row: list[str], number: int) -> Roles:
    moments = [values.date(text) is not None or (values.number(text) or 0) >= 1e8 for text in row]
    if len(row) < 3 or (len(row) == 3 and (moments[2] or not any(moments))):
        return _NEEDED
    if len(row) == 4 and moments[2] != moments[3]:
        return ("source", "target", *(("time", "weight") if moments[2] else ("weight", "time")))
    raise ValueError(f"line {number}: cannot tell which of {row} is the time. {_SAY_COLUMNS}")


def _edges(table: "Table", rows: Iterable["Row"], roles: Roles) -> Edges:
    source, target, time = map(roles.index, _NEEDED)
    weight = roles.index("weight") if "weight" in roles else None
    edges = Edges()
    names, ends, width = edges.names, edges.ends, len(roles)
    for line, text in rows:
        try:
            if len(cells := table.cells(text)) != width:
                cells = _fitted(cells, text, roles, table.separator)
            if not (cells[source] and cells[target]):
                raise ValueError("a node id is empty")
            if (amount := 1.0 if weight is None else values.number(cells[weight])) is None:
                raise ValueError("the weight is not a finite number with a point for decimals")
            edges.times.append(_time(cells[time], edges))
        except ValueError as error:
            advice = "" if edges.times else _advice(table)
            raise ValueError(f"line {line}: {error}: {text.strip()[:120]!r}{advice}") from None
        ends.append(names.setdefault(cells[source], len(names)))
        ends.append(names.setdefault(cells[target], len(names)))
        edges.weights.append(amount)
        edges.lines.append(line)
    return edges


def _advice(table: "Table") -> str:
    """A fault in the first row may lie in how the file was understood."""
    return (
        f". If this is a title or a note, start it with #. If {table.separator!r} does not "
        "separate the columns, pass separator."
    )


def _fitted(cells: list[str], text: str, roles: Roles, separator: str) -> list[str]:
    """Some programs add separators to a row's end, and others leave off those of empty cells."""
    if separator == "\t" and not ("\t" in text and " " in text) and len(text.split()) == len(roles):
        return text.split()  # Typed by hand, with spaces or with several tabs.
    count = len(_trimmed(cells))
    # Between blanks, nothing shows which cell is missing.
    if count > len(roles) or any(roles[count:]) or separator == " ":
        needed = ", ".join(role or "another" for role in roles)
        raise ValueError(f"expected {len(roles)} fields ({needed}), not {count}")
    return cells


def _time(text: str, edges: Edges) -> float:
    time = values.number(text)
    dated = time is None
    if time is None and (time := values.date(text)) is None:
        raise ValueError(
            f"the time {text!r} is neither a number nor ISO 8601, such as 2024-01-31 or "
            "2024-01-31T12:00:00Z"
        )
    if not edges.times:
        edges.dated = dated
    elif dated != edges.dated:
        raise ValueError(f"times mix numbers and dates (compare line {edges.lines[0]})")
    return time


def _check_ids(edges: Edges) -> None:
    """Find what stray quotes made of several rows, or a spreadsheet of a missing or long number."""
    if joined := next((name for name in edges.names if "\n" in name), None):
        raise ValueError(f"line {edges.line_of(joined)}: a quoted node id holds a line break")
    others = [name for name in edges.names if not values.whole(name)]
    if 0 < len(others) < len(edges.names) and all(map(_SPOILED.fullmatch, others)):
        line = edges.line_of(others[0])
        raise ValueError(f"line {line}: node ids are whole numbers, but one is {others[0]!r}")
