"""Click logs as streams of (ids, counts, label): Criteo's, Avazu's, or a generated one."""

import csv
import functools
import hashlib
import io
import itertools
import math
import re
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import torch
import webencodings
from torch.utils.data import IterableDataset
from xopen import xopen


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
# What a spreadsheet adds below: a row that is called a total, or a word and a number alone.
TOTAL = re.compile(r'(?i)\W*(grand |sub)?(totals?|sum)\b|"?[^\W\d]+"?[\t,;]"?\d*[\t,;"]{20,}$')


class Log:
    """One file. Listing its rows is cheap, so that each rank can parse only those it trains on."""

    def __init__(self, path):
        path = Path(path)
        self._file = (ParquetFile if path.suffix in (".parquet", ".pq") else TextFile)(path)
        self.schema, self.rows = self._file.schema, self._file.rows

    def __iter__(self):
        rows = self.rows()
        while some := list(itertools.islice(rows, 1024)):
            yield from zip(*self.parse(some), strict=True)

    def parse(self, rows):
        """Arrays of the rows' ids, counts and labels."""

        def convert(function, column):
            distinct, values = column.combine_chunks().dictionary_encode(), []
            for cell in distinct.dictionary.to_pylist():
                try:
                    values.append(function(cell))
                except LogError as error:
                    row = rows[column.to_pylist().index(cell)]
                    raise LogError(f"{self._file.place(row)}: {error}") from None
            return np.array(values)[distinct.indices.to_numpy()]

        cells, schema = self._file.read(rows), self.schema
        labels = convert(click, cells["label"]).astype(np.float32)
        counts = np.zeros((len(rows), len(schema.counts)), np.float32)
        for place, name in enumerate(schema.counts):
            counts[:, place] = convert(functools.partial(scaled_count, name), cells[name])
        ids = [
            convert(hour_id if n == "hour" else category_id, cells[n]) for n in schema.categories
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

    def read(self, rows):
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
        return pa.table(cells, names=self.schema.columns)

    def _read_group(self, group):
        return self._file.read_row_group(group, self._names)


class TextFile:
    """With tabs, commas or semicolons, with or without a header. A row is its line and its text."""

    def __init__(self, path):
        self._path = path
        lines = list(itertools.islice(self._lines(), FIRST_LINES))
        self._mark = max("\t,;", key=lambda mark: sum(text.count(mark) for _, text in lines))
        head = list(itertools.islice(self._records(), FIRST_LINES))
        if not head:
            raise LogError(f"{path} is empty")
        cells = [self._cells(line, [text]) for line, text in head]
        named = (n for n, row in enumerate(cells) if "label" in map(column_name, row))
        header = next(named, None)
        below = header + 1 if header is not None else int(is_numbering(cells[0]) and len(head) > 1)
        self._header_line, self._header = head[below - 1] if below else (0, None)
        rows = [cells[n] for n in range(below, len(head)) if self._is_sample(*head[n])]
        if header is None:
            layout = unnamed_columns(rows or cells, self.place(head[below]))
        else:
            layout = columns_under(cells[header], rows, self.place(head[header]))
        self.schema, self._places, self._width = layout

    def rows(self):
        for line, text in self._records():
            if self._is_sample(line, text):
                even = text.count(self._mark) + 1 == self._width and '"' not in text
                yield line, text if even else self._evened(line, text)

    def place(self, row):
        return f"{self._path}, line {row[0]}"

    def read(self, rows):
        names = list(map(str, range(self._width)))
        wanted = {names[place]: pa.string() for place in self._places}
        return pyarrow.csv.read_csv(
            pa.py_buffer("\n".join(text for _, text in rows).encode()),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False),
            pyarrow.csv.ParseOptions(delimiter=self._mark, newlines_in_values=True),
            pyarrow.csv.ConvertOptions(column_types=wanted, include_columns=list(wanted)),
        ).rename_columns(self.schema.columns)

    def _is_sample(self, line, text):
        if line <= self._header_line or text == self._header:  # Joined files repeat it.
            return False
        if total := TOTAL.match(text):
            warnings.warn(f"{self._path}, line {line}: skipping a total", stacklevel=1)
        return not total

    def _evened(self, line, text):
        """The row without the empty cells that some programs leave at its end."""
        cells = self._cells(line, [text])
        if len(cells) < self._width or any(cell.strip() for cell in cells[self._width :]):
            found = f"expected {self._width} columns, but found {len(cells)}"
            raise LogError(f"{self._path}, line {line}: {found}")
        return self._quoted(cells[: self._width])

    def _records(self):
        lines = self._lines()
        for line, text in lines:
            if '"' in text:  # A quoted cell may go on over several lines.
                rest = (more for _, more in lines)
                text = self._quoted(self._cells(line, itertools.chain([text], rest)))
            if text.strip(self._mark + '" \t\n') and not text.lstrip('" ').startswith("# "):
                yield line, text.removesuffix("\n")

    def _cells(self, line, texts):
        try:
            return next(csv.reader(texts, delimiter=self._mark, skipinitialspace=True))
        except csv.Error as error:
            raise LogError(f"{self._path}, line {line}: {error}") from None

    def _quoted(self, cells):
        return self._mark.join('"' + cell.replace('"', '""') + '"' for cell in cells)

    def _lines(self):
        line = 0
        try:
            # Without its name the content decides: browsers unpack a .gz and keep the suffix.
            with self._path.open("rb") as raw, xopen(nameless(raw), "rb", threads=0) as file:
                _, encoding = webencodings.decode(file.peek(4)[:4], "utf-8")
                texts = io.TextIOWrapper(file, encoding.codec_info.name, errors="replace")
                for line, text in enumerate(texts, 1):
                    yield line, text.removeprefix("\ufeff")
        except Exception as error:  # Each kind of compression has errors of its own.
            where = f" after line {line}" if line else ""
            raise LogError(f"cannot read {self._path}{where}: {error}") from None


def nameless(file):
    return open(file.fileno(), "rb", closefd=False)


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


def columns_under(header, rows, where):
    """R, and pandas on request, write a row index for which the header has no name."""
    (schema, places), width = named_columns(header, where), len(header)
    if not reads_as(rows, places[0], width) and reads_as(rows, places[0] + 1, width + 1):
        return schema, [place + 1 for place in places], width + 1
    return schema, places, width


def unnamed_columns(rows, where):
    """A row index and the row's own id may stand before the label, and a separator at the end."""
    width = len(rows[0])
    for schema in CRITEO, AVAZU:
        needed = len(schema.columns)
        if 0 <= (extra := width - needed) <= 2:
            firsts = (n for n in range(extra, -1, -1) if reads_as(rows, n, n + needed))
            first = next(firsts, extra)
            return schema, range(first, first + needed), width
    raise LogError(
        f"{where}: found {width} columns, and no header that names a label or click column. "
        "Criteo's logs have 40 or 41, and Avazu's 24. The competitions' test files have no "
        "labels, and cannot be used."
    )


def reads_as(rows, label, width):
    """Whether every row has a label at that place, and nothing past that width."""
    return all(
        len(row) >= width and label_of(row[label]) is not None and not "".join(row[width:]).strip()
        for row in rows
    )


def is_numbering(cells):
    """A data frame that was read without a header is written with 0, 1, 2 or V1, V2, V3 as one."""
    names = [cell.lstrip("VX") for cell in cells if cell]
    return len(names) > 2 and any(names == [str(n + i) for i in range(len(names))] for n in (0, 1))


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
