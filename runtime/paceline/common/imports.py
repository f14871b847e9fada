"""Changing another library once the script imports it.

Importing it for that would take seconds, and precede the script's own setup.
"""

import sys
from collections.abc import Callable, Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_changes: dict[str, list[Callable[[Any], None]]] = {}


def after_import(name: str, change: Callable[[Any], None]) -> None:
    """Call it with that module, now if it has been imported. Only the first request counts."""
    if not _changes:
        sys.meta_path.insert(0, _Finder())
    if change not in _changes.setdefault(name, []):
        _changes[name].append(change)
        if name in sys.modules:
            change(sys.modules[name])


class _Finder(MetaPathFinder):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path) if name in _changes else None
        if spec is None or spec.loader is None:
            return None
        run = spec.loader.exec_module

        def run_and_change(module: ModuleType) -> None:
            run(module)
            for change in _changes[name]:
                change(module)

        spec.loader.exec_module = run_and_change
        return spec  # type: ignore[no-any-return]
