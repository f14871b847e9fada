"""Printing for people, and for programs."""

import json
import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import orjson
import yaml
from rich.console import Console, RenderableType

from paceline_cli import terminal


class _Dumper(yaml.SafeDumper):
    """Writes a script as the lines that it has, and never an anchor."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        return self.represent_scalar("tag:yaml.org,2002:str", text, "|" if "\n" in text else None)


_Dumper.add_representer(str, _Dumper.represent_text)
_Dumper.add_multi_representer(dict, _Dumper.represent_dict)


def as_yaml(objects: Iterable[Any]) -> str:
    return yaml.dump_all(list(objects), Dumper=_Dumper, sort_keys=False).removesuffix("\n")


def as_one(objects: Sequence[Any]) -> Any:
    """Several Kubernetes objects as a List, as kubectl prints them."""
    return {"apiVersion": "v1", "kind": "List", "items": objects} if objects[1:] else objects[0]


def as_json(value: Any) -> str:
    """In ASCII, so that it holds nothing for a terminal to obey."""
    text = orjson.dumps(value, option=orjson.OPT_INDENT_2 | orjson.OPT_NON_STR_KEYS).decode()
    return text if text.isascii() else re.sub("[^\0-~]+", lambda m: json.dumps(m[0])[1:-1], text)


def show(view: RenderableType) -> None:
    if isinstance(view, str):
        print(terminal.plain(view), flush=True)
    else:
        Console(soft_wrap=True).print(terminal.Plain(view))


def tell(text: str) -> None:
    """For the user, and not for a program that reads the output."""
    print(terminal.plain(text), file=sys.stderr)
