"""A table's shard over its life: made at first use, converted, saved and replaced."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from paceline.embedding import files
from paceline.embedding.channel import Channel
from paceline.embedding.room import Room
from paceline.embedding.shard import Layout, Rule, Shard
from paceline.hardware import devices
from paceline.reporting.progress import TableProgress


class Holding:
    """The shard follows `handle`, which `Module.to` moves and converts, and the optimiser."""

    def __init__(
        self,
        handle: nn.Parameter,
        room: Room,
        channel: Channel,
        *,
        dim: int,
        fields: int | None,
        seed: int,
        std: float,
    ) -> None:
        self.handle, self._room, self._channel = handle, room, channel
        self._settings: dict[str, Any] = {"dim": dim, "fields": fields, "seed": seed, "std": std}
        self.rule: Rule | None = None
        """None until an optimiser is made."""
        self.steps = 0
        self.counts = TableProgress()
        self.shard: Shard | None = None

    def current(self) -> Shard:
        """The shard as it is, for reading."""
        if self.shard is None:
            self.shard = self._empty(self._settings, self.rule)
        return self.shard

    def fits(self) -> bool:
        return self.current().layout == self._layout(self._settings, self.rule)

    def convert(self) -> None:
        """Copy the rows into the layout that training needs now."""
        old, new = self.current(), self._empty(self._settings, self.rule)
        same_optimiser = old.layout.rule.name == new.layout.rule.name
        for keys, rows in old.chunks(len(old)):
            new.insert(keys, rows if same_optimiser else rows[:, : old.layout.dim])
        self.shard, self.steps = new, self.steps if same_optimiser else 0

    def describe(self) -> dict[str, Any]:
        return {**self._settings, "rule": asdict(self.current().layout.rule), "steps": self.steps}

    def restore(self, description: dict[str, Any], stems: Sequence[Path]) -> None:
        saved = Rule(**description["rule"])
        if self.rule and saved.name and self.rule.name != saved.name:
            raise ValueError(f"its table was trained with {saved.name}, not {self.rule.name}")
        pairs = [files.pair_at(stem) for stem in stems]
        self._settings, self.shard = self._read(description, pairs, self.rule or saved, saved)
        self.steps = description["steps"]

    def export(self, folder: Path) -> None:
        files.export(self.current(), self._channel, folder, self._settings)

    def load(self, folder: Path) -> None:
        """Collective. If any rank fails, all keep the rows that they had."""
        try:
            settings, pair = files.open_export(folder)
            loaded = self._read(settings, [pair], self.rule, Rule())
        except Exception as error:
            error.add_note(f"while loading the table in {folder}")
            self._channel.agree([], error)
            raise
        self._channel.agree([])
        (self._settings, self.shard), self.steps = loaded, 0

    def _read(
        self, saved: dict[str, Any], pairs: Sequence[files.Pair], rule: Rule | None, stored: Rule
    ) -> tuple[dict[str, Any], Shard]:
        settings = {name: saved.get(name, own) for name, own in self._settings.items()}
        for name in ("dim", "fields"):
            if settings[name] != self._settings[name]:
                raise ValueError(
                    f"the saved table has {name}={settings[name]}, not {self._settings[name]}"
                )
        seed, std = settings["seed"], settings["std"]
        if type(seed) is not int or not 0 <= seed < 2**64 or type(std) not in (int, float):
            raise ValueError(f"the saved table has seed={seed!r} and std={std!r}")
        shard = self._empty(settings, rule)
        width = replace(shard.layout, rule=stored).width
        for pair in pairs:
            files.read_into(shard, pair, width=width, rank=self._channel.rank)
        return settings, shard

    def _empty(self, settings: dict[str, Any], rule: Rule | None) -> Shard:
        layout = self._layout(settings, rule)
        if layout.dtype not in (torch.float32, torch.float64):
            raise TypeError(
                f"rows are float32 or float64, not {layout.dtype}. For mixed precision, leave the "
                "table as it is and use torch.autocast."
            )
        if layout.device.type != "cpu" and not devices.is_gpu(layout.device):
            raise ValueError(f"a table's cache is on the CPU or a CUDA device, not {layout.device}")
        return Shard(layout, self._room, self.counts)

    def _layout(self, settings: dict[str, Any], rule: Rule | None) -> Layout:
        values = settings["dim"], settings["seed"], settings["std"]
        return Layout(*values, rule or Rule(), self.handle.dtype, self.handle.device)
