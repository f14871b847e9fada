"""Hooks on all optimisers or all modules, for as long as their owner lives.

A finalizer must not remove such a hook: the collector may run while torch goes through its hooks,
which then raises. So a hook whose owner has gone does nothing, until the next one is added.
"""

import weakref

from torch.utils.hooks import RemovableHandle

_handles: list[tuple["weakref.ref[object]", RemovableHandle]] = []


def keep_while_alive(owner: object, handle: RemovableHandle) -> None:
    """The hook must refer to `owner` only weakly."""
    for index in reversed(range(len(_handles))):
        if _handles[index][0]() is None:
            _handles.pop(index)[1].remove()
    _handles.append((weakref.ref(owner), handle))
