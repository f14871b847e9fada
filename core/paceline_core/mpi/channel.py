"""Messages between holders of a job's key. The key itself never travels.

Each message is signed with both sides' fresh nonces, its direction and its number, so none can be
forged, reflected or replayed. They are not encrypted: like MPI's own, they hold no secret.
"""

from __future__ import annotations

import asyncio
import hmac
import json
import os
from typing import Any

_NONCE_BYTES = 16


class Channel:
    """Anything that goes wrong is a ConnectionError."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self.writer = reader, writer
        self._sending = self._receiving = b""
        self._sent = self._received = 0

    @classmethod
    async def call(cls, host: str, port: int, key: bytes) -> Channel:
        channel = cls(*await asyncio.open_connection(host, port))
        await channel.greet(key, calling=True)
        return channel

    async def greet(self, key: bytes, *, calling: bool) -> None:
        mine = os.urandom(_NONCE_BYTES).hex().encode() + b"\n"
        self.writer.write(mine)
        theirs = await self._line()
        own_role, other_role = (b"call", b"take") if calling else (b"take", b"call")
        self._sending = hmac.digest(key, own_role + mine + theirs, "sha256")
        self._receiving = hmac.digest(key, other_role + theirs + mine, "sha256")

    def send(self, **message: Any) -> None:
        text = json.dumps(message).encode() + b"\n"
        self._sent += 1
        self.writer.write(_signature(self._sending, self._sent, text) + b" " + text)

    async def receive(self) -> dict[str, Any]:
        signature, _, text = (await self._line()).partition(b" ")
        self._received += 1
        if not hmac.compare_digest(signature, _signature(self._receiving, self._received, text)):
            raise ConnectionError("the peer does not hold this gang's key")
        return dict(json.loads(text))

    async def _line(self) -> bytes:
        try:
            return await self._reader.readuntil()
        except (asyncio.IncompleteReadError, asyncio.LimitOverrunError):
            raise ConnectionError("Connection closed by peer") from None


def _signature(key: bytes, number: int, text: bytes) -> bytes:
    return hmac.digest(key, b"%d %s" % (number, text), "sha256").hex().encode()
