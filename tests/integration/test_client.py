"""The Python client, and a shell up to where it needs a kubelet."""

import asyncio
import os
import signal
import socket
import subprocess

import pytest

from lab.paths import BIN, ROOT
from paceline_cli.client import Client, PacelineError, SubmitOptions
from paceline_core.contract import gang
from paceline_core.contract.worker import Outcome, Summary
from tests.cli.test_run import PACELINE
from tests.support import eventually

PROJECT = ROOT / "examples/project"


@pytest.fixture
def client(plane, space, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(plane.kubeconfig))
    monkeypatch.setenv("PATH", f"{BIN}{os.pathsep}{os.environ['PATH']}")
    return Client(space.name)


def test_a_sweep_is_submitted_awaited_and_ranked(client, space):
    space.node("a", gpus=2)
    options = SubmitOptions(image="i", gpus=1, workers=1, name="s", retries=0, discard_outputs=True)
    made = client.submit_sweep(PROJECT, {"layers": ["1,2", 3]}, ["--fast"], options)
    assert [(job.name, job.sweep, job.ended) for job in made] == [
        (name, "s", False) for name in ("s-0", "s-1")
    ]
    (first,), (second,) = space.running(1, "s-0"), space.running(1, "s-1")
    assert first["spec"]["containers"][0]["command"][-3:] == ["--fast", "--layers", "1,2"]
    assert first["metadata"]["annotations"][gang.USER]
    with pytest.raises(TimeoutError, match="s-0 is still Running"):
        client.wait("s-0", timeout=0.1)
    space.exit(first, 1, "no data")
    space.exit(second, 0, Summary(outcome=Outcome.FINISHED, metrics={"f1": 0.5}).encode())
    failed = client.wait("s-0", timeout=60)
    assert failed.state == "Failed" and "no data" in failed.message
    assert client.wait("s-1", timeout=60).metrics == {"f1": 0.5}
    assert [job.name for job in client.sweep("s", highest="f1")] == ["s-1", "s-0"]
    with pytest.raises(PacelineError, match="keeps no outputs"):
        client.download("s-1", "unused")


def test_it_works_in_a_notebooks_event_loop(client):
    async def cell():
        job = client.submit(PROJECT, options=SubmitOptions(image="i", gpus=99))
        client.cancel(job.name)
        with pytest.raises(PacelineError, match="there is no job"):
            client.job("absent")
        return client.wait(job.name, timeout=60)

    assert asyncio.run(cell()).state == "Cancelled"


def test_a_shell_queues_takes_the_slowest_gpu_and_goes_with_its_terminal(client, space):
    space.node("fast", model="NVIDIA-H100-80GB-HBM3")
    slow = space.node("slow")
    argv = [PACELINE, "shell", "-n", space.name, "--gpus=1", "--image=i"]
    with subprocess.Popen(
        [*argv, f"--node-selector=pool={space.name}"],
        cwd=PROJECT,
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),
    ) as process:
        try:
            (job,) = eventually(lambda: space.api.items("trainingjobs"))
            (pod,) = space.bound(1, job["metadata"]["name"])
        finally:
            process.send_signal(signal.SIGHUP)
    assert pod["spec"]["nodeName"] == slow
    assert process.returncode == 128 + signal.SIGHUP and not space.api.items("trainingjobs")


def test_a_shell_that_cannot_work_is_refused_before_it_queues(client, command, space, tmp_path):
    space.apply("waiting")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        mistakes = {
            "cannot listen": [f"--port={taken.getsockname()[1]}"],
            "--idle takes": ["--idle=10"],
            "whole home folder": ["--image=i", f"--project={tmp_path}"],
            "is not running": ["waiting"],
            "--gpus is for a new shell": ["waiting", "--gpus=1"],
        }
        for error, words in mistakes.items():
            assert error in command("shell", *words, code=2, HOME=str(tmp_path))
    assert len(space.api.items("trainingjobs")) == 1
