"""Reading snapshots from files."""

import csv
import io
import itertools
import os
import re
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, Protocol, runtime_checkable

from torch_geometric.data import Data

from paceline.graph.files import edge_list, slicing, temporal_json

_JSON = re.compile(r'\s*(//.*\n\s*)*\{\s*["}]')


@runtime_checkable
class DataFrame(Protocol):
    """What is used of a pandas DataFrame."""

    def to_csv(self, *arguments: Any, **options: Any) -> Any: ...


def read(
    path: str | os.PathLike[str] | DataFrame,
    *,
    period: float | str | timedelta | None = None,
    columns: Sequence[str | None] | None = None,
    undirected: bool = False,
    all_nodes: bool = False,
    separator: str | None = None,
    encoding: str = "utf-8",
) -> list[Data]:
    """Read a timestamped edge list, or a JSON file of PyTorch Geometric Temporal.

    It may be compressed, and an edge list may be a pandas DataFrame. The options are for edge
    lists. Any fault in the file raises a ValueError that names its place.

    Args:
        period: The length of a snapshot: "6h", "1d", "2w", a timedelta, or a number in the file's
            own unit. Without it, each distinct time is a snapshot.
        columns: What each column holds, in order: "source", "target", "time", "weight", or None
            for one to skip. The default goes by the header, or is source, target, time.
        undirected: Add the reverse of every edge.
        all_nodes: Put every node in every snapshot, not only in those where it has an edge.
        separator: What stands between columns, for a file that has several readings.
        encoding: The file's, if it is not UTF-8.
    """
    from paceline import delimited  # Graphs that are built in memory train without its libraries.

    length, roles = slicing.parse_period(period), edge_list.check_columns(columns)
    try:
        if isinstance(path, DataFrame):
            text = io.StringIO(path.to_csv(index=False, quoting=csv.QUOTE_NONNUMERIC))
            table = delimited.read(enumerate(text, 1), is_header=lambda _: True, separator=",")
        else:
            lines = delimited.lines(path, encoding)
            head = list(itertools.islice(lines, 20))
            lines = itertools.chain(head, lines)
            if _JSON.match("".join(text[:4096] for _, text in head)):
                if period is not None or columns is not None or undirected:
                    raise ValueError("period, columns and undirected are for edge lists, not JSON")
                return temporal_json.snapshots("".join(text for _, text in lines))
            lines = edge_list.without_remarks(lines)
            table = delimited.read(lines, is_header=edge_list.is_header, separator=separator)
        edges = edge_list.parse(table, roles)
        return slicing.snapshots(edges, length, undirected=undirected, all_nodes=all_nodes)
    except ValueError as error:
        name = "the data frame as CSV" if isinstance(path, DataFrame) else path
        raise ValueError(f"{name}: {error}") from None
