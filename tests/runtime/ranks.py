"""Running a function on real ranks, forked from a server that has already imported torch."""

import contextlib
import gc
import logging
import multiprocessing
import os
import pickle
import time
import traceback
from dataclasses import dataclass, field
from multiprocessing.connection import wait

import pytest

from tests.support import free_port

DEADLINE_SECONDS = 120

_context = multiprocessing.get_context("forkserver")


@dataclass
class Ended:
    """How one rank ended. A rank that was killed has only its exit code."""

    exit_code: int | None = None
    value: object = None
    error: str | None = None
    log: list[str] = field(default_factory=list)

    def logged(self, text):
        return [line for line in self.log if text in line]


def launch(size, function, *args, env=None, per_pod=1, **kwargs):
    """Run `function` on `size` ranks, and say how each ended."""
    port = free_port()
    processes, readers = [], []
    for rank in range(size):
        variables = {
            "RANK": rank,
            "WORLD_SIZE": size,
            "LOCAL_RANK": rank % per_pod,
            "LOCAL_WORLD_SIZE": per_pod,
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": port,
            "GLOO_SOCKET_IFNAME": "lo" if os.uname().sysname == "Linux" else "lo0",
            "PACELINE_BACKEND": "gloo",
            "CUDA_VISIBLE_DEVICES": "",
            **((env(rank) if callable(env) else env) or {}),
        }
        reader, writer = _context.Pipe(duplex=False)
        process = _context.Process(target=_main, args=(writer, variables, function, args, kwargs))
        process.start()
        writer.close()
        processes.append(process)
        readers.append(reader)
    try:
        return _collect(processes, readers)
    finally:
        for process in processes:
            process.kill()
            process.join()


def run(size, function, *args, **kwargs):
    """Like `launch`, for ranks that must all succeed."""
    ranks = launch(size, function, *args, **kwargs)
    failures = [f"rank {n}: {r.error or r.exit_code}" for n, r in enumerate(ranks) if r.exit_code]
    if failures:
        pytest.fail("\n".join(failures), pytrace=False)
    return ranks


def _collect(processes, readers):
    deadline = time.monotonic() + DEADLINE_SECONDS
    ended = [Ended() for _ in processes]
    # The loader workers of a rank that was killed may keep its pipe open.
    waiting = {rank: (readers[rank], process.sentinel) for rank, process in enumerate(processes)}
    while waiting:
        ready = set(wait(sum(waiting.values(), ()), max(0, deadline - time.monotonic())))
        assert ready, f"ranks hung; the others ended as {[r.error for r in ended]}"
        for rank in [rank for rank, signs in waiting.items() if ready.intersection(signs)]:
            reader, _ = waiting.pop(rank)
            with contextlib.suppress(EOFError):
                if reader.poll():
                    ended[rank] = pickle.loads(reader.recv_bytes())
    for process, result in zip(processes, ended, strict=True):
        process.join(30)
        result.exit_code = process.exitcode
    return ended


def _main(pipe, variables, function, args, kwargs):
    os.setpgid(0, 0)  # As under torchrun.
    gc.freeze()  # Or each collection would walk, and so copy, all that the server has imported.
    os.environ.update({name: str(value) for name, value in variables.items()})
    multiprocessing.set_start_method("fork", force=True)
    import torch

    import paceline

    torch.set_num_threads(1)
    result, code = Ended(), 0
    handler = logging.Handler()
    handler.emit = lambda record: result.log.append(record.getMessage())
    logging.getLogger("paceline").addHandler(handler)
    try:
        paceline.init(timeout=DEADLINE_SECONDS / 2)
        result.value = function(*args, **kwargs)
        torch.distributed.barrier()
    except SystemExit as stop:
        code = stop.code
    except BaseException:
        result.error, code = traceback.format_exc(), 1
    pipe.send_bytes(pickle.dumps(result))
    os._exit(code)
