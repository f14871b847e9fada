"""Finding the modules at whose calls rows can be lent.

The search starts at the whole model. A module that fails its proof gives way to its children, so a
loss, a collective or some state inside the model stays with the owner of the rows.
"""

import contextlib
import sys
import weakref
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from paceline.common.attributes import replaced
from paceline.common.log import logger
from paceline.common.nested import tensors_in
from paceline.compat import fsdp2, operators, shards
from paceline.gradients import batch_norm
from paceline.hardware.devices import Device
from paceline.job.peers import Peers
from paceline.lending import comparison
from paceline.lending.calls import Call, UnfitError, flatten
from paceline.lending.comparison import Proof
from paceline.lending.dry_run import DryRun, sketch
from paceline.lending.links import pack, unpack
from paceline.lending.transfer import Proven
from paceline.lending.withheld import Withholding, has_loss, is_large

_SMALLEST_PART = 0.02
"""Of the model's parameters. A smaller module is not worth its messages."""

_FIRST_RECHECK = _MOST_DOUBTS = 8

_KINDS = 4
_STEPS_FOR_A_KIND = 32
"""A site may have so many kinds of call, and one more for every so many steps."""

_GATHERING = "torch.distributed", "paceline.sharding"
"""Whose hooks only put a sharded model's parameters in place."""

_LARGE_ROW_BYTES = 16 << 10
_SETTINGS = frozenset({bool, int, float, str})


class Callee:
    """A module, and the way into its calls."""

    def __init__(self, name: str, module: nn.Module, root: nn.Module, device: Device) -> None:
        self.name, self.module, self.root, self._device = name, module, root, device
        # torch.compile goes straight to a part's `forward`, which without hooks is all of its call.
        is_bare = name and not any(operators.forward_hooks(module))
        self.entry = "forward" if is_bare else operators.CALL
        self.call = module.forward if is_bare else operators.call_of(module)
        self._modules = [*module.modules()]

    def __str__(self) -> str:
        return f"the module {self.name!r}" if self.name else "the model"

    def children(self, *, only_backbone: bool) -> list[tuple[str, nn.Module]]:
        least = _size(self.module) / 2 if only_backbone else _SMALLEST_PART * _size(self.root)
        return [
            (name, child) for name, child in _parts(self.name, self.module) if _size(child) > least
        ]

    def hooks(self) -> list[tuple[dict[int, Any], int, Callable[..., Any]]]:
        """The script's, each with its table and its key there."""
        return [
            (table, key, hook)
            for module in self._modules
            for table in operators.forward_hooks(module)
            for key, hook in table.items()
            if not getattr(hook, "__module__", "").startswith(_GATHERING)
        ]

    def settings(self) -> Hashable:
        """A script may switch a term on through any attribute, or add a hook."""
        settings = [v for m in self._modules for v in vars(m).values() if type(v) in _SETTINGS]
        hooks = frozenset(
            (
                id(table),
                getattr(hook, "__code__", type(hook)),
            )  # Some add the same one again and again.
            for module in self._modules
            for table in operators.forward_hooks(module)
            for hook in table.values()
        )
        return hash(tuple(settings)), hooks


