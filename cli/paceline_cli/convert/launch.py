"""Takes torchrun's flags for nodes and rendezvous out of a command, also within a shell script.

They would override the variables from which torchrun learns the gang's real shape.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from paceline_core.pods import Json

_SHAPE_FLAG = re.compile(
    r"--(rdzv[-_]\w+|nnodes?|node[-_]rank|master[-_](addr|port)|local[-_]addr|standalone)"
)
_LAUNCHER = r"(?:torchrun|torch\.distributed\.(?:run|launch))"
_NO_VALUE = re.compile(r"-m|--(module|standalone|no[-_]python|run[-_]path|use[-_]env|virtual.*)")
_ENCLOSED = r"""\\.|"(?:\\.|[^"\\])*"|'[^']*'|`[^`]*`|\$\((?:[^()]|\([^()]*\))*\)|\$\{[^}]*\}"""
# The blanks before a shell's word, and the word.
_SHELL_WORD = re.compile(rf"""(?:[ \t]|\\\n)++((?:{_ENCLOSED}|[^\s;&|<>()\\"'`])++)""")


@dataclass
class Flags:
    """What torchrun was told."""

    values: dict[str, str] = field(default_factory=dict)
    """By name, with hyphens."""
    dropped: list[str] = field(default_factory=list)
    hidden: bool = False
    """Some flags may come from a variable, or go to an entry point that cannot be seen."""


def strip(trainer: Json) -> Flags:
    """In place."""
    flags, command = Flags(), trainer.get("command", [])
    words = [*command, *trainer.get("args", ())]
    start = next((n + 1 for n, w in enumerate(words) if re.fullmatch(rf"\S*{_LAUNCHER}", w)), None)
    if start is None:
        kept = dict(enumerate(_strip_script(word, flags) for word in words))
        flags.hidden |= not flags.values
    else:
        dropped = _shape_words(words[start:], flags)
        kept = {n: word for n, word in enumerate(words) if n - start not in dropped}
    for key, places in (
        ("command", range(len(command))),
        ("args", range(len(command), len(words))),
    ):
        if key in trainer:
            trainer[key] = [kept[n] for n in places if n in kept]
    return flags


def _strip_script(script: str, flags: Flags) -> str:
    for launcher in reversed(list(re.finditer(rf"\b{_LAUNCHER}(?=\s)", script))):
        words, at = [], launcher.end()
        while word := _SHELL_WORD.match(script, at):
            words.append(word)
            at = word.end()
        for n in sorted(
            _shape_words([word[1].strip("\"'") for word in words], flags), reverse=True
        ):
            script = script[: words[n].start()] + script[words[n].end() :]
    return script


def _shape_words(words: Sequence[str], flags: Flags) -> set[int]:
    """The places of those to drop. The first word that is no flag is the script."""
    dropped, at = set[int](), 0
    while at < len(words) and words[at].startswith(("-", "$")):
        name, equals, value = words[at].partition("=")
        size = 1 if equals or name.startswith("$") or _NO_VALUE.fullmatch(name) else 2
        if name.startswith("$"):
            flags.hidden = True
            if name.endswith(".py"):
                break
        else:
            flags.values[name.replace("_", "-")] = value or " ".join(words[at + 1 : at + size])
        if _SHAPE_FLAG.fullmatch(name):
            dropped.update(range(at, min(at + size, len(words))))
            flags.dropped.append(" ".join(words[at : at + size]))
        at += size
    return dropped
