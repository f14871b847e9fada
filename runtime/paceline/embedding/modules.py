"""The modules that scripts hold, in place of `nn.Embedding` and `nn.EmbeddingBag`."""

import math
import os
import weakref
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal, NoReturn, TypedDict, Unpack, get_args

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from paceline.collectives.communicator import shared
from paceline.common.arguments import check_whole
from paceline.common.log import logger
from paceline.embedding import inputs
from paceline.embedding.channel import Channel
from paceline.embedding.device_rows import sum_rows, to_device
from paceline.embedding.exchange import Method
from paceline.embedding.holding import Holding
from paceline.embedding.inputs import Lookup
from paceline.embedding.keys import Ints, Virtual
from paceline.embedding.room import agree_on_room
from paceline.embedding.table import Table
from paceline.job import session
from paceline.job.sharded import ShardedModule
from paceline.reporting.progress import TableProgress

Exchange = Literal["auto"] | Method


class _Options(TypedDict, total=False):
    ids: Callable[[Any], Any] | None
    fields: int | None
    padding_idx: int | None
    std: float
    cache_rows: int
    memory_bytes: int | None
    directory: str | os.PathLike[str] | None
    exchange: Exchange


class _Module(ShardedModule):
    def __init__(
        self,
        embedding_dim: int,
        *,
        ids: Callable[[Any], Any] | None = None,
        fields: int | None = None,
        padding_idx: int | None = None,
        std: float = 0.01,
        cache_rows: int = 1 << 18,
        memory_bytes: int | None = None,
        directory: str | os.PathLike[str] | None = None,
        exchange: Exchange = "auto",
    ) -> None:
        """All ranks make the same tables in the same order.

        Args:
            embedding_dim: The length of a row. Rows are made on first use, so there is no count.
            ids: Gets this rank's part of a batch from the prepared loader, and returns what
                `forward` will be given. Rows are then fetched while earlier batches train.
            fields: So many columns of ids, in each of which an id has a row of its own.
            padding_idx: An id whose vector is zero, and which has no row.
            std: The spread of a new row's values.
            cache_rows: How many rows this rank keeps on its device, for an even part of them.
            memory_bytes: Host memory for this rank's rows. The rest go to disk.
            directory: Where on disk. The default is the system's folder for temporary files.
            exchange: How rows travel. "auto" times the others on real batches.
        """
        super().__init__()
        check_whole("embedding_dim", embedding_dim, 1)
        if fields is not None:
            check_whole("fields", fields, 1)
        if padding_idx is not None:
            check_whole("padding_idx", padding_idx, -(2**63), most=2**63 - 1)
        if not isinstance(std, int | float) or not 0 <= std < math.inf:
            raise ValueError(f"std must be a finite number that is not negative, not {std!r}")
        if ids is not None and not callable(ids):
            raise TypeError("ids must be a function of a batch, such as lambda batch: batch[0]")
        self.embedding_dim, self.fields, self.padding_idx = embedding_dim, fields, padding_idx
        # Stands for the rows wherever torch wants a parameter. Its value means nothing.
        self.handle = nn.Parameter(torch.zeros(1))
        seed = _agreed_seed(embedding_dim, fields, std, exchange, ids is not None)
        room = agree_on_room(session.current(), embedding_dim, cache_rows, memory_bytes, directory)
        channel = Channel(shared(False))
        holding = Holding(
            self.handle, room, channel, dim=embedding_dim, fields=fields, seed=seed, std=std
        )
        keys_of = _keys_of(weakref.proxy(self), ids) if ids else None
        self._table = Table(
            session.current(), holding, keys_of, _methods(exchange, ahead=ids is not None)
        )
        self._warned = False

    @property
    def sharded(self) -> Table:
        return self._table

    def export(self, folder: str | os.PathLike[str]) -> None:
        """Write the ids and their weights as NumPy files. All ranks call it, and rank 0 writes."""
        self._table.settle()
        self._table.holding.export(Path(folder).resolve())
        self._table.kept = True

    def load(self, folder: str | os.PathLike[str]) -> None:
        """Replace the rows with those of an export, which all ranks must be able to read."""
        self._table.vacate("load rows")
        self._table.holding.load(Path(folder))

    def statistics(self) -> dict[str, float]:
        """Counts over all ranks, as they were when the latest training batch was planned."""
        by_rank = [asdict(counts) for counts in self._table.counts or [TableProgress()]]
        total = {name: sum(counts[name] for counts in by_rank) for name in by_rank[0]}
        return total | {"hit_ratio": total["hits"] / max(total["hits"] + total["misses"], 1)}

    def extra_repr(self) -> str:
        return f"{self.embedding_dim}, fields={self.fields}, padding_idx={self.padding_idx}"

    def __getstate__(self) -> NoReturn:
        raise TypeError(
            "a paceline.embedding table is divided between the ranks, so it cannot be copied or "
            "pickled. Save it with paceline.checkpoint or export."
        )

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        if self._table.holding.steps and not self._table.kept:
            self._table.kept = True
            logger.warning(
                "state_dict() does not hold the rows of %s. Save them with paceline.checkpoint, "
                "or with the table's export.",
                self._table.name,
            )
        super()._save_to_state_dict(*args, **kwargs)

    @abstractmethod
    def _parse(self, *args: Any, **kwargs: Any) -> Lookup:
        """Takes the arguments of `forward`."""

    def _rows_for(self, lookup: Lookup) -> tuple[Tensor, Virtual]:
        """A small table of distinct rows, and the lookup's keys in terms of it."""
        learning = torch.is_grad_enabled() and self.handle.requires_grad
        if learning and self.training and self._table.holding.rule:
            rows, virtual, sink = self._table.train_on(lookup.keys)
        else:
            (rows, virtual), sink = self._table.read(lookup.keys), self._stray_gradient
        if learning:
            rows = _WithGradient.apply(self.handle, rows, sink)  # type: ignore[no-untyped-call]
        return rows, virtual

    def _stray_gradient(self, gradient: Tensor) -> None:
        if self.training:
            raise RuntimeError(
                f"{self._table.name} has no optimiser, and torch's cannot reach its rows. Make "
                "paceline.embedding.SGD, Adagrad or SparseAdam for the model and step it as "
                "well, or freeze the table with requires_grad_(False)."
            )
        if not self._warned:
            self._warned = True
            logger.warning("%s is in eval mode, so its rows are not trained", self._table.name)


