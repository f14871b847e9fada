"""Runs a job's workers as local processes, with the environment that the operator would set."""

import os
import queue
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from paceline_cli import output
from paceline_cli.errors import CliError
from paceline_cli.jobfile import JobFile
from paceline_core import mpi, pods
from paceline_core.contract import env

MAX_PROCESSES = 256
_GRACE_SECONDS = 30
_output = threading.Lock()
# A worker and its exit code, or None and a signal.
_Events = queue.SimpleQueue[tuple[int | None, int]]


@dataclass(frozen=True)
class Launch:
    argv: list[str]
    environment: dict[str, str]


def run(job: JobFile, folder: Path) -> int:
    """Return the exit code for the whole job."""
    launches = plan(job, os.environ, _free_port(), folder)
    events: _Events = queue.SimpleQueue()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: events.put((None, number)))
    workers: list[subprocess.Popen[bytes]] = []
    readers = []
    try:
        for index, launch in enumerate(launches):
            workers.append(_start(launch, folder))
            readers.append(_thread(_relay, workers[-1], index))
            _thread(lambda i: events.put((i, workers[i].wait())), index)
        outcome, code = _supervise(job, workers, events)
    finally:
        _signal_all(workers, signal.SIGKILL)
    for reader in readers:
        reader.join(2)
    output.tell(f"{job.name} {outcome}")
    return code


def plan(job: JobFile, inherited: Mapping[str, str], port: int, folder: Path) -> list[Launch]:
    spec, trainer = job.spec, job.spec.template.spec.trainer
    if not trainer.command:
        raise CliError(
            f"the container {trainer.name} needs a `command`: its image is not used here"
        )
    if spec.workers * spec.processes > MAX_PROCESSES:
        raise CliError(f"at most {MAX_PROCESSES} processes run on one machine; lower spec.workers")
    words, gpus = spec.accelerate_command() or trainer.words, pods.gpus_of(trainer.to_json())
    workers = spec.workers
    if spec.launcher == "mpi":  # on one machine, one supervisor has all the ranks
        ranks = str(workers * spec.processes)
        words = [sys.executable, "-m", mpi.__name__, "supervise", ranks, *words]
        workers, gpus = 1, workers * gpus
    base = dict(inherited)
    # So that `python` and `torchrun` are this environment's, even if it is not activated.
    base["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), base.get("PATH", os.defpath)])
    base.setdefault("PYTHONUNBUFFERED", "1")
    shared = dict.fromkeys(env.WORLD_SIZE_VARIABLES, str(workers))
    # The same command again is the same job, so that a run which was stopped goes on.
    uid = uuid.uuid5(uuid.NAMESPACE_OID, ascii((job.name, trainer.words, trainer.env)))
    shared |= {env.JOB_UID: str(uid), env.ATTEMPT: "0"}
    if spec.checkpoint and spec.checkpoint.path:
        shared[env.HANDED_ON] = "1"
    if spec.checkpoint:
        default = folder / spec.checkpoint.claim_name / (spec.checkpoint.path or job.name)
        shared[env.CHECKPOINT_DIR] = str(Path(base.get(env.CHECKPOINT_DIR) or default).absolute())
    launches = []
    for index in range(workers):
        declared = shared | spec.environment(index=index, address="127.0.0.1", port=port)
        for variable in trainer.env or ():
            if variable.value is None and "valueFrom" in (variable.model_extra or {}):
                if variable.name not in inherited:
                    raise CliError(f"{variable.name} comes from the cluster; export it here first")
                declared[variable.name] = inherited[variable.name]
            elif variable.name != "MASTER_PORT":  # here, ports are the whole machine's
                declared[variable.name] = expand(variable.value or "", declared)
        argv = [expand(word, declared) for word in words]
        launches.append(Launch(argv, base | declared | _devices(gpus, index, inherited)))
    return launches


def expand(text: str, variables: Mapping[str, str]) -> str:
    """Replace `$(NAME)` as the kubelet does: `$$` escapes, and an unknown name stays."""
    return re.sub(
        r"\$(\$|\(([^)]*)\))",
        lambda match: "$" if match[1] == "$" else variables.get(match[2], match[0]),
        text,
    )


def _devices(each: int, index: int, inherited: Mapping[str, str]) -> dict[str, str]:
    """A pod sees only the GPUs that it asks for."""
    visible = inherited.get("CUDA_VISIBLE_DEVICES")
    known = visible.split(",") if visible is not None else list(map(str, range(MAX_PROCESSES)))
    return {"CUDA_VISIBLE_DEVICES": ",".join(known[index * each : (index + 1) * each])}


def _start(launch: Launch, folder: Path) -> subprocess.Popen[bytes]:
    program = launch.argv[0]
    if os.sep not in program:
        program = shutil.which(program, path=launch.environment["PATH"]) or program
    try:
        return subprocess.Popen(
            [program, *launch.argv[1:]],
            cwd=folder,
            env=launch.environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # so that its own children can be stopped with it
        )
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise CliError(f"cannot run {launch.argv[0]!r} in {folder}: {reason}") from None


def _supervise(
    job: JobFile, workers: list[subprocess.Popen[bytes]], events: _Events
) -> tuple[str, int]:
    """Wait for all. After a failure or a signal, give the rest their grace period to save."""
    limit = job.spec.run_policy.active_deadline_seconds
    deadline = None if limit is None else time.monotonic() + limit
    grace = job.spec.template.spec.termination_grace_period_seconds
    ended: tuple[str, int] | None = None
    running = len(workers)
    while running:
        try:
            index, code = events.get(timeout=deadline and max(0, deadline - time.monotonic()))
        except queue.Empty:
            index, code = None, 0
        running -= index is not None
        if ended is None and (index is None or code):
            ended = _outcome(index, code)
            deadline = time.monotonic() + (_GRACE_SECONDS if grace is None else grace)
            for worker in workers:
                worker.terminate()
        elif index is None:  # a second signal, or the grace period is over
            break
    return ended or ("succeeded", 0)


def _outcome(index: int | None, code: int) -> tuple[str, int]:
    if index is None:
        if code:
            return f"was stopped by {signal.Signals(code).name}", 128 + code
        return "failed: it ran for longer than activeDeadlineSeconds", 1
    if code < 0:
        return f"failed: worker {index} was killed by signal {-code}", 128 - code
    return f"failed: worker {index} exited with code {code}", code


def _relay(worker: subprocess.Popen[bytes], index: int) -> None:
    for line in worker.stdout or ():
        with _output, suppress(BrokenPipeError):  # keep reading, or the worker would block
            os.write(sys.stdout.fileno(), b"[%d] %s\n" % (index, line.rstrip(b"\r\n")))


def _signal_all(workers: list[subprocess.Popen[bytes]], number: int) -> None:
    for worker in workers:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(worker.pid, number)


def _thread(target: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=target, args=arguments, daemon=True)
    thread.start()
    return thread


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])