class Site(Callee):
    """A module, and the kinds of its calls that have been compared."""

    def __init__(self, name: str, module: nn.Module, root: nn.Module, device: Device) -> None:
        super().__init__(name, module, root, device)
        self.is_sharded = shards.within(module)
        self.merges, self._is_under_fsdp = self.is_sharded, shards.within(root)
        self.was_called = self.is_due = self.rechecks = False
        self.probe: Call | None = None
        """A call that awaits its comparison."""
        self.fault: str | None = None
        """What a call of the script's own has shown against it."""
        self.kinds = self._held_until = self._doubts = 0
        self.withholding = Withholding(module)
        self._withholds = False
        self._proofs: dict[Hashable, Proof | None] = {}

    @property
    def trims(self) -> bool:
        return not self.merges and any(proof and proof.padding for proof in self._proofs.values())

    def has_too_many_kinds(self, step: int) -> bool:
        return self.kinds >= _KINDS + step // _STEPS_FOR_A_KIND

    @property
    def has_proof(self) -> bool:
        return any(self._proofs.values())

    def look(self, args: Any, kwargs: Any, settings: Hashable = None) -> Proven | None:
        """At each call. One of a new kind is kept as the probe. `settings` may be known."""
        self.was_called = True
        if self._withholds and self.withholding.was_used:
            self.fault = "returns large outputs that the script has begun to use"
            return None
        try:
            call = Call.of(args, kwargs, self._device.place)
        except UnfitError as error:
            self.fault = self.fault if self.has_proof else str(error)
            return None
        proof = self._proofs.get(key := (call.kind, settings or self.settings()))
        is_unproven = bool(proof and proof.padding and not proof.padding.covers(call))
        if not self.probe and (key not in self._proofs or (proof and self.is_due) or is_unproven):
            self.probe, self.rechecks, self.is_due = call.detached(), bool(proof), False
        return (
            Proven(call, replace(proof, padding=None) if is_unproven else proof) if proof else None
        )

    def doubt(self, call: Call) -> None:
        """The rules that are left disagree about it, so it is to be compared."""
        self.probe, self.rechecks, self._doubts = call.detached(), False, self._doubts + 1
        if self._doubts > _MOST_DOUBTS:
            self.fault = "returns a mean whose divisor no comparison shows"

    def watching_outputs(self, output: Any) -> Any:
        """In a call of the script's own, before the first comparison."""
        tensors = [*tensors_in(output)]
        if self.kinds or self._is_under_fsdp or not any(map(is_large, tensors)):
            return output
        with contextlib.suppress(UnfitError):
            if has_loss(flat := flatten(output)):
                return self.withholding.watched(flat).build()
        return output

    @contextlib.contextmanager
    def watching_hooks(self) -> Iterator[None]:
        """In a call of the script's own, since a hook that keeps tensors would keep a probe's."""
        hooks = self.hooks()
        for table, key, hook in hooks:
            table[key] = self._watched(hook)
        try:
            yield
        finally:
            for table, key, hook in hooks:
                if key in table:
                    table[key] = hook

    def compare(
        self, peers: Peers, source: int, prover: int, step: int, enter: Callable[..., Any]
    ) -> Proof:
        """Collective, on the probe of rank `source`. `enter` calls the root as the script has."""
        drops = self.withholding.was_watched and not self.withholding.was_used
        sent = peers.from_rank(source, pack((self.probe, self.rechecks, drops), self._device))
        call, self.rechecks, drops = unpack(sent, self._device)
        self._withholds |= drops and not self.kinds
        key, self.probe = (call.kind, self.settings()), None
        known = self._proofs.get(key)
        self.kinds += known is None
        self._proofs[key] = None
        run = DryRun(self.module, self._caller(enter), self.root, self._device.place)
        run.withholds = self._withholds
        if self._is_under_fsdp:
            run.agree = lambda own: all(peers.gather(own))
        fault, sample, proof = None, [], None
        try:
            sample = [] if known else self._sample(run, call)
            if self._is_under_fsdp or peers.rank == prover:
                proof = self._prove(run, call, known)
        except UnfitError as error:
            fault = error
        own = fault, sample, comparison.noise(run.traits, self._device.place), proof
        faults, samples, noises, proofs = zip(*peers.gather(own), strict=True)
        fault = next(filter(None, faults), None)
        if not fault and any(comparison.farthest(samples[0], s) > max(noises) for s in samples):
            fault = UnfitError("is not the same function on all ranks")
        if isinstance(fault, NotFiniteError):  # The next batch may tell more.
            self._proofs.pop(key)
        elif fault and self.rechecks and peers.rank == 0:
            logger.warning(
                "%s passed its comparison after step %d, but now %s. Its rows move no more. From "
                "that step on, the result may differ from the stock run's.",
                *(self, self._held_until, fault),
            )
        if fault:
            raise fault
        proven: Proof = replace(proofs[prover], withholds=self._withholds)
        self._held_until = step
        self._proofs[key], self.merges = proven, self.merges or proven.normalises
        return proven

    def _caller(self, enter: Callable[..., Any]) -> Callable[..., Any]:
        if self.module is self.root or not self._is_under_fsdp:
            return self.call

        def inside_root(*args: Any, **kwargs: Any) -> Any:
            """FSDP gathers the root's parameters only for its own call."""
            with replaced(self.root, forward=lambda *_, **__: self.call(*args, **kwargs)):
                return enter()

        return inside_root

    def _sample(self, run: DryRun, call: Call) -> list[torch.Tensor]:
        """What this rank makes of two rows. Ranks with other weights or buffers would differ."""
        plain = (p for p in self.module.parameters() if not fsdp2.is_distributed(p))
        if any(map(operators.has_gradient_hooks, plain)):
            raise UnfitError("has a hook on a parameter's gradient")
        comparison.check_divisible(call)
        few = call.part(0, min(call.rows, 2))
        outputs = (output := run.forward(few)).tensors
        if any(tensor.isnan().any() for tensor in outputs if tensor.ndim):
            raise NotFiniteError("gives NaN")
        if sum(tensor.nbytes for tensor in outputs) > few.rows * _LARGE_ROW_BYTES:
            if has_loss(output) and self.children(only_backbone=True):
                raise LargeOutputError("returns large outputs beside its loss")
            if len(self._modules) == 1 and self.module is not self.root:
                raise UnfitError("has outputs that are too large to send")
        return [sketch(t.nan_to_num(0, 0, 0)).cpu() for t in outputs if t.is_floating_point()]

    def _prove(self, run: DryRun, call: Call, known: Proof | None) -> Proof:
        if known and call.rows > 2 * known.least and self.rechecks:
            with contextlib.suppress(UnfitError):  # A few rows will do to see that it still holds.
                few = comparison.prove(run, _few_rows(call, known), known)
                return replace(known, padding=few.padding)
        return self._usable(comparison.prove(run, call, known))

    def _usable(self, proof: Proof) -> Proof:
        """For lending, in which all ranks may have to make their calls together."""
        if proof.normalises and not batch_norm.is_exact():
            return replace(proof, normalises=False, least=2)
        if proof.normalises and self.is_sharded:
            raise UnfitError("has a BatchNorm under FSDP")
        if (proof.normalises or self.is_sharded) and not proof.splits:
            raise UnfitError("needs all its rows in one call, and returns more than rows")
        return proof

    def _watched(self, hook: Callable[..., Any]) -> Callable[..., Any]:
        @torch.compiler.disable  # type: ignore[untyped-decorator]
        def watched(module: nn.Module, *given: Any) -> Any:
            held = [*given, *tensors_in(given)]
            before = [*map(sys.getrefcount, held)]
            with _Made() as made:
                result = hook(module, *given)
            after = [*map(sys.getrefcount, held)]
            if result is None and (made.tensors or any(map(int.__gt__, after, before))):
                self.fault = "has a hook that keeps tensors"
            return result

        return watched  # type: ignore[no-any-return]


