"""The releases of other libraries that the runtime is tested on, and the names it needs of them."""

import functools
import os
import sys

import torch.distributed as dist
from torch.torch_version import TorchVersion

from paceline.common.log import logger

TESTED = {
    "accelerate": ("1.8", "1.16"),
    "lightning": ("2.5", "2.6"),
    "pytorch_lightning": ("2.5", "2.6"),
    "torch": ("2.11", "2.16"),
    "transformers": ("4.57", "5.27"),
}
"""The oldest and the newest."""

_ABSENT = object()


def obstacle(library: str, owner: object, names: str) -> str | None:
    """Why the runtime cannot use a library that is imported, if it cannot.

    `names` are those of `owner` that it needs and that are not public, as dotted paths.
    """
    found, (oldest, newest) = sys.modules[library].__version__, TESTED[library]
    if _release(found) < oldest:
        return f"{library} is {found}, and {oldest} is needed"
    if _release(found) > newest:
        _warn_of_newer(library, found)
    if gone := next((name for name in names.split() if not _has(owner, name)), None):
        kind = getattr(owner, "__name__", type(owner).__name__)
        return (
            f"{library} {found} has no {kind}.{gone}, which Paceline needs. "
            f"Install {library} {newest}, or upgrade Paceline."
        )
    return None


def require_of_torch(owner: object, names: str) -> None:
    if reason := obstacle("torch", owner, names):
        raise RuntimeError(reason)


def is_first_rank() -> bool:
    """Also before the ranks have met."""
    return (dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK") or 0)) == 0


def _release(version: str) -> TorchVersion:
    return TorchVersion(".".join(version.split(".")[:2]))


def _has(owner: object, path: str) -> bool:
    """An attribute that is set later counts if its class declares it."""
    *parents, name = path.split(".")
    owner = functools.reduce(lambda each, parent: getattr(each, parent, _ABSENT), parents, owner)
    return name in dir(owner) or name in getattr(type(owner), "__annotations__", ())


@functools.cache
def _warn_of_newer(library: str, found: str) -> None:
    if is_first_rank():
        logger.warning(
            "%s %s is newer than %s, the newest that this release of Paceline is tested on",
            *(library, found, TESTED[library][1]),
        )
