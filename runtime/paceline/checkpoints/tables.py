"""The embedding tables in a checkpoint: each rank writes its shard of each."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from paceline.checkpoints.format import Contents
from paceline.job import sharded
from paceline.job.peers import Peers
from paceline.job.sharded import Sharded

Tables = Mapping[str, Sharded]


def tables_in(state: Mapping[str, Any]) -> Tables:
    modules = {name: item for name, item in state.items() if isinstance(item, nn.Module)}
    names: dict[Sharded, str] = {}
    for name, module in modules.items():
        for path, table in sharded.within(module).items():
            names.setdefault(table, f"{name}.{path}".rstrip("."))
    return {name: table for table, name in names.items()}


class FrozenTables:
    """This rank's shards as they are now. Constructing it is collective."""

    def __init__(self, tables: Tables) -> None:
        self._shards = [table.freeze() for table in tables.values()]

    def write(self, folder: Path, peers: Peers) -> dict[str, str] | OSError:
        checksums: dict[str, str] = {}
        try:
            folder.mkdir(exist_ok=True)  # Not its parent, which a later attempt may have taken.
            for number, shard in enumerate(self._shards):
                checksums |= shard.write(_stem(folder, number, peers.rank))
        except OSError as error:
            return error
        return checksums

    def close(self) -> None:
        for shard in self._shards:
            shard.close()


def read(tables: Tables, contents: Contents, folder: Path) -> None:
    saved = contents.get("tables", {})
    if saved.keys() != tables.keys():
        raise ValueError(f"it holds the embedding tables {list(saved)}, not {list(tables)}")
    ranks = range(len(contents["loop"]["random"]))
    for number, (name, description) in enumerate(saved.items()):
        tables[name].read_shards(description, [_stem(folder, number, rank) for rank in ranks])


def _stem(folder: Path, number: int, rank: int) -> Path:
    return folder / f"table-{number}-rank-{rank}"
