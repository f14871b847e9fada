"""The part of a checkpoint that every rank writes: its shard of each embedding table.

A shard may be larger than memory, so it is not copied first. Training waits while it is written.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import nn

from paceline import sharded
from paceline.checkpoints.format import CheckpointError, Contents
from paceline.checkpoints.store import Draft, Store
from paceline.checkpoints.writer import Writer
from paceline.peers import Peers
from paceline.sharded import Sharded

Tables = Mapping[str, Sharded]


def tables_in(state: Mapping[str, Any]) -> Tables:
    modules = {name: item for name, item in state.items() if isinstance(item, nn.Module)}
    names: dict[Sharded, str] = {}
    for name, module in modules.items():
        for path, table in sharded.within(module).items():
            names.setdefault(table, f"{name}.{path}".rstrip("."))
    return {name: table for table, name in names.items()}


def check_shared(store: Store | None, peers: Peers) -> None:
    """Collective. A rank that cannot write its shard should say so now, not at the first save."""
    own = peers.from_first(store.own if store else Path())
    if not all(seen := peers.gather(own.exists())):
        raise CheckpointError(
            f"rank {seen.index(False)} cannot see what rank 0 writes in {own.parent}. All ranks "
            "must share the folder, since each writes its own part of the state."
        )


def write(tables: Tables, peers: Peers, writer: Writer | None, step: int) -> Draft | None:
    """Collective. None if some rank failed, which rank 0's `writer` has then reported."""
    for table in tables.values():
        table.settle()
    return write_together(
        lambda folder: _write_own(tables, folder, peers.rank), peers, writer, step
    )


def write_together(
    write_own: Callable[[Path], dict[str, str] | OSError],
    peers: Peers,
    writer: Writer | None,
    step: int,
) -> Draft | None:
    """The same, for any files. `write_own` gives the checksum of each."""
    while True:
        draft = peers.from_first(writer.draft() if writer else Draft(Path()))
        outcomes = peers.gather(write_own(draft.folder))
        errors = [outcome for outcome in outcomes if isinstance(outcome, OSError)]
        if not errors:
            for outcome in outcomes:
                assert isinstance(outcome, dict)
                draft.shards.update(outcome)
            return draft
        if not peers.from_first(writer is not None and writer.retry(draft, errors[0], step)):
            return None


def read(tables: Tables, contents: Contents, folder: Path) -> None:
    saved = contents.get("tables", {})
    if saved.keys() != tables.keys():
        raise ValueError(f"it holds the embedding tables {list(saved)}, not {list(tables)}")
    ranks = range(len(contents["loop"]["random"]))
    for number, (name, description) in enumerate(saved.items()):
        tables[name].read_shards(description, [_stem(folder, number, rank) for rank in ranks])


def _write_own(tables: Tables, folder: Path, rank: int) -> dict[str, str] | OSError:
    checksums: dict[str, str] = {}
    try:
        folder.mkdir(exist_ok=True)  # Not its parent, which a later attempt may have taken away.
        for number, table in enumerate(tables.values()):
            checksums |= table.write_shard(_stem(folder, number, rank))
    except OSError as error:
        return error
    return checksums


def _stem(folder: Path, number: int, rank: int) -> Path:
    return folder / f"table-{number}-rank-{rank}"
