"""A work queue of keys: each is queued once, and never handled twice at a time."""

import asyncio


class WorkQueue:
    def __init__(self) -> None:
        self._ready: asyncio.Queue[str] = asyncio.Queue()
        self._wanted: set[str] = set()
        self._busy: set[str] = set()
        self._timers: dict[str, asyncio.TimerHandle] = {}

    def add(self, key: str) -> None:
        if key not in self._wanted:
            self._wanted.add(key)
            if key not in self._busy:
                self._ready.put_nowait(key)

    def add_after(self, key: str, seconds: float) -> None:
        """Only the soonest request stands: whoever handles the key asks again."""
        loop = asyncio.get_running_loop()
        when, earlier = loop.time() + seconds, self._timers.get(key)
        if earlier is None or when < earlier.when():
            self._cancel(key)
            self._timers[key] = loop.call_at(when, self.add, key)

    async def take(self) -> str:
        key = await self._ready.get()
        self._wanted.remove(key)
        self._busy.add(key)
        self._cancel(key)
        return key

    def is_busy(self, key: str) -> bool:
        return key in self._busy

    def done(self, key: str) -> None:
        self._busy.remove(key)
        if key in self._wanted:
            self._ready.put_nowait(key)

    def _cancel(self, key: str) -> None:
        if timer := self._timers.pop(key, None):
            timer.cancel()
