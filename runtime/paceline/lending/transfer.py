"""One call of a module, of whose rows some are computed on other ranks.

The lender sends rows, and gets their outputs back. In backward the outputs' gradients go the same
way, and the borrower adds the parameters' gradients to its own. Their sum over the ranks is
unchanged, so any reducer serves.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import Tensor, nn

from paceline.balance import loans
from paceline.compat import internals, operators
from paceline.gradients import batch_norm
from paceline.hardware.devices import Device
from paceline.lending import joining
from paceline.lending.calls import Call, Flat, flatten
from paceline.lending.comparison import Proof
from paceline.lending.gradient_routes import exported, imported, reaching, tied
from paceline.lending.links import Link
from paceline.lending.trimming import Trimmer
from paceline.lending.withheld import Withholding, without_large

_numbers = itertools.count()


class Proven(NamedTuple):
    call: Call
    proof: Proof


class _Offer(NamedTuple):
    site: str
    number: int
    rows: Proven


class _Borrowed(NamedTuple):
    call: Call
    proof: Proof
    link: Link | None = None
    """None for this rank's own rows."""
    number: int = 0
    tokens: Sequence[Tensor] = ()


@dataclass
class Transfer:
    """This rank's part in a call."""

    site: str
    module: nn.Module
    run: Callable[..., Any]
    at_home: Callable[[], Any]
    """The call as the script made it."""
    own: Proven | None
    device: Device
    merges: bool
    """Whether a rank computes all its rows at once, as BatchNorm and FSDP need."""
    most_calls: Callable[[int], int]
    """Collective under FSDP, where all ranks must make equally many."""
    is_under_fsdp: bool
    defers: bool
    """Whether borrowed rows may wait until the end of backward."""
    trimmer: Trimmer
    withholding: Withholding
    was_undecided: bool = False

    def lend(self, parts: Mapping[Link, float]) -> Any:
        own, lent, number, places = self._offer(parts)
        if not (own and lent and self.own):
            return self.borrow(())
        if self.merges and not all(link.await_answer() for link in lent):
            raise RuntimeError(f"only some ranks called {self.site}. Pass balance=False.")
        calls, proof = self.most_calls(1), self.own.proof
        sent = {link: exported(link, ("in", number), lent[link].tensors, ()) for link in lent}
        spans = [batch_norm.Span(own.rows, functools.partial(self._add_up, [*lent]), is_own=True)]
        outputs = [self._compute(own, proof, spans if proof.normalises else [])] if own.rows else []
        tokens, unused = self._idle(calls - 1), []
        for link, piece in lent.items():
            if self.merges or link.await_answer():
                skeleton, tensors = link.receive(("out", number))
                tensors, token = imported(link, ("out", number), tensors, sent[link])
                outputs.append(Flat(skeleton, tensors))
                unused += token
            else:
                outputs.append(self._compute(piece, proof))
        try:
            output = joining.join(
                proof.rules, [p for p in (own, *lent.values()) if p.rows], outputs
            )
        except joining.UndecidedError as error:
            if self.merges:
                raise RuntimeError(f"the pieces of {self.site} do not fit together") from None
            self.was_undecided |= not isinstance(error, joining.EmptyMeanError)
            return tied(flatten(self.at_home()), unused).build()
        if places:
            output = joining.in_order(proof.rules, output, places)
        if proof.normalises:  # The borrower's backward comes to every BatchNorm, and waits there.
            tokens.append(reaching(output.tensors))
        if proof.branches or not own.rows:  # DDP awaits parameters that only the lent rows used.
            tokens.append(reaching([*output.tensors[:1], *self.module.parameters()]))
        return self._completed(tied(output, tokens))

    def borrow(self, links: Sequence[Link]) -> Any:
        if self.merges:
            return self._borrow_at_once(self._accept(links))
        # Its own rows come first, since lenders are slow.
        trimmed = self._compute(*self.own) if self.own and self.own.proof.padding else None
        output, tokens = None if trimmed else self.at_home(), []
        for link in links:
            for rows in self._accept([link]):
                tokens += self._give_back(rows, self._compute(rows.call, rows.proof))
        if trimmed:
            return self._completed(tied(trimmed, tokens))
        return tied(flatten(output), tokens).build() if tokens else output

    def _offer(
        self, parts: Mapping[Link, float]
    ) -> tuple[Call | None, dict[Link, Call], int, list[int]]:
        """Also gives the places that the rows had, if they are now in another order."""
        own, lent, number, places = None, {}, next(_numbers), list[int]()
        if self.own:
            call, proof = self.own
            keeps = self.merges or self.is_under_fsdp  # It needs a gradient on every rank.
            sizes = loans.cut(call.rows, [*parts.values()], least=proof.least, keeps=keeps)
            if proof.padding and not keeps:  # The shortest stay, so the cut is at its finest.
                call, places, lengths = proof.padding.shortest_first(call)
                sizes = loans.cut_by_cost(sizes, [*map(sum, lengths)])
            own, *pieces = call.parts(sizes)
            lent = {link: piece for link, piece in zip(parts, pieces, strict=True) if piece.rows}
        for link in parts:
            link.call(
                _Offer(self.site, number, Proven(lent[link], proof)) if link in lent else None
            )
        return own, lent, number, places

    def _accept(self, links: Sequence[Link]) -> list[_Borrowed]:
        accepted = []
        for link in links:
            offer = link.await_call()
            link.answer(accepts=(fits := bool(offer) and offer.site == self.site))
            if fits:
                call, proof = offer.rows
                tensors, tokens = imported(link, ("in", offer.number), call.tensors)
                accepted.append(
                    _Borrowed(replace(call, tensors=tensors), proof, link, offer.number, tokens)
                )
        return accepted

    def _borrow_at_once(self, borrowed: list[_Borrowed]) -> Any:
        """Rows of other shapes need calls of their own, which all ranks make in one order."""
        groups: dict[str, list[_Borrowed]] = {}
        for rows in [_Borrowed(*self.own), *borrowed] if self.own and borrowed else borrowed:
            groups.setdefault(rows.call.shape(), []).append(rows)
        is_apart = not (self.own and borrowed)
        idle = self.most_calls(len(groups) + is_apart) - len(groups) - is_apart
        own = self.at_home() if is_apart else None
        outputs: list[tuple[_Borrowed, Flat]] = []
        for _, group in sorted(groups.items()):
            (first, *others), spans = group, [*map(self._span_of, group)]
            merged = first.call.merged([rows.call for rows in others])
            output = self._forward(merged, spans if first.proof.normalises else [])
            parts = joining.split(first.proof.rules, output, [span.rows for span in spans])
            outputs += zip(group, parts, strict=True)
        tokens = self._idle(idle)
        for rows, output in outputs:
            if rows.link:
                tokens += self._give_back(rows, output)
            else:
                own = output.build()
        return tied(flatten(own), tokens).build() if tokens else own

    def _span_of(self, rows: _Borrowed) -> batch_norm.Span:
        total = functools.partial(self._add_up, [rows.link]) if rows.link else None
        return batch_norm.Span(rows.call.rows, total, is_own=not rows.link)

    def _give_back(self, rows: _Borrowed, output: Flat) -> list[Tensor]:
        assert rows.link is not None
        rows.link.send(("out", rows.number), tuple(output))
        if not any(tensor.requires_grad for tensor in output.tensors):
            return []
        token = exported(rows.link, ("out", rows.number), output.tensors, rows.tokens)
        if self.defers and not (self.merges or rows.tokens):
            operators.run_last(token.grad_fn)  # By then the lender has long had its loss.
        return [token]

    def _compute(self, call: Call, proof: Proof, spans: Sequence[batch_norm.Span] = ()) -> Flat:
        def forward(piece: Call) -> Flat:
            output = self._forward(piece, spans)
            return without_large(output) if proof.withholds else output

        if proof.padding and not self.merges:
            try:
                return self.trimmer.run(call, proof, forward)
            except joining.UndecidedError as error:
                self.was_undecided |= not isinstance(error, joining.EmptyMeanError)
        return forward(call)

    def _completed(self, output: Flat) -> Any:
        if self.own and self.own.proof.withholds:
            whole = functools.partial(self._forward, self.own.call, ())
            output = self.withholding.completed(output, whole)
        return output.build()

    def _forward(self, call: Call, spans: Sequence[batch_norm.Span]) -> Flat:
        args, kwargs = call.arguments()
        with call.casting(self.device.place), self._normalising(spans):
            return flatten(self.run(*args, **kwargs))

    @contextlib.contextmanager
    def _normalising(self, spans: Sequence[batch_norm.Span]) -> Iterator[None]:
        counts = internals.batch_counters(self.module) if spans and not spans[0].is_own else []
        before = internals.clone_all(counts)
        with batch_norm.across_ranks(spans) if spans else contextlib.nullcontext():
            yield
        if counts:
            internals.copy_all(counts, before)

    def _idle(self, calls: int) -> list[Tensor]:
        """Tokens for calls that only keep the other ranks company. Their gradients are zeros."""
        tokens = []
        for _ in range(calls):
            few = self.own and self.own.call.detached().part(0, self.own.proof.least)
            output = self._forward(few, []) if few else flatten(self.at_home())
            tokens += [tensor.flatten()[:0] for tensor in output.tensors if tensor.requires_grad]
        return tokens

    def _add_up(self, links: Sequence[Link], row: Tensor, **_: bool) -> Callable[[], Tensor]:
        """A lender with several borrowers tells each what the others hold."""
        own = self.device.read(row)
        if len(links) == 1:
            links[0].send_numbers(own)

        def arrival() -> Tensor:
            theirs = [link.receive_numbers(own) for link in links]
            whole = sum(theirs, own)
            for link, part in zip(links, theirs, strict=True) if len(links) > 1 else ():
                link.send_numbers(whole - part)
            return self.device.from_host(whole)

        return arrival
