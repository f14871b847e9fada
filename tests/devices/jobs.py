"""Jobs of real ranks, on the CPU or on GPUs, which stay up from one test to the next."""

import faulthandler
import os
import signal
import socket
import time
from contextlib import ExitStack, suppress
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

    def __init__(self, platform, size, env, deadline=DEADLINE_SECONDS):
        self.platform, self.size, self._env, self._deadline = platform, size, env, deadline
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
        self._fork([rank_env(rank, self.size, gpus) for rank in range(self.size)])
        assert self._call(_join, gpus < self.size) == [(backend, device)] * self.size

    def _fork(self, envs):
        backend = self.platform.backend
        start = under_mpiexec(OPEN_MPI, self.size) if backend == "mpi" else forked(self.size)
        self._ranks = self._stack.enter_context(start)
        common = {"PACELINE_BACKEND": backend, "TORCHINDUCTOR_COMPILE_THREADS": "1", **self._env}
        for rank, env in enumerate(envs):
            self._ranks.start(_configure, env | common, on=[rank])
        self._answers()

    def _call(self, function, *args):
        self._ranks.start(_perform, self._deadline, function, *args)
        return self._answers()

    def _answers(self):
        """The first rank to fail is reported at once, and not its peers' timeouts much later."""
        deadline = time.monotonic() + self._deadline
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


class Pods(Job):
    """Ranks as torchrun starts them, which join no group by themselves. They share one GPU."""

    def __init__(self, platform, pods, env):
        """`pods` has the number of each rank's pod."""
        super().__init__(platform, len(pods), env, DEADLINE_SECONDS // 2)
        self._pods = pods

    def lose(self, victim, function, *args, seconds, terminate=()):
        """Run a function in which `victim` dies, and say how each other rank has ended.

        After that death the ranks in `terminate` get SIGTERM, and all have `seconds` to end.
        """
        pids = self.run(os.getpid)
        try:
            self._ranks.start(_perform, self._deadline, function, *args)
            ending = self._ending(victim, time.monotonic() + self._deadline)
            assert ending == "died", f"rank {victim} was to die, but {ending}"
            for rank in terminate:
                with suppress(ProcessLookupError):
                    os.kill(pids[rank], signal.SIGTERM)
            deadline, others = time.monotonic() + seconds, {*range(self.size)} - {victim}
            return {rank: self._ending(rank, deadline) for rank in others}
        finally:
            self.stop()

    def _ending(self, rank, deadline):
        if not self._ranks._connections[rank].poll(max(0, deadline - time.monotonic())):
            return "is stuck"
        try:
            answer = self._ranks.answer(rank)
        except (EOFError, ConnectionError):
            return "died"
        return f"raised {answer!r}" if isinstance(answer, Exception) else "returned"

    def _start(self):
        gpus = int(self.platform.device == "cuda")
        self._fork([rank_env(n, self.size, gpus) | self._torchrun(n) for n in range(self.size)])

    def _torchrun(self, rank):
        pod = self._pods[rank]
        return {
            "GROUP_RANK": str(pod),
            "LOCAL_RANK": str(self._pods[:rank].count(pod)),
            "LOCAL_WORLD_SIZE": str(self._pods.count(pod)),
            "OMP_NUM_THREADS": "1",
            "TORCHELASTIC_RUN_ID": "test",
            "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1",
        }


def _configure(env):
    os.environ.update(env)
    faulthandler.enable()


def _join(as_pods):
    world = paceline.init(timeout=DEADLINE_SECONDS)
    if as_pods:
        # NCCL takes these ranks for separate hosts. Paceline must too, or it would tune nothing.
        socket.gethostname = lambda: f"rank{world.rank}"
    return world.backend, world.device.type


def _perform(deadline, function, *args):
    faulthandler.dump_traceback_later(deadline - 5)
    try:
        result = function(*args)
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()  # A faulty kernel fails the test that queued it.
        return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().cpu(), result)
    finally:
        faulthandler.cancel_dump_traceback_later()
