"""Puts off Ctrl-C, a closed terminal and `kill` until the command can stop cleanly."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import typer

_SIGNALS = [each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGHUP")]


@contextmanager
def deferred() -> Iterator[Callable[[], None]]:
    """Gives a function that exits if a signal has come. A second Ctrl-C does not wait for it."""
    heard: list[int] = []

    def hear(number: int, _: object) -> None:
        if number == signal.SIGINT:
            signal.signal(number, signal.SIG_DFL)
        heard.append(number)

    def exit_if_heard() -> None:
        if heard:
            raise typer.Exit(128 + heard[0])

    # Under nohup, one is ignored and must stay so.
    wanted = [each for each in _SIGNALS if signal.getsignal(each) != signal.SIG_IGN]
    before = {each: signal.signal(each, hear) for each in wanted}
    try:
        yield exit_if_heard
    finally:
        for each, handler in before.items():
            signal.signal(each, handler)
