"""Click logs as streams of (ids, counts, label): Criteo's, Avazu's, or a generated one."""

import contextlib
import functools
import hashlib
import itertools
import math
import re
import unicodedata
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import torch
from torch.utils.data import IterableDataset

from paceline import delimited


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
POINT_ZERO = re.compile(r"(-?\d+)[.,]0+")
LABELS = {0: 0, 1: 1, "false": 0, "true": 1}
# What a spreadsheet adds below: a row that is called a total, or a word and a number alone.
TOTAL = re.compile(r'(?i)\W*(grand |sub)?(totals?|sum)\b|"?[^\W\d]+"?[\t,;]"?\d*[\t,;"]{20,}$')


class Log:
    """One file. Listing its rows is cheap, so that each rank can parse only those it trains on."""

    def __init__(self, path, encoding="utf-8"):
        is_parquet = Path(path).suffix.lower() in (".parquet", ".pq")
        self._file = ParquetFile(path) if is_parquet else TextFile(path, encoding)
        self.schema, self.rows = self._file.schema, self._file.rows

    def __iter__(self):
        rows = self.rows()
        while some := list(itertools.islice(rows, 1024)):
            yield from zip(*self.parse(some), strict=True)

    def parse(self, rows):
        """Arrays of the rows' ids, counts and labels."""

        def convert(function, name, dtype):
            cells = iter(columns[name])
            try:
                return np.fromiter(map(function, cells), dtype, len(rows))
            except LogError as error:
                row = rows[-1 - len(list(cells))]
                raise LogError(f"{self._file.place(row)}: {error}") from None

        schema = self.schema
        columns = dict(zip(schema.columns, self._file.columns(rows), strict=True))
        labels = convert(click, "label", np.float32)
        counts = np.zeros((len(rows), len(schema.counts)), np.float32)
        for place, name in enumerate(schema.counts):
            counts[:, place] = convert(functools.partial(scaled_count, name), name, np.float32)
        ids = [
            convert(hour_id if n == "hour" else category_id, n, np.int64) for n in schema.categories
        ]
        return np.stack(ids, axis=1), counts, labels


class ParquetFile:
    """Its rows are numbers, and a row group is read only when one of them is parsed."""

    def __init__(self, path):
        self._path, self._group = path, functools.lru_cache(2)(self._read_group)
        try:
            self._file = pyarrow.parquet.ParquetFile(path)
        except (OSError, pa.ArrowException) as error:
            raise LogError(f"cannot read {path}: {error}") from None
        names, about = self._file.schema_arrow.names, self._file.metadata
        self.schema, places = named_columns(names, path)
        self._names = [names[place] for place in places]
        sizes = (about.row_group(group).num_rows for group in range(about.num_row_groups))
        self._firsts = np.cumsum([0, *sizes])

    def rows(self):
        return iter(range(self._firsts[-1]))

    def place(self, row):
        return f"{self._path}, row {row + 1}"

    def columns(self, rows):
        rows = np.array(rows)
        groups = self._firsts.searchsorted(rows, side="right") - 1
        try:
            table = pa.concat_tables(
                self._group(group).take(rows[groups == group] - self._firsts[group])
                for group in dict.fromkeys(groups.tolist())
            )
            cells = [table[name].cast(pa.string()).fill_null("") for name in self._names]
        except (OSError, pa.ArrowException) as error:
            raise LogError(f"cannot read {self.place(rows[0])}: {error}") from None
        return [column.to_pylist() for column in cells]

    def _read_group(self, group):
        return self._file.read_row_group(group, self._names)


class TextFile:
    """A row is its line's number and text."""

    def __init__(self, path, encoding):
        self._path, self._encoding = path, encoding
        with self._opened() as table:
            first = [row for row in itertools.islice(table.rows, 20) if not TOTAL.match(row[1])]
        if not (first or table.header):
            raise LogError(f"{path} is empty")
        self._cells, rows = table.cells, [table.cells(text) for _, text in first]
        names = table.cells(table.header[1]) if table.header else []
        if names and not is_numbering(names):
            options = named_layouts(names, self.place(table.header))
        else:
            options = unnamed_layouts(
                len((rows or [names])[0]), self.place(table.header or first[0])
            )
        fitting = (option for option in options if fits(rows, *option[1:]))
        self.schema, self._places, self._width = next(fitting, options[0])

    def rows(self):
        with self._opened() as table:
            for line, text in table.rows:
                if TOTAL.match(text):
                    warnings.warn(f"{self._path}, line {line}: skipping a total", stacklevel=1)
                    continue
                even = text.count(table.separator) + 1 == self._width and '"' not in text
                if not (even or has_width(cells := table.cells(text), self._width)):
                    found = f"expected {self._width} columns, but found {len(cells)}"
                    raise LogError(f"{self._path}, line {line}: {found}")
                yield line, text

    def place(self, row):
        return f"{self._path}, line {row[0]}"

    def columns(self, rows):
        columns = list(zip(*(self._cells(text) for _, text in rows), strict=False))
        return [columns[place] for place in self._places]

    @contextlib.contextmanager
    def _opened(self):
        try:
            yield delimited.read(
                self._path, is_header=is_header, encoding=self._encoding, comments=("# ",)
            )
        except LogError:
            raise
        except (OSError, ValueError) as error:
            raise LogError(f"cannot read {self._path}: {error}") from None


