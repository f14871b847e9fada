"""What was learned of each workload, and its stored form.

It is kept by namespace, and bounded for each, so that no one can spoil or crowd out another's.
"""

import logging
import math
import threading
from dataclasses import replace
from typing import Annotated

import orjson
from pydantic import BaseModel, Field, ValidationError

from paceline_scheduler.model.workload import RouteKind, Workload

FORMAT = 1
KEY = f"workloads.v{FORMAT}.json"
"""A later format gets a key of its own, so that going back a release finds this one."""
PER_NAMESPACE = 200
# A ConfigMap holds 1 MiB.
_MAX_BYTES = 900_000
# Speeds wander. Smaller changes are used, but are not worth a write.
_WORTH_SAVING = 0.1
# A retry with a smaller batch may fit, and would otherwise never get the chance.
_TOO_SMALL_SECONDS = 7 * 86400
_SLOWED_SECONDS = 600
_log = logging.getLogger(__name__)
_Positive = Annotated[float, Field(gt=0, lt=1e30)]


class _Entry(BaseModel):
    """One workload, as it is stored."""

    used: int
    script: str = ""
    seconds: dict[str, _Positive] = {}
    gradient_bytes: Annotated[float, Field(ge=0, lt=1e30)] | None = None
    gathered_bytes: Annotated[float, Field(ge=0, lt=1e30)] = 0
    sharded_bytes: Annotated[float, Field(ge=0, lt=1e30)] = 0
    unit_bytes: Annotated[float, Field(ge=0, lt=1e30)] | None = None
    trained_fill: Annotated[float, Field(ge=0, lt=1e30)] = 0
    failed_fill: _Positive | None = None
    exchange_factor: _Positive = 1.0
    balanced: bool = False
    total_steps: int | None = None
    resumes: bool = False
    too_small: dict[str, int] = {}
    """When it ran out of memory on each model."""
    slowed_on: dict[str, float] = Field({}, exclude=True)
    """Not stored, since it holds only for minutes."""
    exchanges: dict[RouteKind, float] = Field({}, exclude=True)
    """Not stored either: `exchange_factor` serves until a run has reported again."""


