"""Streams that are made of shards: those with `num_shards` and `shard(num_shards, index)`.

That is how Hugging Face's streaming data sets name it, and they need some more care.
"""

import copy
from collections.abc import Iterator
from typing import Any

# After any other stage, such as take, skip or interleave, the shards together are another stream.
_DIVISIBLE_STAGES = {
    "ArrowExamplesIterable",
    "BufferShuffledExamplesIterable",
    "ExamplesIterable",
    "FilteredExamplesIterable",
    "FormattedExamplesIterable",
    "InterleavedShardsExamplesIterable",
    "MappedExamplesIterable",
    "RebatchedArrowExamplesIterable",
    "SelectColumnsIterable",
    "VerticallyConcatenatedMultiSourcesExamplesIterable",
}


def is_sharded(stream: Any) -> bool:
    counted = isinstance(getattr(stream, "num_shards", None), int)
    return counted and callable(getattr(stream, "shard", None))


def most_parts(stream: Any) -> int:
    return max(stream.num_shards, 1) if set(_stages(stream)) <= _DIVISIBLE_STAGES else 1


def part(stream: Any, count: int, index: int) -> Any:
    found = stream.shard(num_shards=count, index=index) if count > 1 else _copied(stream)
    if hasattr(stream, "epoch") and hasattr(found, "set_epoch"):
        found.set_epoch(stream.epoch)
    return found


def saves_its_place(stream: Any) -> bool:
    """A shuffle buffer's state leaves out the samples that are in it."""
    stateful = hasattr(stream, "state_dict") and hasattr(stream, "load_state_dict")
    return stateful and "BufferShuffledExamplesIterable" not in _stages(stream)


def at_place(stream: Any, state: Any) -> Any:
    """Hugging Face's would begin every later pass there too, so a copy is loaded."""
    loaded = _copied(stream) if hasattr(stream, "_ex_iterable") else stream
    loaded.load_state_dict(copy.deepcopy(state))
    return loaded


def _copied(stream: Any) -> Any:
    """`copy.copy` alone would leave Hugging Face's with the very attributes of the original."""
    other = copy.copy(stream)
    other.__dict__ = dict(vars(other))
    return other


def _stages(stream: Any) -> Iterator[str]:
    waiting = [getattr(stream, "_ex_iterable", None)]
    while waiting:
        if (stage := waiting.pop()) is not None:
            yield type(stage).__name__
            waiting += [getattr(stage, "ex_iterable", None), *getattr(stage, "ex_iterables", ())]
