"""A replica that is told to stop, or has lost its Lease, must not go on."""

import asyncio

from paceline_operator.cluster import suspect_store


class Quiet(suspect_store.SuspectStore):
    async def _review(self):
        pass


def test_the_store_of_suspects_stops_even_as_news_comes(monkeypatch):
    monkeypatch.setattr(suspect_store, "_PAUSE_SECONDS", 0)

    async def stops():
        store = Quiet(None, "paceline", set)
        store._mirror.run = asyncio.Event().wait
        store._mirror.loaded.set()
        running = asyncio.create_task(store.run())
        await asyncio.sleep(0.05)
        store.hear_agents({"a": 1})
        await asyncio.sleep(0)
        running.cancel()
        ended, _ = await asyncio.wait([running], timeout=2)
        return bool(ended)

    assert asyncio.run(stops())