class WorkloadStore:
    """Workloads by namespace and name. `dirty` says that a change is worth saving."""

    def __init__(self) -> None:
        self._entries: dict[str, dict[str, _Entry]] = {}
        self._saved: dict[tuple[str, str], _Entry] = {}
        self._latest: dict[tuple[str, str], _Entry] = {}
        """By namespace and script, the last of its workloads whose speed was measured."""
        self.dirty = False
        # A cycle learns in its thread while the store may be being saved.
        self._lock = threading.Lock()

    def recall(self, namespace: str, name: str, hints: Workload, now: float) -> Workload:
        entry = self._entries.get(namespace, {}).get(name)
        if entry is None:
            return hints
        state = entry if entry.sharded_bytes else hints
        return replace(
            hints,
            seconds=entry.seconds,
            gradient_bytes=hints.gradient_bytes
            if entry.gradient_bytes is None
            else entry.gradient_bytes,
            gathered_bytes=entry.gathered_bytes,
            sharded_bytes=state.sharded_bytes,
            unit_bytes=state.unit_bytes,
            trained_fill=entry.trained_fill,
            failed_fill=entry.failed_fill,
            exchange_factor=entry.exchange_factor,
            exchanges=entry.exchanges,
            balanced=entry.balanced,
            total_steps=entry.total_steps,
            resumes=entry.resumes,
            slowed_on=entry.slowed_on if now < entry.used + _SLOWED_SECONDS else {},
            too_small=frozenset(
                m for m, at in entry.too_small.items() if now < at + _TOO_SMALL_SECONDS
            ),
        )

    def first_guess(self, namespace: str, script: str, known: Workload) -> Workload:
        """Until the workload's own speed is known, that of the script's latest other one.

        Lengths, memory and resuming hang on the arguments, and a wrong guess of those does harm.
        """
        entry = self._latest.get((namespace, script))
        if entry is None or known.compute_is_known:
            return known
        if known.gradient_bytes is None:
            known = replace(
                known,
                gradient_bytes=entry.gradient_bytes,
                gathered_bytes=entry.gathered_bytes,
                exchange_factor=entry.exchange_factor,
                exchanges=entry.exchanges,
            )
        balanced = known.balanced or entry.balanced
        return replace(known, seconds=entry.seconds, balanced=balanced, borrowed=True)

    def remember(
        self, namespace: str, name: str, workload: Workload, now: float, script: str = ""
    ) -> None:
        with self._lock:
            self._remember(namespace, name, workload, now, script)

    def _remember(
        self, namespace: str, name: str, workload: Workload, now: float, script: str
    ) -> None:
        entries = self._entries.setdefault(namespace, {})
        old = entries.pop(name, _Entry(used=0))
        recent = {m: at for m, at in old.too_small.items() if now < at + _TOO_SMALL_SECONDS}
        entries[name] = entry = _Entry(
            used=int(now),
            script=script,
            seconds={model: float(f"{value:.4g}") for model, value in workload.seconds.items()},
            gradient_bytes=workload.gradient_bytes,
            gathered_bytes=workload.gathered_bytes,
            sharded_bytes=workload.sharded_bytes,
            unit_bytes=workload.unit_bytes,
            trained_fill=workload.trained_fill,
            failed_fill=workload.failed_fill,
            exchange_factor=round(workload.exchange_factor, 3),
            exchanges=dict(workload.exchanges),
            balanced=workload.balanced,
            total_steps=workload.total_steps,
            resumes=workload.resumes,
            slowed_on=dict(workload.slowed_on),
            too_small={model: recent.get(model, int(now)) for model in sorted(workload.too_small)},
        )
        while len(entries) > PER_NAMESPACE:
            self._forget_oldest(namespace)
        self._index(namespace, entry)
        self.dirty |= _differs(self._saved.get((namespace, name)), entry)

    def _index(self, namespace: str, entry: _Entry) -> None:
        if entry.script and entry.seconds:
            self._latest[namespace, entry.script] = entry

    def _forget_oldest(self, namespace: str) -> None:
        if entries := self._entries[namespace]:
            entry = entries.pop(next(iter(entries)))
            if self._latest.get((namespace, entry.script)) is entry:
                del self._latest[namespace, entry.script]

    def dump(self) -> str:
        """Over the limit, the namespace that takes the most forgets its oldest."""
        with self._lock:
            return self._dump()

    def _dump(self) -> str:
        self.dirty = False
        while True:
            stored = {
                namespace: {
                    name: e.model_dump(exclude_defaults=True) for name, e in entries.items()
                }
                for namespace, entries in self._entries.items()
                if entries
            }
            text = orjson.dumps(stored)
            if len(text) <= _MAX_BYTES:
                break
            for _ in range(1 + (len(text) - _MAX_BYTES) // 1000):
                self._forget_oldest(max(self._entries, key=lambda ns: len(self._entries[ns])))
        self._saved = {
            (ns, n): e for ns, entries in self._entries.items() for n, e in entries.items()
        }
        return text.decode()

    def load(self, text: str) -> None:
        """Keep every entry that can be read."""
        try:
            rows = [
                (ns, n, e) for ns, entries in orjson.loads(text).items() for n, e in entries.items()
            ]
        except (ValueError, AttributeError):
            _log.warning("what was learned of workloads cannot be read; starting afresh")
            return
        for namespace, name, stored in rows:
            try:
                entry = _Entry.model_validate(stored)
            except ValidationError:
                _log.warning("what was learned of %s/%s cannot be read", namespace, name)
            else:
                self._entries.setdefault(namespace, {})[name] = self._saved[namespace, name] = entry
                self._index(namespace, entry)


def _differs(saved: _Entry | None, entry: _Entry) -> bool:
    if saved is None or saved.seconds.keys() != entry.seconds.keys():
        return True
    wandering = {"used", "seconds", "exchange_factor"}
    if saved.model_dump(exclude=wandering) != entry.model_dump(exclude=wandering):
        return True
    pairs = [(saved.seconds[model], value) for model, value in entry.seconds.items()]
    return abs(saved.exchange_factor - entry.exchange_factor) > 0.5 or any(
        not math.isclose(old, new, rel_tol=_WORTH_SAVING) for old, new in pairs
    )
