"""How one collective travels, and the text form in which that is logged and pinned."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal

Operation = Literal["all_reduce", "broadcast", "reduce_scatter", "all_gather"]

KIB = 1 << 10
MIB = 1 << 20

LIBRARY_ALGORITHMS = ("library", "nonblocking", "segmented")
STRIPED = ("direct", "circle", "spread")
"""The caller fixes their shards, so a segment is a stripe of each and not a span of the buffer."""
ALGORITHMS: dict[Operation, tuple[str, ...]] = {
    "all_reduce": (
        *LIBRARY_ALGORITHMS,
        "ring",
        "doubling",
        "halving",
        "node-local",
        "weighted",
        "weighted-ring",
    ),
    "broadcast": (*LIBRARY_ALGORITHMS, "chain"),
    "reduce_scatter": (*LIBRARY_ALGORITHMS, "direct"),
    "all_gather": ("library", "circle", "spread"),
}


@dataclass(frozen=True)
class Plan:
    """Everything that decides the order of additions, and so the bits of a result."""

    algorithm: str = "library"
    segment_bytes: int = 0
    """0 leaves the buffer whole."""
    depth: int = 1
    """Segments in flight in each stage of the algorithm."""
    order: tuple[int, ...] = ()
    """The ranks along a ring or chain. Empty means by rank."""
    shares: tuple[int, ...] = ()
    """Relative shard sizes, one a rank, or one a group for `node-local`. Empty means equal."""
    groups: tuple[tuple[int, ...], ...] = ()
    """The ranks of each node, for `node-local`."""

    def __str__(self) -> str:
        words = [self.algorithm]
        if self.segment_bytes:
            words += [f"segment={format_bytes(self.segment_bytes)}", f"depth={self.depth}"]
        if self.order:
            words.append(f"order={_join(self.order)}")
        if self.groups:
            words.append("groups=" + "/".join(map(_join, self.groups)))
        if self.shares:
            words.append(f"shares={_join(self.shares)}")
        return " ".join(words)

    def check(self, size: int) -> None:
        """Raise ValueError unless `size` ranks can follow this plan."""
        ranks = list(range(size))
        if self.depth < 1:
            raise ValueError("depth must be at least 1")
        if self.order and sorted(self.order) != ranks:
            raise ValueError(f"order must name each of the {size} ranks once")
        if self.groups and sorted(rank for group in self.groups for rank in group) != ranks:
            raise ValueError(f"groups must name each of the {size} ranks once")
        if self.algorithm == "node-local" and not self.groups:
            raise ValueError("node-local needs groups, such as groups=0,1/2,3")
        owners = len(self.groups) if self.algorithm == "node-local" else size
        if self.shares and (len(self.shares) != owners or not any(self.shares)):
            raise ValueError(f"shares must be {owners} numbers, not all zero")


LIBRARY = Plan()


@dataclass(frozen=True)
class Pin:
    """A user's fixed choice for allreduce. A bucket size of 0 leaves DDP's buckets as they are."""

    plan: Plan
    bucket_bytes: int = 0

    @classmethod
    def parse(cls, text: str, size: int) -> "Pin":
        algorithm, *words = text.split() or [""]
        if algorithm not in ALGORITHMS["all_reduce"]:
            known = ", ".join(ALGORITHMS["all_reduce"])
            raise ValueError(f"the algorithm must be one of {known}, not {algorithm!r}")
        plan, bucket_bytes = Plan(algorithm), 0
        for word in words:
            name, _, value = word.partition("=")
            if name == "bucket":
                bucket_bytes = parse_bytes(value)
            elif name in _OPTIONS:
                field, read = _OPTIONS[name]
                plan = replace(plan, **{field: read(value)})
            else:
                raise ValueError(f"{name!r} is not one of {', '.join(_OPTIONS)}, bucket")
        plan.check(size)
        return cls(plan, bucket_bytes)


def format_bytes(count: int) -> str:
    for unit, name in ((1 << 30, "GiB"), (MIB, "MiB"), (KIB, "KiB")):
        if count and count % unit == 0:
            return f"{count // unit}{name}"
    return f"{count}B"


def parse_bytes(text: str) -> int:
    match = re.fullmatch(r"([0-9]+) ?(?:([KMG])i)?B?", text.strip())
    if not match:
        raise ValueError(f"{text!r} is not a size such as 4096, 512KiB or 25MiB")
    return int(match[1]) << 10 * " KMG".index(match[2] or " ")


def _join(numbers: Iterable[int]) -> str:
    return ",".join(map(str, numbers))


def _number(text: str) -> int:
    if not text.isdecimal():
        raise ValueError(f"{text!r} is not a whole number")
    return int(text)


def _numbers(text: str) -> tuple[int, ...]:
    return tuple(map(_number, text.split(",")))


_OPTIONS: dict[str, tuple[str, Callable[[str], Any]]] = {
    "segment": ("segment_bytes", parse_bytes),
    "depth": ("depth", _number),
    "order": ("order", _numbers),
    "groups": ("groups", lambda text: tuple(map(_numbers, text.split("/")))),
    "shares": ("shares", _numbers),
}
