"""Click logs as streams of (ids, counts, label): Criteo's, Avazu's, or a generated one."""

import csv
import functools
import gzip
import hashlib
import io
import itertools
import math
import re
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from torch.utils.data import IterableDataset


class LogError(ValueError):
    pass


@dataclass(frozen=True)
class Schema:
    name: str
    counts: tuple
    categories: tuple

    @property
    def columns(self):
        return "label", *self.counts, *self.categories


CRITEO = Schema(
    "Criteo", tuple(f"i{n}" for n in range(1, 14)), tuple(f"c{n}" for n in range(1, 27))
)
AVAZU = Schema(
    "Avazu",
    (),
    (
        *("hour", "c1", "banner_pos", "site_id", "site_domain", "site_category"),
        *("app_id", "app_domain", "app_category", "device_id", "device_ip", "device_model"),
        *("device_type", "device_conn_type", *(f"c{n}" for n in range(14, 22))),
    ),
)
EMPTY = {"", "na", "n/a", "#n/a", "nan", "null", "none", "\\n"}
LABELS = {0: 0, 1: 1, "false": 0, "true": 1}
FIRST_LINES = 20
"""How far down a header is looked for."""


class Log:
    """One file, with tabs, commas or semicolons, with or without a header, perhaps gzipped."""

    def __init__(self, path):
        self.path = Path(path)
        lines = list(itertools.islice(self._lines(), FIRST_LINES))
        self._delimiter = max("\t,;", key=lambda mark: sum(line.count(mark) for line in lines))
        rows = list(itertools.islice(self._rows(), FIRST_LINES))
        if not rows:
            raise LogError(f"{self.path} is empty")
        headers = [row for row in rows if "label" in map(column_name, row[1])]
        self._header_line, self._header = headers[0] if headers else (0, None)
        if headers:
            self.schema, self._places, self._width = self._by_name(*headers[0])
        else:
            self.schema, self._places, self._width = self._by_position(rows)

    def __iter__(self):
        for line, cells in self._rows():
            if line > self._header_line and cells != self._header:  # Joined files repeat it.
                try:
                    yield self._sample(cells)
                except LogError as error:
                    raise LogError(f"{self.path}, line {line}: {error}") from None

    def _by_name(self, line, cells):
        names = [column_name(cell) for cell in cells]
        schema = min(CRITEO, AVAZU, key=lambda schema: len(set(schema.columns) - set(names)))
        if wrong := [name for name in schema.columns if names.count(name) != 1]:
            raise LogError(
                f"{self.path}, line {line}: the header of a log from {schema.name} must name "
                f"each of these once: {', '.join(wrong)}"
            )
        return schema, [names.index(name) for name in schema.columns], len(names)

    def _by_position(self, rows):
        line, cells = rows[0]
        for schema in CRITEO, AVAZU:
            first = len(cells) - len(schema.columns)
            if first in (0, 1):
                # One more column is the row's own id, before the label, or a separator at the end.
                labelled = all(row[1:] and label_of(row[1]) is not None for _, row in rows)
                if not labelled and not any(row[-1].strip() for _, row in rows):
                    first = 0
                return schema, range(first, first + len(schema.columns)), len(cells)
        raise LogError(
            f"{self.path}, line {line}: found {len(cells)} columns, and no header that names a "
            "label or click column. Criteo's logs have 40 or 41, and Avazu's 24. The "
            "competitions' test files have no labels, and cannot be used."
        )

    def _sample(self, cells):
        if len(cells) < self._width or any(cell.strip() for cell in cells[self._width :]):
            raise LogError(f"expected {self._width} columns, but found {len(cells)}")
        label, *values = (cells[place] for place in self._places)
        if (clicked := label_of(label)) is None:
            raise LogError(f"the label must be 0 or 1, not {label!r}")
        counts = list(map(scaled_count, self.schema.counts, values))
        categories = values[len(counts) :]
        if self.schema is AVAZU:  # YYMMDDHH. Only the hour of the day ever comes again.
            categories[0] = plain(categories[0])[-2:]
        ids = np.array(list(map(category_id, categories)), dtype=np.int64)
        return ids, np.array(counts, dtype=np.float32), np.float32(clicked)

    def _rows(self):
        reader = csv.reader(self._lines(), delimiter=self._delimiter, skipinitialspace=True)
        line = 1
        try:
            for cells in reader:
                if any(map(str.strip, cells)) and not cells[0].startswith("# "):
                    yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            raise LogError(f"{self.path}, line {line}: {error}") from None

    def _lines(self):
        done = 0
        try:
            with self.path.open("rb") as raw:
                file = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
                wide = file.peek(2)[:2] in (b"\xff\xfe", b"\xfe\xff")
                encoding = "utf-16" if wide else "utf-8-sig"
                for line in io.TextIOWrapper(file, encoding, errors="replace"):
                    yield line
                    done += 1
        except (OSError, EOFError, zlib.error) as error:
            where = f" after line {done}" if done else ""
            raise LogError(f"cannot read {self.path}{where}: {error}") from None


