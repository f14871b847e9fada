"""Reading snapshots from files."""

import io
import os
import re
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path

from torch_geometric.data import Data

from paceline.graph.files import edge_list, slicing, temporal_json

_JSON = re.compile(r'\s*(//.*\n\s*)*\{\s*["}]')


def read(
    path: str | os.PathLike[str],
    *,
    period: float | str | timedelta | None = None,
    columns: Sequence[str | None] | None = None,
    undirected: bool = False,
    all_nodes: bool = False,
) -> list[Data]:
    """Read a timestamped edge list, or a JSON file of PyTorch Geometric Temporal.

    It may be compressed. The options are for edge lists. Any fault in the file raises a ValueError
    that names its place.

    Args:
        period: The length of a snapshot: "6h", "1d", "2w", a timedelta, or a number in the file's
            own unit. Without it, each distinct time is a snapshot.
        columns: What each column holds, in order: "source", "target", "time", "weight", or None
            for one to skip. The default goes by the header, or is source, target, time.
        undirected: Add the reverse of every edge.
        all_nodes: Put every node in every snapshot, not only in those where it has an edge.
    """
    length, roles = slicing.parse_period(period), edge_list.check_columns(columns)
    try:
        text = _decode(Path(path).read_bytes())
        if _JSON.match(text[:4096]):
            if period is not None or columns is not None or undirected:
                raise ValueError("period, columns and undirected are for edge lists, not JSON")
            return temporal_json.snapshots(text)
        edges = edge_list.parse(io.StringIO(text, newline=None), roles)
        return slicing.snapshots(edges, length, undirected=undirected, all_nodes=all_nodes)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _decode(data: bytes) -> str:
    # Graphs that are built in memory train without these two.
    try:
        from bs4.dammit import UnicodeDammit
        from xopen import xopen
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "paceline.graph.read needs xopen and Beautiful Soup: pip install 'paceline[graph]'",
            name=error.name,
        ) from None
    try:
        data = xopen(io.BytesIO(data), "rb", threads=0).read()
    except Exception as error:  # Each kind of compression has errors of its own.
        raise ValueError(f"the compressed file is damaged or cut short: {error}") from None
    # Latin-1 keeps distinct ids distinct, whatever the code page.
    text = UnicodeDammit(data, user_encodings=["utf-8", "latin-1"]).unicode_markup or ""
    if "\0" in text[:4096]:
        raise ValueError("this is not text. Unpack it, or export it as CSV in UTF-8.")
    return text
