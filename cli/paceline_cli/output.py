"""Printing for people, and for programs."""

import dataclasses
import json
import sys
from collections.abc import Iterable
from typing import Any

import yaml
from rich.console import Console, RenderableType


class _Dumper(yaml.SafeDumper):
    """Writes a script as the lines that it has, and never an anchor."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        return self.represent_scalar("tag:yaml.org,2002:str", text, "|" if "\n" in text else None)


_Dumper.add_representer(str, _Dumper.represent_text)


def print_yaml(objects: Iterable[Any]) -> None:
    yaml.dump_all(list(objects), sys.stdout, _Dumper, sort_keys=False)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2, default=dataclasses.asdict))


def print_view(view: RenderableType) -> None:
    """Into a pipe, lines are as long as they need to be."""
    Console(width=None if sys.stdout.isatty() else 250).print(view)
