"""Real processes that stay up and run whatever functions a test sends them."""

import json
import multiprocessing
import os
import pickle
import socket
import subprocess
import sys
import tempfile
import traceback
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection
from pathlib import Path

import pytest

from bench.ranks import stop
from tests.support import free_port

ROOT = Path(__file__).resolve().parents[2]
PATIENCE = 120

# Ranks are forked from a server that has imported torch once.
_FORKS = multiprocessing.get_context("forkserver")


class Ranks:
    def __init__(self, connections):
        self._connections = connections
        self.size = len(connections)

    def start(self, function, *args, on=None):
        for rank in range(self.size) if on is None else on:
            self._connections[rank].send_bytes(pickle.dumps((function, args)))

    def answer(self, rank):
        """What the function returned, or the exception that it raised."""
        assert self._connections[rank].poll(PATIENCE), f"rank {rank} hangs"
        return pickle.loads(self._connections[rank].recv_bytes())

    def attempt(self, function, *args, on=None):
        self.start(function, *args, on=on)
        return [self.answer(rank) for rank in (range(self.size) if on is None else on)]

    def run(self, function, *args, on=None):
        answers = self.attempt(function, *args, on=on)
        for answer in answers:
            if isinstance(answer, Exception):
                raise answer
        return answers


def _fork(stack, env, launcher=None):
    ours, theirs = _FORKS.Pipe()
    process = _FORKS.Process(target=_serve, args=(theirs, env, launcher))
    process.start()
    theirs.close()
    stack.callback(process.join)
    stack.callback(process.kill)
    return stack.enter_context(ours)


@contextmanager
def forked(size, **env):
    """Ranks with the environment that a TrainingJob gives. They have not called `init`."""
    shared = {"WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    shared |= {"PACELINE_BACKEND": "gloo", "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    own = ({"RANK": rank, "LOCAL_RANK": rank, "LOCAL_WORLD_SIZE": size} for rank in range(size))
    with ExitStack() as stack:
        yield Ranks([_fork(stack, shared | place | env) for place in own])


def require(mpi):
    if not mpi.installed:
        missing = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        missing(f"{mpi.name} is not installed: run `python -m lab.mpi`")


# Hands over what mpiexec gave it, an environment and for MPICH a socket, and waits.
_PLACEHOLDER = """
import json, os, socket, sys
parent = socket.socket(socket.AF_UNIX)
parent.connect(sys.argv[1])
socket.send_fds(parent, [b"."], [int(os.environ["PMI_FD"])] if "PMI_FD" in os.environ else [])
parent.sendall(json.dumps(dict(os.environ)).encode() + b"\\n")
parent.recv(1)
"""


@contextmanager
def under_mpiexec(mpi, size):
    """Forked ranks take the places that mpiexec made, which saves each one importing torch."""
    require(mpi)
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        server = stack.enter_context(socket.create_server(f"{folder}/s", family=socket.AF_UNIX))
        server.settimeout(PATIENCE)
        process = subprocess.Popen(
            mpi.command(*[[sys.executable, "-c", _PLACEHOLDER, f"{folder}/s"]] * size),
            env={**os.environ, **mpi.env, "PACELINE_BACKEND": "mpi"},
            stdin=subprocess.DEVNULL,
            process_group=0,
        )
        stack.callback(stop, process)
        connections = {}
        for _ in range(size):
            placeholder = stack.enter_context(server.accept()[0])
            placeholder.settimeout(PATIENCE)
            sockets = [
                stack.enter_context(Connection(fd)) for fd in socket.recv_fds(placeholder, 1, 1)[1]
            ]
            with placeholder.makefile() as lines:
                env = json.loads(lines.readline())
            rank = int(env.get("OMPI_COMM_WORLD_RANK") or env["PMI_RANK"])
            connections[rank] = _fork(stack, env, *sockets)
        yield Ranks([connections[rank] for rank in range(size)])


def launch(command, **env):
    """Run a launcher to its end."""
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen(
            command,
            env={**os.environ, "OMP_NUM_THREADS": "1", **env},
            cwd=ROOT,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            process_group=0,
        )
        try:
            process.wait(PATIENCE)
        finally:
            stop(process)
        output.seek(0)
        return subprocess.CompletedProcess(command, process.returncode, output.read())


def _serve(connection, env, launcher):
    import torch

    torch.set_num_threads(1)
    if launcher:
        env["PMI_FD"] = launcher.fileno()
    for name, value in env.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = str(value)
    while True:
        try:
            function, args = pickle.loads(connection.recv_bytes())
        except EOFError:
            return
        try:
            answer = function(*args)
        except Exception as error:
            error.add_note(traceback.format_exc())
            answer = error
        connection.send_bytes(pickle.dumps(answer))
