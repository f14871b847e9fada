"""The supervisor of every worker but the first. It opens no port."""

from __future__ import annotations

import asyncio
import os
import socket
import sys
from contextlib import suppress

from paceline_core.mpi import PORT
from paceline_core.mpi.channel import Channel
from paceline_core.mpi.pod import Pod, gang_key, shell_code

# Cluster DNS remembers for 30 s that a name did not exist, and worker 0's is still being published.
_FIRST_LOOKUP_SECONDS = 3


async def follow(pod: Pod) -> int:
    """Return mpiexec's exit code."""
    channel = await _join(pod)
    daemons = []
    try:
        while "ended" not in (message := await channel.receive()):
            daemons.append(asyncio.ensure_future(_run(message["command"], channel)))
    except OSError:
        return 1
    return int(message["ended"])


async def _join(pod: Pod) -> Channel:
    """For as long as it takes: worker 0 may still be pulling its image."""
    host, key = os.environ["MASTER_ADDR"], gang_key()
    await asyncio.sleep(_FIRST_LOOKUP_SECONDS)
    tries = 0
    while True:
        with suppress(OSError, asyncio.TimeoutError):
            channel = await asyncio.wait_for(Channel.call(host, PORT, key), 10)
            own, first = (channel.writer.get_extra_info(e)[0] for e in ("sockname", "peername"))
            if ":" in own:  # mpiexec would read an IPv6 address as a host and its slots
                own, first = f"{socket.gethostname()}.{host.partition('.')[2]}", host
            channel.send(worker=pod.index, address=own, first=first)
            return channel
        tries += 1
        if tries % 240 == 0:
            print(f"paceline: still waiting for worker 0 at {host}:{PORT}", file=sys.stderr)
        await asyncio.sleep(0.25)


async def _run(command: str, channel: Channel) -> None:
    """The command is mpiexec's own, quoted for a shell. No word of the user's is in it."""
    daemon = await asyncio.create_subprocess_shell(command, stdin=asyncio.subprocess.DEVNULL)
    channel.send(exited=shell_code(await daemon.wait()))