class Embedding(_Module):
    """A row for any 64-bit id. Ids of shape `(...)` give `(..., embedding_dim)`.

    With `fields`, the last dimension of the ids is the field.
    """

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, input: Tensor) -> Tensor:
        lookup = self._parse(input)
        rows: Tensor = _Spread.apply(*self._rows_for(lookup))  # type: ignore[no-untyped-call]
        if lookup.real is not None:
            padded = rows.new_zeros((len(lookup.real), self.embedding_dim))
            rows = padded.index_copy_(0, to_device(np.flatnonzero(lookup.real), rows.device), rows)
        return rows.view((*lookup.shape, self.embedding_dim))

    def _parse(self, input: Tensor) -> Lookup:
        return inputs.single(input, self.fields, self.padding_idx)


class EmbeddingBag(_Module):
    """Pools the rows of each bag of ids. Bags are the rows of `input`, or start at `offsets`.

    With `fields`, a sample has one bag for each, in turn, and the result is
    `(samples, fields, embedding_dim)`.
    """

    def __init__(
        self,
        embedding_dim: int,
        *,
        mode: Literal["sum", "mean", "max"] = "mean",
        include_last_offset: bool = False,
        **options: Unpack[_Options],
    ) -> None:
        if mode not in ("sum", "mean", "max"):
            raise ValueError(f"mode must be sum, mean or max, not {mode!r}")
        super().__init__(embedding_dim, **options)
        self.mode, self.include_last_offset = mode, include_last_offset

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        lookup = self._parse(input, offsets)
        starts = inputs.bag_starts(input, offsets, self.include_last_offset)
        rows, virtual = self._rows_for(lookup)
        index, padding = virtual.index, None
        if lookup.real is not None:
            index, padding = np.full(len(lookup.real), len(rows)), len(rows)
            index[lookup.real], rows = virtual.index, F.pad(rows, (0, 0, 0, 1))
        pooled = F.embedding_bag(
            to_device(index, rows.device),
            rows,
            to_device(starts, rows.device),
            mode=self.mode,
            per_sample_weights=None if per_sample_weights is None else per_sample_weights.flatten(),
            padding_idx=padding,
        )
        return pooled.unflatten(0, (-1, self.fields)) if self.fields else pooled

    def _parse(self, input: Tensor, offsets: Tensor | None = None, _: Any = None) -> Lookup:
        starts = None
        if self.fields:
            starts = inputs.bag_starts(input, offsets, self.include_last_offset)
        return inputs.bags(input, starts, self.fields, self.padding_idx)


