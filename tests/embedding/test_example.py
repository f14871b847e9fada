"""examples/ctr: its reader, its measures, and the script."""

import contextlib
import gzip
import io
import lzma
import re
import runpy
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from paceline_cli import jobfile
from tests.embedding.scripts import EXAMPLE, clicks_module
from tests.support import public_data

clicks = clicks_module()

CRITEO_HEADER = ["Id", "Label", *map(str.upper, clicks.CRITEO.columns[1:])]
CRITEO = [
    ["70", "1", "5", "", "-2", *["0"] * 10, "0a1b2c3d", "", *["12e45678"] * 24],
    ["71", "0", *["3"] * 13, *["0a1b2c3d"] * 24, "", ""],
]
AVAZU_HEADER = ["id", "click", *clicks.AVAZU.categories]
AVAZU = [
    ["18000000000000000001", "0", "14102105", "1005", *["ab12cd34"] * 18, "-1", "79"],
    ["2", "1", "14102205", "1002", *["ab12cd34"] * 18, "", "79"],
]


def text(rows, mark=","):
    return "".join(mark.join(row) + "\n" for row in rows)


def read(tmp_path, contents):
    (tmp_path / "log").write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    return [[part.tolist() for part in row] for row in clicks.Log(tmp_path / "log")]


def test_cells_become_labels_counts_and_ids(tmp_path):
    (ids, counts, label), (other_ids, _, other_label) = read(tmp_path, text(CRITEO))
    assert (label, other_label) == (1, 0)
    assert counts[:3] == pytest.approx([np.log(6), 0, -np.log(3)])
    assert (ids[0], ids[1]) == (other_ids[0], other_ids[-1]) and len(set(ids)) == 3
    (ids, counts, _), (other_ids, *_) = read(tmp_path, text(AVAZU))
    assert (len(ids), counts) == (22, []) and ids[0] == other_ids[0] and ids[1] != other_ids[1]


def as_floats(row):
    return [f"{cell}.0" if re.fullmatch(r"-?\d+", cell) else cell or "NaN" for cell in row]


def indexed(rows):
    return [[str(number), *row] for number, row in enumerate(rows)]


FORMS = {
    "a header": lambda header, rows: text([header, *rows]),
    "tabs and no id": lambda _, rows: text([row[1:] for row in rows], "\t"),
    "gzip": lambda header, rows: gzip.compress(text([header, *rows], "\t").encode()),
    "semicolons": lambda header, rows: text([header, *rows], ";"),
    "Windows": lambda _, rows: text(rows).replace("\n", "\r\n").encode("utf-8-sig"),
    "bars": lambda header, rows: text([header, *rows], "|"),
    "quotes": lambda header, rows: text([[f'"{c}"' for c in row] for row in [header, *rows]]),
    "blank lines": lambda _, rows: "\n" + text(rows).replace("\n", "\n\n") + ",,,",
    "a title": lambda header, rows: "Clicks, day 1\n\n" + text([header, *rows]),
    "columns reversed": lambda header, rows: text([row[::-1] for row in [header, *rows]]),
    "a data frame": lambda header, rows: text([["", *r] for r in [header, *map(as_floats, rows)]]),
    "a last separator": lambda _, rows: text([[*row[1:], ""] for row in rows], "\t"),
    "exponents": lambda _, rows: text([[row[0], f"{int(row[1]):.18e}", *row[2:]] for row in rows]),
    "an unnamed index": lambda header, rows: text([header, *indexed(rows)]),
    "an index and no header": lambda _, rows: text(indexed(rows)),
    "numbered columns": lambda header, rows: text(
        [["", *map(str, range(len(header)))], *indexed(rows)]
    ),
    "a remark of two lines": lambda header, rows: text(
        [[*header, "remark"], *([*row, '"a,\n""b"""'] for row in rows)]
    ),
    "xz": lambda _, rows: lzma.compress(text(rows).encode()),
    "joined files": lambda header, rows: text([header, rows[0], header, rows[1]]),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_log_reads_the_same_however_it_was_saved(tmp_path, form):
    for header, rows in (CRITEO_HEADER, CRITEO), (AVAZU_HEADER, AVAZU):
        assert read(tmp_path, FORMS[form](header, rows)) == read(tmp_path, text(rows))


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (text([CRITEO_HEADER, *CRITEO, [], CRITEO[0][:-1]]), "line 5: expected 41 columns"),
        (text([*CRITEO, [*CRITEO[0], "x"]]), "line 3: expected 41 columns, but found 42"),
        (text([CRITEO[0], ["1", "2", *CRITEO[0][2:]]]), "line 2: the label must be 0 or 1"),
        (text([["1", "1", "1.000", *CRITEO[0][3:]]]), "line 1: I1 must be a whole number"),
        (text([row[2:] for row in CRITEO], "\t"), "line 1: found 39 columns"),
        (text([CRITEO_HEADER[:-1]]), "line 1: .* must name each of these once: c26"),
        (gzip.compress(text(CRITEO * 50).encode())[:-8], "cannot read .* after line"),
        ("\n", "is empty"),
    ],
    ids=lambda value: "",
)
def test_a_bad_row_is_named_by_its_line(tmp_path, contents, message):
    with pytest.raises(clicks.LogError, match=message):
        read(tmp_path, contents)


