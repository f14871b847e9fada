"""Cutting a list of timed edges into snapshots. The order of the rows makes no difference."""

import itertools
import math
import re
import unicodedata
from datetime import timedelta
from numbers import Real

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.utils import coalesce, degree

from paceline.balance.speed import Floats
from paceline.graph.files import values
from paceline.graph.files.edge_list import Edges

Period = float | timedelta | None

MOST_SNAPSHOTS = 20_000
"""More than this come from a wrong unit or a stray time, and would only fill the memory."""

_UNITS = {
    1: "s sec second",
    60: "m min minute",
    3600: "h hr hour",
    86_400: "d day",
    604_800: "w week",
}


def parse_period(period: object) -> Period:
    found = period
    if isinstance(period, str):
        match = re.fullmatch(r"\s*(\d*\.?\d+)\s*([a-z]+?)s?\s*", period.replace("M", "?").lower())
        found = values.number(period) or math.nan
        for seconds, names in _UNITS.items():
            if match and match[2] in names.split() and not period.endswith("ms"):
                found = timedelta(seconds=float(match[1]) * seconds)
    if found is None or (isinstance(found, timedelta) and found > timedelta(0)):
        return found
    if isinstance(found, Real) and 0 < float(found) < math.inf:
        return float(found)
    raise ValueError(
        f'period must be a positive number, a timedelta, or like "30s", "15min", "6h", "1d" or '
        f'"2w", not {period!r}'
    )


def snapshots(edges: Edges, period: Period, *, undirected: bool, all_nodes: bool) -> list[Data]:
    places, starts = _places(edges, period)
    names, numbers = _numbered(list(edges.names))
    ends = torch.from_numpy(numbers[np.asarray(edges.ends)]).view(-1, 2).T
    weights = torch.from_numpy(np.array(edges.weights))
    order = torch.from_numpy(places.argsort(kind="stable"))
    rows = order.split(np.bincount(places, minlength=len(starts)).tolist())
    everyone = torch.arange(len(names)) if all_nodes else None
    found = []
    for start, own in zip(starts.tolist(), rows, strict=True):
        snapshot = _snapshot(ends[:, own], weights[own], everyone, undirected)
        snapshot.node_name = names if all_nodes else names[snapshot.n_id.numpy()]
        snapshot.start_time = start
        found.append(snapshot)
    return found


def _snapshot(ends: Tensor, weights: Tensor, ids: Tensor | None, undirected: bool) -> Data:
    if undirected:
        apart = ends[0] != ends[1]
        ends = torch.cat([ends, ends[:, apart].flip(0)], dim=1)
        weights = torch.cat([weights, weights[apart]])
    if ids is None:
        ids, ends = ends.unique(return_inverse=True)
    ends, weights = coalesce(ends, weights, len(ids))
    x = torch.stack([degree(ends[1], len(ids)), degree(ends[0], len(ids))], dim=1).log1p()
    return Data(x=x, edge_index=ends, edge_weight=weights.to(x.dtype), n_id=ids)


def _numbered(written: list[str]) -> tuple[NDArray[np.object_], NDArray[np.int64]]:
    """The distinct ids in order, and the place among them of each id as it was written."""
    digits = list(itertools.takewhile(bool, (values.whole(name) or "" for name in written)))
    whole = len(digits) == len(written)
    written = digits if whole else [unicodedata.normalize("NFC", name) for name in written]
    names = sorted(set(written), key=lambda name: (len(name) if whole else 0, name))
    place = {name: number for number, name in enumerate(names)}
    return np.array(names, dtype=object), np.array([place[name] for name in written], np.int64)


def _places(edges: Edges, period: Period) -> tuple[NDArray[np.int64], Floats]:
    """Each edge's snapshot, and when each snapshot starts."""
    times = np.array(edges.times)
    if period is None:
        starts, places = np.unique(times, return_inverse=True)
        if len(starts) > MOST_SNAPSHOTS or 1 < 0.5 * len(times) < len(starts) > 100:
            raise ValueError(
                f"its {len(times)} edges have {len(starts)} distinct times. Say how long a "
                'snapshot is, as in period="1d".'
            )
        return places, starts
    if isinstance(period, timedelta):
        times, period = times if edges.dated else _unix_seconds(times), period.total_seconds()
        if not edges.dated and times.max() < 1e8 and 0 < np.ptp(times) < period:
            raise ValueError(
                f"its times run only from {times.min():g} to {times.max():g}, so they do not seem "
                "to be seconds. Give period as a number in their own unit, as in period=1."
            )
    slots = np.floor(times / period + 1e-9)  # 0.3 / 0.1 falls just short of 3.
    count = slots.max() - slots.min() + 1
    if count > MOST_SNAPSHOTS:
        raise ValueError(
            f"the times from line {edges.lines[int(times.argmin())]} to line "
            f"{edges.lines[int(times.argmax())]} span {count:.0f} periods, and at most "
            f"{MOST_SNAPSHOTS} snapshots are made. Check those lines, or use a longer period."
        )
    return (slots - slots.min()).astype(np.int64), (slots.min() + np.arange(count)) * period


def _unix_seconds(times: Floats) -> Floats:
    """From seconds, from milli-, micro- or nanoseconds since 1973, or from dates like 20240131."""
    if times.min() >= 1800_00_00 and times.max() < 2200_00_00:
        days, places = np.unique(times, return_inverse=True)
        dates = [values.date(f"{day:.0f}") if day % 1 == 0 else None for day in days]
        if None not in dates:
            return np.array(dates, dtype=np.float64)[places]
    typical = float(np.median(times))
    return times / float(1000 ** sum(typical >= limit for limit in (1e11, 1e14, 1e17)))