def column_name(cell):
    name = re.sub(r"[ -]", "_", cell.strip("\ufeff").strip().lower())
    return "label" if name == "click" else name


def plain(cell):
    """The same text whether or not the file has been through a data frame or a spreadsheet."""
    text = cell.strip().lower()
    return "" if text in EMPTY else re.sub(r"^(-?\d+)[.,]0+$", r"\1", text)


def whole(cell):
    """Its value, or its text if it is not a whole number. "1.000" might be 1 or a thousand."""
    text = cell.strip().lower()
    if re.fullmatch(r"[-+]?\d{1,19}(\.0{0,2}|\.0{4,}|(\.\d+)?e[-+]\d\d?)?", text):
        return int(float(text)) if float(text).is_integer() else text
    return text


@functools.lru_cache(16)
def label_of(cell):
    return LABELS.get(whole(cell))


@functools.lru_cache(1 << 16)
def scaled_count(name, cell):
    """Its logarithm, with its sign. An empty cell counts as 0."""
    count = whole(cell) if plain(cell) else 0
    if not isinstance(count, int):
        raise LogError(f"{name.upper()} must be a whole number in plain digits, not {cell!r}")
    return math.copysign(math.log1p(abs(count)), count)


@functools.lru_cache(1 << 16)
def category_id(cell):
    """A 64-bit hash, so no vocabulary is needed. An empty cell is a category of its own."""
    digest = hashlib.blake2b(plain(cell).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


class Generated:
    """Made-up clicks in Criteo's shape. A few ids are common, and most are seen once or never."""

    schema = CRITEO

    def __init__(self, rows):
        self._rows = rows

    def __iter__(self):
        dice, fields = np.random.default_rng(0), len(self.schema.categories)
        appeal = dice.normal(0, 0.4, (fields, 1009))
        for start in range(0, self._rows, 1024):
            size = min(1024, self._rows - start)
            ids = dice.zipf(1.2, (size, fields))
            counts = np.log1p(dice.geometric(0.3, (size, len(self.schema.counts))))
            each = appeal[np.arange(fields), ids % appeal.shape[1]]
            logit = each.sum(1) + 4 * each[:, 0] * each[:, 1] + counts[:, 0] - 3
            labels = dice.logistic(size=size) < logit
            yield from zip(ids, counts.astype(np.float32), labels.astype(np.float32), strict=True)


class Split(IterableDataset):
    """The rows of several logs. Every tenth is held out for testing."""

    def __init__(self, logs, *, held_out):
        self._logs, self._held_out = logs, held_out

    def __iter__(self):
        rows = enumerate(itertools.chain(*self._logs))
        return (row for number, row in rows if (number % 10 == 9) == self._held_out)