@pytest.mark.parametrize("total", ["Total,0" + "," * 39, "Summe,1" + "," * 39, "Sum" + ",9" * 40])
@pytest.mark.parametrize("header", [[], [CRITEO_HEADER]], ids=len)
def test_a_row_of_totals_is_no_sample(tmp_path, header, total):
    with pytest.warns(UserWarning, match=f"line {len(header) + 3}: skipping a total"):
        assert read(tmp_path, text([*header, *CRITEO]) + total) == read(tmp_path, text(CRITEO))


def test_another_encoding_is_refused_until_it_is_given(tmp_path):
    with pytest.raises(clicks.LogError, match=r"line 1: this is not text in utf-8.*utf-16"):
        read(tmp_path, text(CRITEO).encode("utf-16"))
    assert [label for *_, label in clicks.Log(tmp_path / "log", "utf-16")] == [1, 0]


def test_a_log_that_was_unpacked_but_kept_its_suffix_opens(tmp_path):
    (log := tmp_path / "day_0.gz").write_text(text(CRITEO))
    assert len(list(clicks.Log(log))) == 2


def test_parquet_reads_as_text_does_and_names_a_bad_row(tmp_path):
    def parquet(rows):
        columns = zip(CRITEO_HEADER, zip(*rows, strict=True), strict=True)
        table = pa.table(
            {
                name: [
                    (cell if name[0] == "C" else float(cell)) if cell else None for cell in cells
                ]
                for name, cells in columns
            }
        )
        pyarrow.parquet.write_table(table, tmp_path / "log.parquet", row_group_size=3)
        return [[part.tolist() for part in row] for row in clicks.Log(tmp_path / "log.parquet")]

    assert parquet(CRITEO * 4) == read(tmp_path, text(CRITEO * 4))
    with pytest.raises(clicks.LogError, match="row 5: the label must be 0 or 1, not '7'"):
        parquet([*CRITEO * 2, ["1", "7", *CRITEO[0][2:]]])


def test_rows_are_parsed_only_when_they_are_collated(tmp_path):
    (log := tmp_path / "log").write_text(text([*CRITEO, ["1", "1", "many", *CRITEO[0][3:]]]))
    split = clicks.Split([clicks.Log(log)] * 2, held_out=False)
    rows = list(split)
    assert split.collate([*rows[:2], rows[3]])[2].tolist() == [1, 0, 1]
    with pytest.raises(clicks.LogError, match="line 3: I1 must be a whole number"):
        split.collate(rows[1:3])


def test_the_criteo_sample_reads_as_it_is_described():
    labels = [label for *_, label in clicks.Log(public_data("ctr/criteo_sample.csv"))]
    assert (len(labels), sum(labels)) == (1999, 418)


def run_example(*args, name="__main__"):
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(io.StringIO()) as output:
        patch.syspath_prepend(EXAMPLE)
        patch.setattr(sys, "argv", ["train.py", *map(str, args)])
        try:
            names = runpy.run_path(str(EXAMPLE / "train.py"), run_name=name)
        except SystemExit as stop:
            return stop.code
    return output.getvalue() if name == "__main__" else names


def measure(logits, labels):
    loader = DataLoader(TensorDataset(logits, logits, labels), 64)
    return run_example(name="train")["evaluate"](lambda given, _: given, loader, "cpu")


def test_auc_and_log_loss_follow_their_definitions(ranks):
    dice = torch.Generator().manual_seed(0)
    logits = torch.randn(500, generator=dice).round(decimals=1)
    labels = torch.bernoulli(logits.sigmoid(), generator=dice)
    pairs = logits[labels == 1][:, None] - logits[labels == 0]
    chances = torch.where(labels == 1, logits, -logits).sigmoid()
    expected = float(pairs.sign().mean() + 1) / 2, float(-chances.log().mean()), 500
    assert ranks(2).run(measure, logits, labels) == [pytest.approx(expected, abs=1e-6)] * 2


def test_the_job_learns_generated_clicks_alike_on_any_number_of_ranks(ranks, tmp_path):
    assert jobfile.load(EXAMPLE / "job.yaml").spec.workers == 2
    scores = []
    for size in (1, 2):
        output = ranks(size).run(run_example, "--rows", 10_000, "--export", tmp_path / "table")[0]
        found = re.search(r"test AUC: (\S+)  log loss: (\S+)  on 1000 rows\n$", output)
        scores.append([float(number) for number in found.groups()])
    assert scores[0][0] > 0.6 and scores[1] == pytest.approx(scores[0], abs=2e-3)
    assert np.load(tmp_path / "table" / "rows.npy").shape[1] == 17


def test_the_script_trains_on_avazu_and_stops_at_a_bad_row(ranks, tmp_path):
    (log := tmp_path / "train.csv").write_text(text([AVAZU_HEADER, *AVAZU * 15]))
    assert "on 3 rows" in ranks(2).run(run_example, log, "--batch-size", 4)[0]
    log.write_text(log.read_text() + "3,maybe\n")
    message = f"error: {log}, line 32: expected 24 columns, but found 2"
    assert ranks(2).run(run_example, log, "--batch-size", 4) == [message] * 2