def is_header(cells):
    return "label" in map(column_name, cells) or is_numbering(cells)


def named_columns(header, where):
    """The schema, and the place of each of its columns."""
    names = list(map(column_name, header))
    schema = min(CRITEO, AVAZU, key=lambda schema: len(set(schema.columns) - set(names)))
    if wrong := [name for name in schema.columns if names.count(name) != 1]:
        raise LogError(
            f"{where}: the header of a log from {schema.name} must name each of these once: "
            + ", ".join(wrong)
        )
    return schema, [names.index(name) for name in schema.columns]


def named_layouts(header, where):
    """Each is a schema, its columns' places and a row's width. R gives its row index no name."""
    schema, places = named_columns(header, where)
    return [(schema, [place + n for place in places], len(header) + n) for n in (0, 1)]


def unnamed_layouts(width, where):
    """A row index and the row's own id may stand before the label, and a separator at the end."""
    for schema in CRITEO, AVAZU:
        needed = len(schema.columns)
        if 0 <= (extra := width - needed) <= 2:
            return [(schema, range(n, n + needed), n + needed) for n in range(extra, -1, -1)]
    raise LogError(
        f"{where}: found {width} columns, and no header that names a label or click column. "
        "Criteo's logs have 40 or 41, and Avazu's 24. The competitions' test files have no "
        "labels, and cannot be used."
    )


def fits(rows, places, width):
    return all(has_width(row, width) and label_of(row[places[0]]) is not None for row in rows)


def has_width(cells, width):
    """Some programs leave empty cells at a row's end."""
    return len(cells) >= width and not any(cells[width:])


def is_numbering(cells):
    """A data frame that was read without a header is written with 0, 1, 2 or V1, V2, V3 as one."""
    names = [cell.lstrip("VX") for cell in cells if cell]
    return len(names) > 2 and any(names == [str(n + i) for i in range(len(names))] for n in (0, 1))


def column_name(cell):
    name = re.sub(r"[ -]", "_", cell.strip().lower())
    return "label" if name == "click" else name


def plain(cell):
    """The same text whether or not the file has been through a data frame or a spreadsheet."""
    text = unicodedata.normalize("NFC", cell.strip().lower())
    if found := POINT_ZERO.fullmatch(text):
        return found[1]
    return "" if text in EMPTY else text


def whole(cell):
    """Its value, or its text if it is not a whole number. "1.000" might be 1 or a thousand."""
    text = cell.strip().lower()
    if re.fullmatch(r"[-+]?\d{1,19}(\.0{0,2}|\.0{4,}|(\.\d+)?e[-+]\d\d?)?", text):
        return int(float(text)) if float(text).is_integer() else text
    return text


@functools.lru_cache(16)
def label_of(cell):
    return LABELS.get(whole(cell))


def click(cell):
    if (label := label_of(cell)) is None:
        raise LogError(f"the label must be 0 or 1, not {cell.lstrip()!r}")
    return label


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


@functools.lru_cache(1 << 10)
def hour_id(cell):
    """Avazu's times are YYMMDDHH. Only the hour of the day ever comes again."""
    return category_id(plain(cell)[-2:])


class Generated:
    """Made-up clicks in Criteo's shape. A few ids are common, and most are seen once or never."""

    schema = CRITEO

    def __init__(self, rows):
        self._rows = rows

    def parse(self, rows):
        return tuple(map(np.stack, zip(*rows, strict=True)))

    def rows(self):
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
    """The rows of several logs, which `collate` parses. Every tenth is held out for testing."""

    def __init__(self, logs, *, held_out):
        self._logs, self._held_out = logs, held_out

    def __iter__(self):
        rows = enumerate((n, row) for n, log in enumerate(self._logs) for row in log.rows())
        return (row for number, row in rows if (number % 10 == 9) == self._held_out)

    def collate(self, samples):
        parts = [
            self._logs[n].parse([row for _, row in own])
            for n, own in itertools.groupby(samples, key=lambda sample: sample[0])
        ]
        return [torch.from_numpy(np.concatenate(arrays)) for arrays in zip(*parts, strict=True)]
