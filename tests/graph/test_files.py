"""Edge lists as people write them, and PyTorch Geometric Temporal's JSON."""

import gzip
import json
import logging
import os
from datetime import UTC, datetime, timedelta

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline import graph
from tests.support import public_data

DAY = 86_400
START = 1_704_067_200  # 2024-01-01
ROWS = [("a", "b", START + 5), ("b", "c", START + 2 * DAY), ("a", "b", START + 9)]
EXPECTED = [{("a", "b"): 2.0}, {}, {("b", "c"): 1.0}]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("graphs") / "file"

    def read(content, **options):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return graph.read(path, **options)

    return read


def edges(snapshots):
    return [
        {
            tuple(s.node_name[ends]): weight
            for ends, weight in zip(s.edge_index.T.tolist(), s.edge_weight.tolist(), strict=True)
        }
        for s in snapshots
    ]


def lines(template, time=str):
    return "".join(template.format(u, v, time(t)) + "\n" for u, v, t in ROWS)


def iso(pattern, hours=0):
    return lambda t: format(datetime.fromtimestamp(t, UTC) + timedelta(hours=hours), pattern)


PLAIN = lines("{} {} {}")
FORMS = {
    "spaces": PLAIN,
    "aligned": lines("  {}   {}\t\t{} "),
    "tabs and spaces": PLAIN.replace(" ", "\t", 4),
    "commas": lines("{}, {}, {},"),
    "semicolons": "sep=;\n" + "From;To;Date\n" + lines("{};{};{}") + ";;\n",
    "quoted": '"src","dst","ts"\n' + lines('"{}","{}","{}"'),
    "comments": "# a graph\n% 3 3 3\n\n" + lines("{} {} {} # sent") + "// end",
    "header in a comment": "# time FromNodeId ToNodeId\n" + lines("{2}\t{0}\t{1}"),
    "header in another order": "Time (UTC),note,target_id,source_id\n" + lines("{2},x y,{1},{0}"),
    "header of other words": "von nach zeit\n" + PLAIN,
    "only the time named": "buyer,seller,timestamp\n" + lines("{},{},{}"),
    "all but the time named": "when,target,source\n" + lines("{2},{1},{0}"),
    "title": "Messages\n\nsource,target,time\n" + lines("{},{},{}"),
    "data frame": ",source,target,time\n" + lines("0,{},{},{}.0"),
    "notes on an export": "Report,,\nMade,2024-03-01,\n,,\nSOURCE,TARGET,TIME\n"
    + lines("{},{},{}"),
    "a title and other words": "Post\nvon;nach;zeit\n" + lines("{};{};{}"),
    "a note of two lines": "u,v,t,note\n" + lines('{},{},{},"x\n\n# y,1,2"'),
    "bars": lines("{}|{}|{}"),
    "joined files": "u v t\n" + lines("{} {} {}\nu v t"),
    "weight first": lines("{} {} 1 {}"),
    "weight last": lines("{},{},{},1.0"),
    "milliseconds": lines("{} {} {}000"),
    "nanoseconds": lines("{} {} {}000000000"),
    "dates": lines("{} {} {}", iso("%Y-%m-%d")),
    "slashes": lines("{} {} {}", iso("%Y/%m/%d %H:%M")),
    "decimal commas": lines("{};{};{},25;1,0"),
    "compact dates": lines("{} {} {}", iso("%Y%m%d")),
    "ISO": lines("{},{},{}", iso("%Y-%m-%dT%H:%M:%S.%fZ")),
    "ISO with a zone": lines("{},{},{}", iso("%Y-%m-%dT%H:%M:%S-05:00", -5)),
    "ISO with a space": lines("{} {} {}", iso("%Y-%m-%d %H:%M:%S")),
    "Windows": b"\xef\xbb\xbf" + PLAIN.replace("\n", "\r\n").encode(),
    "old Mac": PLAIN.replace("\n", "\r"),
    "gzip": gzip.compress(PLAIN.encode()),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_snapshots(form, read):
    snapshots = read(FORMS[form], period="1d")
    assert edges(snapshots) == EXPECTED
    assert [snapshot.start_time for snapshot in snapshots] == [START + n * DAY for n in range(3)]


names = st.text("ab1 ,;é.-", min_size=1, max_size=4).filter(
    lambda n: n == n.strip() and n.strip(",; ")
)


@settings(max_examples=60)
@given(
    st.lists(st.tuples(names, names, st.integers(-4, 9)), min_size=1, max_size=12),
    st.sampled_from([",", "\t", " ", ";"]),
)
def test_any_ids_in_any_order_are_read_as_written(read, rows, delimiter):
    def text(rows):
        return "\n".join(delimiter.join([f'"{u}"', f'"{v}"', str(t)]) for u, v, t in rows)

    first = min(t for _, _, t in rows) // 2
    expected = [{} for _ in range(max(t for _, _, t in rows) // 2 - first + 1)]
    for u, v, t in rows:
        expected[t // 2 - first][u, v] = expected[t // 2 - first].get((u, v), 0) + 1
    snapshots = read(text(rows), period=2)
    assert edges(snapshots) == expected
    for one, other in zip(snapshots, read(text(rows[::-1]), period=2), strict=True):
        assert torch.equal(one.n_id, other.n_id)
        assert torch.equal(one.edge_index, other.edge_index)


def test_nodes_are_numbered_once_and_described_by_their_degrees(read):
    first, second = read("10 9.0 1\n10 2 1\n9 2 7\n")
    assert (first.node_name.tolist(), first.n_id.tolist()) == (["2", "9", "10"], [0, 1, 2])
    assert second.n_id.tolist() == [0, 1]
    assert first.x.expm1().round().tolist() == [[1, 0], [1, 0], [0, 2]]


def test_one_id_is_one_node_however_it_is_spelt(read):
    assert edges(read("1.00e+01 2.0 1\n10 2 1\n")) == [{("10", "2"): 2}]
    assert edges(read("e\u0301 b 1\n\xe9 b 1\n")) == [{("\xe9", "b"): 2}]


@pytest.mark.parametrize("name", ["Ann B Lee", "Lee, Ann", "sp|P12|AB", "http://a.org/?b;c"])
def test_an_id_may_hold_another_separator(read, name):
    assert edges(read(f"{name}\t{name}\t2024-01-01 10:00\n" * 2)) == [{(name, name): 2}]


def test_a_data_frame_reads_as_its_file_does():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame(ROWS)
    assert edges(graph.read(frame, period="1d")) == EXPECTED
    frame = pandas.DataFrame(
        {"Date": pandas.to_datetime(frame[2], unit="s", utc=True), "to": frame[1], "from": "#a"}
    )
    assert edges(graph.read(frame, period="1d")) == [{("#a", "b"): 2}, {}, {("#a", "c"): 1}]
    with pytest.raises(ValueError, match="data frame as CSV: line 2: a node id is empty"):
        graph.read(frame.assign(to=None))


def test_a_pipe_loses_no_rows():
    reading, writing = os.pipe()
    os.write(writing, PLAIN.encode())
    os.close(writing)
    assert edges(graph.read(f"/dev/fd/{reading}", period="1d")) == EXPECTED
    os.close(reading)


def test_options(read):
    assert edges(read("a b 1\nb a 1\nc c 1", undirected=True)) == [
        {("a", "b"): 2, ("b", "a"): 2, ("c", "c"): 1}
    ]
    everyone = read(PLAIN, period=timedelta(days=1), all_nodes=True)
    assert ([s.num_nodes for s in everyone], edges(everyone)) == ([3, 3, 3], EXPECTED)
    columns = ["time", None, "weight", "target", "source"]
    assert edges(read("3 x 0.5 b a", columns=columns)) == [{("a", "b"): 0.5}]
    assert edges(read("a:b:1", separator=":")) == [{("a", "b"): 1}]
    assert len(read("a b 0.1\na b 0.3", period=0.1)) == 3
    for period in ("24h", "1440 min", "86400s", "1 Day", "86400", DAY):
        assert edges(read(PLAIN, period=period)) == EXPECTED


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (PLAIN + "\na b\n", {}, r"line 5: expected 3 fields .* not 2: 'a b'"),
        (PLAIN + "a b 5 6\n", {}, "line 4: expected 3 fields"),
        ("a b\n" + PLAIN, {}, "line 1: expected 3 fields"),
        ("1 2 soon\n" + PLAIN, {}, "line 1: the time 'soon'"),
        (PLAIN + "a b nan\n", {}, "line 4: the time 'nan'"),
        ("a,b,01/02/2024\n", {}, "line 1: the time '01/02/2024' is neither a number nor ISO"),
        (PLAIN + "a b 2024-01-01\n", {}, "line 4: times mix"),
        ("a,b,1\n,b,2\n", {}, "line 2: a node id is empty"),
        ("u;v;t;w\na;b;1;1,200\n", {}, "line 2: the weight"),
        ("a b 1 2\n", {}, "line 1: cannot tell which .* is the time"),
        (lines("{2} 1 2"), {}, "line 1: cannot tell which .* is the time"),
        ("source,target,weight\na,b,1\n", {}, "line 1: cannot tell .* is the time"),
        ("u,v,date,time\na,b,2024-01-01,12:00\n", {}, "line 1: cannot tell .* is the time"),
        (PLAIN + "a b 0\n", {"period": "1h"}, "from line 4 to line 2 span"),
        ("".join(f"a b {t}\n" for t in range(200)), {}, "200 distinct times"),
        ("a b 45292.4\na b 45304.5\n", {"period": "1d"}, "do not seem to be seconds"),
        ("a b 0\na b 60\n", {"period": "1h"}, "do not seem to be seconds"),
        *(
            (f"1 2 1\n2 {odd} 1\n", {}, "line 2: node ids are whole numbers")
            for odd in ("NaN", "n/a", "NULL", "\\N", "1.2E+15", "#REF!")
        ),
        ('// note\n{"edges": []}', {}, "line 1, column 1"),
        ("# nothing\n", {}, "no edges"),
        ("source,target,time\n", {}, "no edges"),
        (gzip.compress(PLAIN.encode())[:-9], {}, "cut short"),
        (PLAIN.encode("utf-16"), {}, "line 1: this is not text in utf-8.* give its encoding"),
        (PLAIN.encode("utf-16-le"), {}, "line 1: a NUL shows that this is not text in utf-8"),
        ((PLAIN * 999 + "é b 1").encode("cp1252"), {}, "line 2998: this is not text in utf-8"),
        (PLAIN, {"encoding": "ansi-1"}, "unknown encoding"),
        (PLAIN, {"separator": "::"}, "one character"),
        ('a,b,1\n"a,b,2\na,b,3\n', {}, "line 2: a quote is not closed"),
        ('1,2,1\n"1,234",2,1\n', {}, "line 2: node ids are whole numbers"),
        ("a\tb\t1\nNew York\t2\n", {}, "line 2: expected 3 fields"),
        ("Messages\n" + PLAIN, {}, "line 1: .* If this is a title"),
        ('"a,b,1\na,b,2\nc",b,3\n', {}, "line 1: a quoted node id holds a line break"),
        pytest.param('a,b,"' + "x" * 200_000 + '"', {}, "field limit", id="a huge cell"),
        (b"PK\x03\x04\0\0", {}, "not text"),
        (PLAIN, {"columns": ["source", "target"]}, "columns must list"),
        *((PLAIN, {"period": p}, "period must be") for p in (0, -1, "1M", "5ms", "0d", "day")),
        ('{"edges": [[0, 1]], "FX": [[1, 2]]}', {"period": 1}, "for edge lists"),
        ('{"edges":\n [[0, 1],]}', {}, "line 2, column"),
        ('{"edges": [[0, 2]], "FX": [[1, 2]]}', {}, "period 0 names node 2"),
        ('{"edges": [[0, 0.5]], "FX": [[1, 2]]}', {}, "pairs of node numbers"),
        ('{"edges": [], "FX": [[1, 2], [3]]}', {}, r'\["FX"\] is not a table'),
        ('{"edges": [], "FX": [[1, NaN]]}', {}, r'\["FX"\]\[0\]\[1\] is not finite'),
        ('{"edges": [], "weights": [1], "FX": [[1]]}', {}, "1 entries for 0 edges"),
        ('{"time_periods": 2, "0": {"edges": [], "y": [1]}}', {}, r'\["1"\]\["edges"\] is missing'),
        ('{"nodes": [{"id": 1, "y": [1]}], "links": [{"source": 1, "target": 2}]}', {}, "known"),
        ('{"frames": []}', {}, "fit no layout"),
    ],
)
def test_a_fault_is_named(content, options, message, read):
    with pytest.raises(ValueError, match=message):
        read(content, **options)


def test_a_line_that_might_be_an_edge_is_never_dropped_in_silence(read, caplog):
    with caplog.at_level(logging.WARNING, "paceline"):
        snapshots = read('x y z\n#tag a 1\n"#tag" b 1\n')
    assert edges(snapshots) == [{("#tag", "b"): 1}]
    assert "line 1 for a header" in caplog.text
    assert "from line 2" in caplog.text


def test_an_unused_column_is_named(read, caplog):
    with caplog.at_level(logging.WARNING, "paceline"):
        assert edges(read("source,target,rating,time\na,b,-3,1\n")) == [{("a", "b"): 1}]
    assert "'rating' are not used" in caplog.text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "latin-1"])