class _WithGradient(torch.autograd.Function):
    """Gives the rows' gradient to the table. The handle's is zero, or NaN if theirs is not finite.

    Summed with the dense gradients, that tells a GradScaler on every rank to skip the step.
    """

    @staticmethod
    def forward(ctx: Any, handle: Tensor, rows: Tensor, sink: Callable[[Tensor], None]) -> Tensor:
        ctx.sink = sink
        return rows.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        finite = gradient.sum().view(1) * 0
        ctx.sink(gradient)  # It is the lookup's own, so the table may overwrite it.
        return finite, None, None


class _Spread(torch.autograd.Function):
    """From distinct rows to one for each occurrence."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, virtual: Virtual) -> Tensor:
        ctx.virtual = virtual
        return rows.index_select(0, to_device(virtual.index, rows.device))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return sum_rows(gradient, ctx.virtual), None


def tables_of(model: nn.Module) -> list[Table]:
    return [module._table for module in model.modules() if isinstance(module, _Module)]


def _keys_of(module: Any, ids: Callable[[Any], Any]) -> Callable[[Any], Ints]:
    """`module` is a weak proxy, so that a dropped table frees its memory at once."""

    def keys(batch: Any) -> Ints:
        try:
            given = ids(batch)
            lookup: Lookup = module._parse(*given if isinstance(given, tuple | list) else [given])
        except Exception as error:
            error.add_note("in the `ids` function, which returns the arguments of the table's call")
            raise
        return lookup.keys

    return keys


def _agreed_seed(*settings: object) -> int:
    """Like `nn.Embedding`'s first values, it follows rank 0's `torch.manual_seed`."""
    everyone = session.current().peers.gather(
        (settings, int(torch.randint(2**62, (), device="cpu")))
    )
    for rank, (theirs, _) in enumerate(everyone):
        if theirs != everyone[0][0]:
            raise ValueError(
                "embedding_dim, fields, std, exchange and the use of ids must be the same on all "
                f"ranks, but rank 0 has {everyone[0][0]} and rank {rank} has {theirs}"
            )
    return everyone[0][1]


def _methods(exchange: Exchange, *, ahead: bool) -> list[Method]:
    if exchange not in ("auto", *get_args(Method)):
        raise ValueError(f"exchange must be auto, alltoall, early or allreduce, not {exchange!r}")
    if exchange == "early" and not ahead:
        raise ValueError("exchange='early' sends rows ahead of their batch, so it needs `ids`")
    if exchange != "auto":
        return [exchange]
    if session.current().peers.size == 1:
        return ["alltoall"]
    return ["alltoall", "early", "allreduce"] if ahead else ["alltoall", "allreduce"]
