"""The data set as the ranks plan with it: numbered snapshots, their sizes, and windows of them."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Data

from paceline.graph.balance.costs import SnapshotSize, Window
from paceline.graph.overlap.cache import MISSING, Cache
from paceline.graph.overlap.recorder import Known
from paceline.graph.snapshots import Group, moved


class Catalogue:
    def __init__(self, dataset: Any) -> None:
        if not hasattr(dataset, "__len__") or not hasattr(dataset, "__getitem__"):
            raise TypeError("the loader's data set must be a list of groups, as graph.groups gives")
        self.groups: list[Group] = [dataset[index] for index in range(len(dataset))]
        if not self.groups:
            raise ValueError("the loader's data set has no groups")
        self.snapshots: list[Data] = []
        self.windows: list[Window] = []
        self.targets: list[int] = []
        self._numbers: dict[int, int] = {}
        for index, group in enumerate(self.groups):
            if not isinstance(group, Group):
                raise TypeError(
                    f"item {index} of the loader's data set is a {type(group).__name__}. "
                    "Make the data set with graph.groups(snapshots, window=...)."
                )
            self.windows.append(tuple(map(self._number, group.window)))
            self.targets.append(self._number(group.target))
        self.sizes = [SnapshotSize(s.num_nodes or 0, s.num_edges) for s in self.snapshots]

    def in_order_of_time(self, groups: Sequence[int]) -> list[int]:
        return sorted(groups, key=lambda group: (self.groups[group].start, group))

    def _number(self, snapshot: Data) -> int:
        if id(snapshot) not in self._numbers:
            self._numbers[id(snapshot)] = len(self.snapshots)
            # A copy holds on to the tensors, whose ids name them in the cache.
            self.snapshots.append(copy.copy(snapshot))
        return self._numbers[id(snapshot)]


class Fetcher:
    """Brings one step's groups to the device, each snapshot once."""

    def __init__(self, catalogue: Catalogue, device: torch.device, cache: Cache) -> None:
        self.known: dict[int, Known] = {}
        self._catalogue, self._device, self._cache = catalogue, device, cache
        self._fetched: dict[int, Data] = {}

    def group(self, number: int) -> Group:
        catalogue = self._catalogue
        window = tuple(map(self._snapshot, catalogue.windows[number]))
        target = self._snapshot(catalogue.targets[number])
        return replace(catalogue.groups[number], window=window, target=target)

    def _snapshot(self, number: int) -> Data:
        if number not in self._fetched:
            original, size = self._catalogue.snapshots[number], self._catalogue.sizes[number]
            snapshot = self._fetched[number] = self._on_device(original)
            self.known[id(snapshot)] = Known(("data", id(original)), size)
            for name, value in original:
                if isinstance(value, Tensor):
                    self.known[id(snapshot[name])] = Known(("data", id(value)), size)
        return self._fetched[number]

    def _on_device(self, original: Data) -> Data:
        if all(value.device == self._device for _, value in original if isinstance(value, Tensor)):
            return original
        key = "on device", id(original)
        if (snapshot := self._cache.get(key)) is MISSING:
            snapshot = moved(original, self._device)
            self._cache.put(key, snapshot)
        return snapshot
