"""Jobs of real ranks, on the CPU or on GPUs, which stay up from one test to the next."""

import faulthandler
import os
import socket
import time
from contextlib import ExitStack
from dataclasses import dataclass
from multiprocessing.connection import wait

import pytest
import torch
from torch.utils._pytree import tree_map_only

import paceline
from bench.gpu.machine import gpu_names, rank_env
from lab.mpi import OPEN_MPI
from tests.collectives.ranks import forked, under_mpiexec

# Long enough for torch.compile with an empty cache.
DEADLINE_SECONDS = 180
PINNED = {"PACELINE_ALLREDUCE": "ring segment=64KiB depth=2 bucket=512KiB"}


@dataclass(frozen=True)
class Platform:
    backend: str
    device: str


class Job:
    """Ranks that are started when they are first needed, and afresh after a failure."""

    def __init__(self, platform, size, env):
        self.platform, self.size, self._env = platform, size, env
        self._stack, self._ranks = ExitStack(), None

    def run(self, function, *args):
        """What `function` returns on each rank, with its tensors on the host."""
        try:
            if self._ranks is None:
                self._start()
            return self._call(function, *args)
        except BaseException:
            self.stop()  # The other ranks may still be inside a collective.
            raise

    def stop(self):
        self._ranks = None
        self._stack.close()

    def _start(self):
        backend, device = self.platform.backend, self.platform.device
        gpus = len(gpu_names()) if device == "cuda" else 0
        start = under_mpiexec(OPEN_MPI, self.size) if backend == "mpi" else forked(self.size)
        self._ranks = self._stack.enter_context(start)
        common = {"PACELINE_BACKEND": backend, "TORCHINDUCTOR_COMPILE_THREADS": "1", **self._env}
        envs = [rank_env(rank, self.size, gpus) | common for rank in range(self.size)]
        for rank, env in enumerate(envs):
            self._ranks.start(_configure, env, on=[rank])
        self._answers()
        assert self._call(_join, gpus < self.size) == [(backend, device)] * self.size

    def _call(self, function, *args):
        self._ranks.start(_perform, function, *args)
        return self._answers()

    def _answers(self):
        """The first rank to fail is reported at once, and not its peers' timeouts much later."""
        deadline = time.monotonic() + DEADLINE_SECONDS
        waiting, answers = {c: rank for rank, c in enumerate(self._ranks._connections)}, {}
        while waiting:
            ready = wait(waiting, max(0, deadline - time.monotonic()))
            assert ready, f"ranks {list(waiting.values())} hang; their stacks are on stderr"
            for rank in map(waiting.pop, ready):
                try:
                    answers[rank] = self._ranks.answer(rank)
                except (EOFError, ConnectionError):
                    pytest.fail(f"rank {rank} died; see stderr", pytrace=False)
                if isinstance(answers[rank], Exception):
                    answers[rank].add_note(f"on rank {rank} of {self.size}")
                    raise answers[rank]
        return [answers[rank] for rank in range(self.size)]


def _configure(env):
    os.environ.update(env)
    faulthandler.enable()


def _join(as_pods):
    world = paceline.init(timeout=DEADLINE_SECONDS)
    if as_pods:
        # NCCL takes these ranks for separate hosts. Paceline must too, or it would tune nothing.
        socket.gethostname = lambda: f"rank{world.rank}"
    return world.backend, world.device.type


def _perform(function, *args):
    faulthandler.dump_traceback_later(DEADLINE_SECONDS - 5)
    try:
        result = function(*args)
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()  # A faulty kernel fails the test that queued it.
        return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().cpu(), result)
    finally:
        faulthandler.cancel_dump_traceback_later()
