"""Puts off Ctrl-C, a closed terminal and `kill` until the command can stop cleanly."""

import asyncio
import signal
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")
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
            raise KeyboardInterrupt if heard[0] == signal.SIGINT else SystemExit(128 + heard[0])

    with _handled(hear, _SIGNALS):
        yield exit_if_heard


async def tidily(work: Awaitable[T]) -> T:
    """A closed terminal and `kill` cancel the work as Ctrl-C does, so that it can tidy up."""
    task, heard = asyncio.ensure_future(work), list[int]()

    def hear(number: int, _: object) -> None:
        if not heard:
            task.get_loop().call_soon_threadsafe(task.cancel)
        heard.append(number)

    with _handled(hear, [each for each in _SIGNALS if each != signal.SIGINT]):
        try:
            return await task
        except asyncio.CancelledError:
            if heard:
                raise SystemExit(128 + heard[0]) from None
            raise


@contextmanager
def _handled(hear: Callable[[int, object], None], signals: list[signal.Signals]) -> Iterator[None]:
    # Under nohup, one is ignored and must stay so.
    wanted = [each for each in signals if signal.getsignal(each) != signal.SIG_IGN]
    in_main = threading.current_thread() is threading.main_thread()
    before = {each: signal.signal(each, hear) for each in wanted if in_main}
    try:
        yield
    finally:
        for each, handler in before.items():
            signal.signal(each, handler)