def test_ids_keep_their_accents(read, encoding):
    assert edges(read("café señor 1\n".encode(encoding), encoding=encoding)) == [
        {("café", "señor"): 1}
    ]


PAIRS, WEIGHTS, VALUES = [[0, 1], [2, 1]], [2, 0.5], [[1, 2, 3], [4, 5, 6]]
LAYOUTS = {
    "by period": {
        "time_periods": 2,
        **{t: {"edges": PAIRS, "weights": WEIGHTS, "y": VALUES[t]} for t in (1, 0)},
    },
    "values by period": {
        **{"edges": PAIRS, "weights": WEIGHTS, "time_periods": 2},
        **{t: {"y": VALUES[t]} for t in (1, 0)},
    },
    "mapping": {
        "edge_mapping": {
            "edge_index": {1: PAIRS, 0: PAIRS},
            "edge_weight": {0: WEIGHTS, 1: WEIGHTS},
        },
        "y": VALUES,
    },
    "links": {
        "nodes": [{"bus_stop": 70 - n, "y": [n + 1, n + 4]} for n in range(3)],
        "links": [
            {"source": 70, "target": 69, "weight": 2},
            {"source": 68, "target": 69, "weight": 0.5},
        ],
    },
    **{key: {"edges": PAIRS, "weights": WEIGHTS, key: VALUES} for key in ("FX", "X", "block")},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_json_layout_gives_the_same_snapshots(layout, read):
    snapshots = read(gzip.compress(json.dumps(LAYOUTS[layout], indent=1).encode()))
    assert [s.y.tolist() for s in snapshots] == [s.x[:, 0].tolist() for s in snapshots] == VALUES
    assert [s.edge_index.T.tolist() for s in snapshots] == [PAIRS] * 2
    assert [s.edge_weight.tolist() for s in snapshots] == [WEIGHTS] * 2


def test_the_public_graphs_have_their_published_sizes():
    covid = graph.read(public_data("graphs/england_covid.json"))
    assert (len(covid), {s.x.shape for s in covid}) == (61, {(129, 1)})
    tennis = graph.read(public_data("graphs/twitter_tennis_rg17.json"))
    counts = [s.num_edges for s in tennis]
    assert (len(tennis), min(counts), max(counts), tennis[0].x.shape) == (120, 41, 936, (1000, 2))
    college = graph.read(public_data("graphs/CollegeMsg.txt"), period="1w")
    assert sum(s.edge_weight.sum() for s in college) == 59_835
    assert len(torch.cat([s.n_id for s in college]).unique()) == 1899
