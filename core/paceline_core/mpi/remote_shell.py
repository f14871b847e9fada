"""What mpiexec calls in place of `ssh HOST COMMAND…`. It asks worker 0's supervisor."""

from __future__ import annotations

from paceline_core.mpi import PORT
from paceline_core.mpi.channel import Channel
from paceline_core.mpi.pod import gang_key


async def run(words: list[str]) -> int:
    while words[0].startswith("-"):
        del words[0]
    channel = await Channel.call("127.0.0.1", PORT, gang_key())
    channel.send(host=words[0], command=" ".join(words[1:]))
    return int((await channel.receive())["exited"])
