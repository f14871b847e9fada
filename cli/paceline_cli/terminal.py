"""Takes out of other people's text what a terminal would obey.

A worker's output could otherwise write to the clipboard, set the title or redraw the screen.
"""

import re
from dataclasses import dataclass

from rich.console import Console, ConsoleOptions, RenderableType, RenderResult

# Whole sequences where they are well formed, so that no debris is left. Then any control character
# but a tab or a newline, and those that reverse the direction of writing.
_CONTROL = re.compile(
    r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b[\]PX^_][^\x07\x1b\n]*(?:\x07|\x1b\\)"
    r"|[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]"
)
_HARMLESS = re.compile(r"\r|\x1b\[[0-9;:]*m")
_RESET = "\x1b[0m"


def plain(text: str) -> str:
    return _CONTROL.sub("", re.sub(r"\r\n?", "\n", text))


def log_line(line: str) -> str:
    """Its colours stay, and end with it. So do the carriage returns of a progress bar."""
    kept = _CONTROL.sub(lambda found: found[0] if _HARMLESS.fullmatch(found[0]) else "", line)
    return kept + _RESET * ("\x1b" in kept)


@dataclass(frozen=True)
class Plain:
    """A view whose text is plain. Its own styles stay."""

    view: RenderableType

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for segment in console.render(self.view, options):
            yield segment._replace(text=plain(segment.text))
