"""Lending's course through a run: it follows the models' calls, and their backward passes.

It needs no loader and no optimiser. A step ends with a backward pass that exchanges gradients,
since all ranks come to that together.
"""

import contextlib
import functools
import itertools
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from paceline.balance.assignment import Size
from paceline.balance.costs import Costs
from paceline.balance.loans import Loan
from paceline.balance.pacing import Pacing
from paceline.balance.shares import Shares
from paceline.collectives.transports.gloo import calming_new_threads
from paceline.common.nested import tensors_in
from paceline.compat import graphs, internals, operators, shards
from paceline.gradients.attached import attach
from paceline.hardware import devices
from paceline.hardware.clock import Clock
from paceline.job.peers import Gathering, start_gather
from paceline.job.session import Session
from paceline.job.waiting import OwnCollectives
from paceline.lending import fitting
from paceline.lending.links import Kind, Link
from paceline.lending.padding import seems_padded
from paceline.lending.search import Search
from paceline.lending.sites import Site, is_due
from paceline.lending.transfer import Transfer
from paceline.lending.trimming import Trimmer
from paceline.lending.unexchanged import Unexchanged
from paceline.reporting import verdict
from paceline.sampling import randomness

_SECONDS_TO_MEET = 20.0
_LOOKS_FOR_PADDING = 8

_REMEDY = "Only a module that takes tensors with a row for each sample, and keeps no state, can."


class _Shared:
    """A part of the session, for its present members. Constructing it is collective."""

    def __init__(self, session: Session) -> None:
        with calming_new_threads():
            self.group: Any = dist.new_group(backend="gloo", timeout=session.world.timeout)
        self.tags = itertools.count()

    def close(self) -> None:
        dist.destroy_process_group(self.group)


class _Claims(weakref.WeakKeyDictionary[nn.Module, object]):
    """A part of the session: for each root, the mark of the `Lending` that serves it."""

    def __init__(self, session: Session) -> None:
        super().__init__()

    def close(self) -> None:
        self.clear()


def release(session: Session, model: nn.Module) -> None:
    """Whatever has lent this model's rows stops, since its gradients may now be weighted."""
    session.part(_Claims).update(dict.fromkeys(model.modules()))


def is_spoken_for(session: Session, root: nn.Module) -> bool:
    return root in session.part(_Claims)


@dataclass(eq=False)
class _Root:
    """A model whose backward pass exchanges its gradients."""

    number: int
    module: nn.Module
    search: Search
    call: Callable[..., Any]
    exchanges: Callable[[], bool]
    trains: bool
    """Its `training` when it last had a backward pass. In the other mode it is evaluated."""
    is_sharded: bool
    trained_at: int = -1
    compared_at: int = 0
    """Steps."""
    unexchanged: Unexchanged | None = None


