"""Parsing a timestamped edge list. A row is read right, or named in an error."""

import itertools
import re
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from paceline.common.log import logger
from paceline.graph.files import fields

Roles = tuple[str | None, ...]
_Line = tuple[int, str]

_NAMES = {
    "source": "source src from sender u i node1 start origin",
    "target": "target dst dest destination to receiver recipient v j node2 end tgt",
    "time": "time timestamp ts t date datetime unixts unixtime epoch day snapshot createdat",
    "weight": "weight weights w count",
}
_NEEDED = ("source", "target", "time")
_COMMENTS = ("#", "%", "//")
_REMARK = re.compile(r'\s+#\s[^"]*$')
WHOLE = re.compile(r"\d+(\.0+)?")
_SPOILED = re.compile(r"nan|n/?a|<na>|null|none|-?inf|\\n|[-?]|#.*|[\d.,]+e[+-]\d+", re.IGNORECASE)
_HEAD = 50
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


def parse(text: Iterable[str], roles: Roles | None) -> Edges:
    comments: list[_Line] = []
    lines = _content(text, comments)
    head = list(itertools.islice(lines, _HEAD))
    delimiter = fields.find_delimiter([line for _, line in head])
    roles, skipped = _layout(head, comments, delimiter, roles)
    edges = Edges()
    reader = _RowReader(edges, roles, delimiter, header=head[skipped - 1][1] if skipped else None)
    for number, line in itertools.chain(head[skipped:], lines):
        try:
            reader.add(number, line)
        except ValueError as error:
            raise ValueError(f"line {number}: {error}: {line.strip()[:120]!r}") from None
    if not edges.times:
        raise ValueError("it has no edges")
    _check_ids(edges)
    _warn_of_hashtags(comments, delimiter, roles)
    return edges


def _content(text: Iterable[str], comments: list[_Line]) -> Iterator[_Line]:
    for number, line in enumerate(text, 1):
        if line.lstrip().startswith(_COMMENTS):
            comments.append((number, line.strip()))
        elif line.strip(' \t\n,;|"\xa0\x1a'):
            yield number, (_REMARK.sub("", line) if "#" in line else line).rstrip("\n")


def _layout(
    head: list[_Line], comments: list[_Line], delimiter: str | None, given: Roles | None
) -> tuple[Roles, int]:
    """What each column holds, and how many lines come before the first edge."""
    rows = [fields.split(line, delimiter) for _, line in head]
    if not rows:
        raise ValueError("it has no edges")
    for place, row in enumerate(rows):
        if "time" in map(_role, row) and len(row) >= 3 and not any(map(fields.is_time, row)):
            return given or _named(row, head[place][0]), place + 1
        if len(row) >= 3 and any(map(fields.is_time, row[1:])):
            break  # An edge, so what came before it is no title.
    skipped = int(len(rows) > 1 and len(rows[0]) >= 3 and not re.search(r"\d", rows[0][-1]))
    if skipped := skipped and not any(map(fields.is_time, rows[0])):
        logger.warning("taking line %d for a header: %r", *head[0])
    number, first = head[skipped][0], rows[skipped]
    if given:
        return given, skipped
    if skipped and {"source", "target"} <= set(roles := tuple(map(_role, rows[0]))):
        if roles.count(None) == 1:
            return tuple(role or "time" for role in roles), skipped
        raise ValueError(f"line {head[0][0]}: no column is named as the time. {_SAY_COLUMNS}")
    for _, comment in (entry for entry in comments if entry[0] < number):
        names = comment.lstrip("#%/ ")
        roles = tuple(map(_role, fields.split(names, fields.find_delimiter([names]))))
        if len(roles) == len(first) and all(roles.count(role) == 1 for role in _NEEDED):
            return roles, skipped
    return _guessed(first, number), skipped


def _role(name: str) -> str | None:
    word = re.sub(r"\(.*\)|[^a-z0-9]", "", name.lower())
    stem = re.sub(r"(node|user)?id$|node$|user$", "", word)
    return next((role for role, names in _NAMES.items() if {word, stem} & {*names.split()}), None)


def _named(header: list[str], number: int) -> Roles:
    roles = list(map(_role, header))
    others = [place for place, role in enumerate(roles) if role is None and header[place]]
    if len(others) == 2 and "source" not in roles and "target" not in roles:
        roles[others[0]], roles[others[1]] = "source", "target"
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


def _guessed(row: list[str], number: int) -> Roles:
    moments = [fields.date(text) is not None or (fields.number(text) or 0) >= 1e8 for text in row]
    if len(row) < 3 or (len(row) == 3 and (moments[2] or not any(moments))):
        return _NEEDED
    if len(row) == 4 and moments[2] != moments[3]:
        return ("source", "target", *(("time", "weight") if moments[2] else ("weight", "time")))
    raise ValueError(f"line {number}: cannot tell which of {row} is the time. {_SAY_COLUMNS}")


class _RowReader:
    def __init__(
        self, edges: Edges, roles: Roles, delimiter: str | None, *, header: str | None
    ) -> None:
        self._edges, self._delimiter, self._header = edges, delimiter, header
        self._source, self._target, self._time = map(roles.index, _NEEDED)
        self._weight = roles.index("weight") if "weight" in roles else None
        self._most = len(roles)
        used = [place for place, role in enumerate(roles) if role]
        self._least = used[-1] + 1 if delimiter else len(roles)
        self._needed = ", ".join(role or "another" for role in roles)

    def add(self, number: int, line: str) -> None:
        if line == self._header:  # As where files were joined.
            return
        row = fields.split(line, self._delimiter)
        if not self._least <= len(row) <= self._most:
            # Tabs and spaces are often mixed.
            row = fields.split(line, None) if self._delimiter == "\t" else row
            if len(row) != self._most:
                raise ValueError(f"expected {self._most} fields ({self._needed}), not {len(row)}")
        edges = self._edges
        if not (row[self._source] and row[self._target]):
            raise ValueError("a node id is empty")
        weight = 1.0 if self._weight is None else fields.number(row[self._weight])
        if weight is None:
            raise ValueError("the weight is not a finite number with a point for decimals")
        edges.times.append(self._read_time(row[self._time]))
        edges.ends.append(edges.names.setdefault(row[self._source], len(edges.names)))
        edges.ends.append(edges.names.setdefault(row[self._target], len(edges.names)))
        edges.weights.append(weight)
        edges.lines.append(number)

    def _read_time(self, text: str) -> float:
        edges, time = self._edges, fields.number(text)
        dated = time is None
        if time is None and (time := fields.date(text)) is None:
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
    """Among ids that are whole numbers, find what a spreadsheet made of a missing or long one."""
    others = [name for name in edges.names if not WHOLE.fullmatch(name)]
    if 0 < len(others) < len(edges.names) and all(map(_SPOILED.fullmatch, others)):
        line = edges.lines[edges.ends.index(edges.names[others[0]]) // 2]
        raise ValueError(f"line {line}: node ids are whole numbers, but one is {others[0]!r}")


def _warn_of_hashtags(comments: list[_Line], delimiter: str | None, roles: Roles) -> None:
    rows = [(n, fields.split(line, delimiter)) for n, line in comments if re.match(r"#\w", line)]
    time = roles.index("time")
    if lost := [n for n, row in rows if len(row) == len(roles) and fields.is_time(row[time])]:
        logger.warning(
            "%d comment(s) look like edges, from line %d on. Quote an id that starts with #.",
            *(len(lost), lost[0]),
        )
