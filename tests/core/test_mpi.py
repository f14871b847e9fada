"""The launcher's guard. The end-to-end tier runs it across nodes."""

import ast
import asyncio
import io
import subprocess
import sys
import zipfile

import pytest

from paceline_core.mpi.channel import Channel
from paceline_operator.builders import launchers

KEY = b"k" * 32


async def hear(speak, count=1):
    """What a holder of KEY accepts from a caller on loopback."""
    heard = asyncio.get_running_loop().create_future()

    async def take(reader, writer):
        channel, messages = Channel(reader, writer), []
        try:
            await channel.greet(KEY, calling=False)
            while len(messages) < count:
                messages.append(await channel.receive())
        except ConnectionError:
            messages.append("refused")
        writer.close()
        heard.set_result(messages)

    async with await asyncio.start_server(take, "127.0.0.1", 0) as server:
        channel = Channel(*await asyncio.open_connection(*server.sockets[0].getsockname()))
        await speak(channel)
        return await heard


def recording(tape, key=KEY):
    async def speak(channel):
        write = channel.writer.write
        channel.writer.write = lambda data: (tape.append(data), write(data))
        await channel.greet(key, calling=True)
        channel.send(command="true")

    return speak


def test_a_holder_of_the_key_is_heard_and_the_key_does_not_travel():
    tape = []
    assert asyncio.run(hear(recording(tape))) == [{"command": "true"}]
    assert KEY not in b"".join(tape) and KEY.hex().encode() not in b"".join(tape)


def test_another_key_is_refused():
    assert asyncio.run(hear(recording([], KEY + b"1"))) == ["refused"]


def test_a_message_counts_once_and_in_its_own_call_only():
    tape = []

    async def repeat(channel):
        await recording(tape)(channel)
        channel.writer.write(tape[-1])

    async def replay(channel):
        channel.writer.write(b"".join(tape[:2]))

    assert asyncio.run(hear(repeat, 2)) == [{"command": "true"}, "refused"]
    assert asyncio.run(hear(replay)) == ["refused"]


@pytest.mark.parametrize(
    "noise", [b"", b"GET / HTTP/1.1\r\n\r\n", b"x" * 100_000, b"\n\xff {\n"], ids=len
)
def test_noise_is_refused(noise):
    async def speak(channel):
        channel.writer.write(noise)
        channel.writer.write_eof()

    assert asyncio.run(hear(speak)) == ["refused"]


def test_the_launcher_needs_nothing_but_an_old_python_and_names_a_missing_mpiexec(tmp_path):
    with zipfile.ZipFile(io.BytesIO(launchers.program())) as archive:
        for name in archive.namelist():
            ast.parse(archive.read(name), feature_version=(3, 9))
    (tmp_path / "launch").write_bytes(launchers.program())
    done = subprocess.run(
        [sys.executable, "-I", "-S", tmp_path / "launch", "supervise", "1", "true"],
        env={"PATH": str(tmp_path), "RANK": "0", "WORLD_SIZE": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1 and "needs `mpiexec` on the PATH" in done.stderr