class LargeOutputError(UnfitError):
    """Logits can be gigabytes. The backbone's outputs are small, and it does most of the work."""


class NotFiniteError(UnfitError):
    pass


class _Made(torch.overrides.TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.tensors: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        given = {*map(id, tensors_in((args, kwargs)))}
        self.tensors.update((id(t), t) for t in tensors_in(result) if id(t) not in given)
        return result


def is_due(step: int) -> bool:
    """Whether proofs are to be checked again, since a term may start late."""
    return step >= _FIRST_RECHECK and step.bit_count() == 1


def _few_rows(call: Call, known: Proof) -> Call:
    """The shortest, with little padding unless the width is what is in doubt."""
    if not (known.padding and known.padding.fits(call)):
        return call.part(0, 2 * known.least)
    padding = known.padding
    few = padding.shortest_first(call)[0].part(0, 2)
    enough = [width + 2 for width in padding.holding(padding.lengths(few))]
    widths = [*map(min, enough, padding.widths(call))]
    return padding.fitted(few, widths) if padding.covers(call) else few


def first_sites(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """Lightning runs a whole training step as its module's call, and that logs."""
    if hasattr(module, "training_step"):
        least = _SMALLEST_PART * _size(module)
        return [(name, part) for name, part in _parts("", module) if _size(part) > least]
    return [("", module)]


def _parts(path: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from _parts(f"{path}.{name}", child)
        elif not isinstance(child, nn.Embedding):  # It has parameters, but next to no work.
            yield f"{path}.{name}".lstrip("."), child


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
