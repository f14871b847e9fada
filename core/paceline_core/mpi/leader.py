"""Worker 0's supervisor: gathers the others, runs mpiexec, and relays its remote commands."""

from __future__ import annotations

import asyncio
from contextlib import suppress

from paceline_core.mpi import PORT, mpiexec
from paceline_core.mpi.channel import Channel
from paceline_core.mpi.pod import Pod, gang_key, shell_code

_GREETING_SECONDS = 10


async def lead(pod: Pod) -> int:
    """Return mpiexec's exit code."""
    launcher, gang = mpiexec.find(), _Gang(pod.size)
    if pod.size > 1:
        server = await asyncio.start_server(gang.take_call, None, PORT, backlog=pod.size + 99)
        await gang.complete.wait()
    argv, environment = launcher([gang.addresses[i] for i in range(pod.size)], pod.processes)
    process = await asyncio.create_subprocess_exec(
        *argv, env=environment, stdin=asyncio.subprocess.DEVNULL
    )
    try:
        code = shell_code(await process.wait())
    finally:
        with suppress(ProcessLookupError):
            process.terminate()
    if pod.size > 1:
        server.close()
    for channel in gang.workers.values():
        with suppress(OSError):
            channel.send(ended=code)
            await channel.writer.drain()
    return code


class _Gang:
    def __init__(self, size: int) -> None:
        self._size = size
        self.addresses = {0: "127.0.0.1"}
        self.workers: dict[str, Channel] = {}
        """By address."""
        self.complete = asyncio.Event()

    async def take_call(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        channel = Channel(reader, writer)
        with suppress(OSError, asyncio.TimeoutError, asyncio.CancelledError):
            await asyncio.wait_for(channel.greet(gang_key(), calling=False), _GREETING_SECONDS)
            message = await asyncio.wait_for(channel.receive(), _GREETING_SECONDS)
            if "worker" in message:
                self.addresses.update({0: message["first"], message["worker"]: message["address"]})
                self.workers[message["address"]] = channel
                if len(self.addresses) == self._size:
                    self.complete.set()
                return
            worker = self.workers[message["host"]]
            worker.send(command=message["command"])
            channel.send(**await worker.receive())
        writer.close()