class Lending:
    """Constructing it is collective, and so are `follow` and `stop`."""

    def __init__(
        self, session: Session, device: devices.Device, clock: Clock, costs: Costs, most: int
    ) -> None:
        self.pacing: Pacing | None = None
        """From when a call has shown how many rows there are."""
        self.first_shares: Shares | None = None
        self.used: list[Loan] = []
        """The loans of the latest call."""
        self.is_paused = False
        """Set alike on all ranks, for a batch whose gradients they weigh differently."""
        self.on_step: Callable[[], None] = lambda: None
        self._session, self._peers, self._shared = (
            session,
            session.peers,
            session.part_of_members(_Shared),
        )
        self._device, self._clock, self._limits = device, clock, session.peers.gather(most)
        self._tag, self._mark, self._claims = (
            next(self._shared.tags),
            object(),
            session.part(_Claims),
        )
        self._roots: weakref.WeakSet[_Root] = weakref.WeakSet()
        self._proven: dict[int, bool | None] = {}
        """Whether each root can lend, once known. A model may be freed on some ranks only."""
        self._loans: list[Loan] = []
        self._links: dict[int, Link] = {}
        self._open: list[Link] = []
        self._news: Gathering | None = None
        self._steps = self._news_at = self._draws = self._rows = 0
        self._started: float | None = None
        self._thread = threading.get_ident()
        self._inside: _Root | None = None
        self._objection: str | None = None
        self._is_busy = self._is_ending = self._is_stopped = self._has_told = False
        self._meets_in_backward = False
        self._trimmer = Trimmer(costs, session.progress)
        self._is_alone = self._awaits_padding = session.peers.size == 1
        """One process has nobody to lend to, but its calls can be trimmed."""
        self._calls = 0
        session.part(OwnCollectives).listen(self._on_collective)

    @property
    def is_in_lockstep(self) -> bool:
        """Whether the ranks meet in each layer that they lend, for FSDP or BatchNorm."""
        sites = [site for root in self._roots for site in root.search.proven]
        return bool(sites) and all(site.merges for site in sites)

    def follow(self, root: nn.Module, exchanges: Callable[[], bool]) -> None:
        """`root` is a model, or DDP around it. `exchanges` is asked at each of its calls."""
        number, call = len(self._proven), operators.call_of(root)
        search = Search(root, self._peers, self._device, self._intercept)
        known = _Root(number, root, search, call, exchanges, root.training, shards.within(root))
        self._roots.add(known)
        self._proven[number], self._claims[root] = None, self._mark
        around = functools.partial(self._call_root, known)
        attach(root, operators.CALL, operators.uncompiled(around, operators.call_of(root)))

    def stop(self, reason: str, remedy: str = "") -> None:
        if not (self._is_stopped or self._is_alone):
            verdict.holds(self._session.progress, reason, remedy)
        self._is_stopped, self._loans = True, []

    def _intercept(self, site: Site) -> None:
        around = functools.partial(self._call_site, site)
        attach(site.module, site.entry, operators.uncompiled(around, site.call))

    def _call_root(self, root: _Root, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        serves = self._claims.get(root.module) is self._mark
        if self._inside or self._is_busy or not serves or not _may_train():
            return call(*args, **kwargs)
        if self._awaits_padding:
            self._calls += 1
            if self._calls > _LOOKS_FOR_PADDING or not seems_padded(args, kwargs):
                return call(*args, **kwargs)
            self._awaits_padding = False
        self._thread, self._is_ending = threading.get_ident(), False
        self._fence(Kind.FORWARD)
        self._check_untouched(root)
        training, exchanges = root.module.training, root.exchanges()
        if training == root.trains and not self._is_stopped:
            self._prepare(root, functools.partial(root.call, *args, **kwargs))
            self._inside = root
        self.used = self._loans if self._inside and not self.is_paused else []
        try:
            output = call(*args, **kwargs)
        finally:
            self._inside = None
        hook = functools.partial(self._on_backward, root, training, exchanges)
        for node in {tensor.grad_fn for tensor in tensors_in(output)} - {None}:
            node.register_prehook(hook)  # type: ignore[union-attr]
        return output

    def _call_site(self, site: Site, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        root, at_home = self._inside, functools.partial(call, *args, **kwargs)
        if fitting.is_at_work():
            return at_home()
        if internals.in_backward() and not self._is_busy:
            site.fault = "is computed again in backward"
        if self._is_busy or not (root and site in root.search.sites and _may_train()):
            return at_home()
        is_compiled, call = operators.is_compiled(call), functools.partial(self._timed, call)
        at_home, is_idle = functools.partial(call, *args, **kwargs), not (self.used or site.trims)
        if is_idle and site.has_proof:
            return at_home()
        own = site.look(args, kwargs)
        self._rows = max(self._rows, site.probe.rows if site.probe else 0)
        with site.watching_hooks() if site.probe and not own else contextlib.nullcontext():
            if not site.has_proof:
                return at_home() if is_compiled else site.watching_outputs(at_home())
            most = functools.partial(self._most_calls, site)
            parts = site.name, site.module, call, at_home, own, self._device, site.merges, most
            defers = self._may_defer(root)
            transfer = Transfer(*parts, root.is_sharded, defers, self._trimmer, site.withholding)
            output = self._transfer(transfer)
        if transfer.was_undecided and own:
            site.doubt(own.call)
        return graphs.sealed(output)

    def _timed(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        first = next((t for t in tensors_in((args, kwargs)) if t.ndim), None)
        if first is not None:
            sides = first.shape[2:] if first.ndim > 3 else first.shape[1:2]  # Pixels, or tokens.
            self._clock.split(Size(len(first), sides.numel()))
        try:
            return call(*args, **kwargs)
        finally:
            self._clock.split(None)

    def _transfer(self, transfer: Transfer) -> Any:
        rank, self._draws = self._peers.rank, self._draws + 1
        lent = {self._links[to]: part for of, to, part in self.used if of == rank}
        borrowed = [self._links[of] for of, to, _ in self.used if to == rank]
        with (
            self._busy(),
            randomness.aside(rank, self._session.progress.step or 0, self._draws),
            operators.without_reentrant_checkpoints(),
        ):
            return transfer.lend(lent) if lent else transfer.borrow(borrowed)

    def _may_defer(self, root: _Root) -> bool:
        """All ranks must start their collectives in one order, and FSDP frees what it passes."""
        return len(self._roots) == 1 and not (root.is_sharded or self._meets_in_backward)

    def _most_calls(self, site: Site, own: int) -> int:
        if not site.is_sharded:
            return own
        with self._clock.pause():
            return int(start_gather(self._shared.group, [own])().max())

    def _on_backward(self, root: _Root, training: bool, exchanges: bool, _: object) -> None:
        if torch.is_grad_enabled() or not internals.backward_fills_grads():
            self._objection = "the script takes gradients by hand, as with torch.autograd.grad"
            return
        root.trains, root.trained_at = training, self._steps
        for site in root.search.sites:
            site.withholding.before_backward()
        self._fence(Kind.BACKWARD)
        if not exchanges:
            internals.after_backward(lambda: setattr(root, "unexchanged", Unexchanged(root.module)))
        elif not self._is_ending:
            self._is_ending = True
            internals.after_backward(functools.partial(self._await_reducer, root))

    def _await_reducer(self, root: _Root) -> None:
        """DDP waits in a callback that comes after this one, and before the one that this adds."""
        waiting = contextlib.ExitStack()
        waiting.enter_context(self._clock.pause(exchange=True))
        internals.after_backward(waiting.close)
        internals.after_backward(functools.partial(self._end_step, root))

    def _end_step(self, root: _Root) -> None:
        """Collective."""
        for link in self._open:
            link.close()
        now, self._open, root.unexchanged, self._is_ending = time.perf_counter(), [], None, False
        self._steps += 1
        self.on_step()
        if self._is_stopped:
            return
        seconds, self._started = now - (self._started or now), now
        has_news = any(
            each.search.has_news for each in self._roots if each.trained_at >= self._steps - 1
        )
        row = [has_news, bool(self._objection), self._rows, seconds]
        self._news = self._peers.start_gather(row)
        self._loans = self.pacing.loans() if self.pacing and any(self._proven.values()) else []
        self._open = [self._link(loan) for loan in self._loans if self._peers.rank in loan[:2]]
        if is_due(self._steps):
            for site in (site for each in self._roots for site in each.search.sites):
                site.is_due = True

    def _link(self, loan: Loan) -> Link:
        peer = loan.lender + loan.borrower - self._peers.rank
        if peer not in self._links:
            self._links[peer] = Link(self._shared.group, peer, self._tag, self._device, self._clock)
        self._links[peer].open()
        return self._links[peer]

    def _prepare(self, root: _Root, enter: Callable[[], Any]) -> None:
        """Hear what the ranks said as the last step ended, and compare what is new."""
        if self._news:
            with self._clock.pause():
                has_news, objects, rows, seconds = self._news().max(axis=0).tolist()
            self._news = None
            if rows and not (self.pacing or self._is_alone):
                self.pacing = Pacing(int(rows), self._limits, self.first_shares)
            if seconds and self.pacing:
                self.pacing.gain.observe(self.used, seconds)
            self._news_at = self._steps if has_news else self._news_at
            if objects and self._meet():
                self.stop(next(filter(None, self._peers.gather(self._objection))))
        if root.compared_at < self._news_at and root.trained_at >= 0 and not self._is_stopped:
            root.compared_at, self._started = self._steps, None
            with self._clock.aside(), self._busy():
                if self._meet():
                    prover = int(self.pacing.speeds.argmax()) if self.pacing else 0
                    root.search.go_on(self._steps, prover, enter)
            self._tell(root)

    def _meet(self) -> bool:
        """One rank may have called the model alone."""
        try:
            occasion = f"lending {self._tag} {self._steps}"
            return self._is_alone or self._peers.all_come(occasion, _SECONDS_TO_MEET)
        except RuntimeError:  # The store has gone with rank 0, as the next collective will say.
            return False

    def _tell(self, root: _Root) -> None:
        search = root.search
        self._proven[root.number] = True if search.proven else None if search.sites else False
        if set(self._proven.values()) == {False}:
            self.stop(search.reason, _REMEDY)
        elif search.proven and not (self._has_told or self._is_alone):
            self._has_told, (first, *others) = True, search.proven
            where = str(first) + (f" and {len(others)} more" if others else "")
            verdict.moves(
                self._session.progress,
                f"slow ranks lend rows to fast ones at each call of {where}, which in pieces "
                f"gives the whole call's numbers within {max(search.difference, 1e-16):.0e}",
            )

    def _check_untouched(self, root: _Root) -> None:
        if root.unexchanged and root.unexchanged.were_used():
            self._objection = "the script uses or changes gradients before they are exchanged"
            if self.used:
                raise RuntimeError(f"{self._objection}, and rows were lent. Pass balance=False.")
        root.unexchanged = None

    def _on_collective(self, group: object, *_: object) -> None:
        if internals.in_backward():
            self._meets_in_backward |= group is dist.group.WORLD
        elif group is not self._shared.group and threading.get_ident() == self._thread:
            self._fence(Kind.COLLECTIVE)

    def _fence(self, kind: Kind) -> None:
        for link in () if self._is_busy else self._open:
            link.fence(kind)

    @contextlib.contextmanager
    def _busy(self) -> Iterator[None]:
        self._is_busy = True
        try:
            yield
        finally:
            self._is_busy = False


def _may_train() -> bool:
    return torch.is_grad_enabled() and not internals.in_backward()
