"""Logs that outlast their pods. The real API server reads them from a stand-in for a kubelet."""

import ssl
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import pytest

from paceline_core.api import kept_logs
from paceline_core.contract import sweep
from paceline_core.contract.worker import Outcome, Summary
from tests.support import eventually

EVICTION = {"apiVersion": "policy/v1", "kind": "Eviction"}


class Logs(BaseHTTPRequestHandler):
    """Serves `server.logs` by pod. A followed log ends with what is added until `server.exited`."""

    def do_GET(self):
        url = urlsplit(self.path)
        pod, query = url.path.split("/")[3], parse_qs(url.query)
        self.send_response(200)
        self.end_headers()
        if "follow" in query:
            self.server.exited.wait(60)
        stamp = b"2026-01-01T00:00:00Z " if "timestamps" in query else b""
        lines = self.server.logs[pod][-int(query.get("tailLines", [0])[0]) :]
        self.wfile.write(b"".join(stamp + line.encode() + b"\n" for line in lines))

    def log_message(self, *_):
        pass


@pytest.fixture
def kubelet(plane, space):
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(plane.folder / "serving.pem")
    with ThreadingHTTPServer(("127.0.0.1", 0), Logs) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.logs, server.exited = defaultdict(list), threading.Event()
        status = {
            "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": server.server_port}},
        }
        space.api.patch(f"nodes/{space.node('a', gpus=2)}/status", {"status": status})
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.exited.set()
        server.shutdown()


def account(plane, space, name, role=None):
    """A kubeconfig for a user of this namespace."""
    own = f"--namespace={space.name}"
    space.api.create("serviceaccounts", {"metadata": {"name": name}})
    if role:
        subject = f"--serviceaccount={space.name}:{name}"
        plane.kubectl("create", "rolebinding", name, f"--clusterrole={role}", subject, own)
    return str(plane.write_kubeconfig(name, plane.kubectl("create", "token", name, own).strip()))


def test_a_viewer_reads_an_earlier_attempt_to_its_last_words(plane, space, command, kubelet):
    space.apply()
    survivor, culprit = pods = space.running(2)
    first, second = (kubelet.logs[pod["metadata"]["name"]] for pod in pods)
    first += ["héllo"]
    second += [f"{number:0200}" for number in range(5000)] + ["ValueError"]
    space.exit(culprit, 1, Summary(outcome=Outcome.FAILED, step=9, saved_step=8).encode())
    space.api.delete(f"pods/{survivor['metadata']['name']}")
    eventually(lambda: space.api.items("configmaps", labelSelector=kept_logs.LABEL))
    first += ["saved, and exiting"]
    kubelet.exited.set()
    space.finish_deleting(pods)
    kubelet.logs[space.running(2, attempt=1)[1]["metadata"]["name"]] += ["again"]

    viewer = account(plane, space, "viewer", "view")
    lines = command("logs", "job", "--attempt=0", KUBECONFIG=viewer).splitlines()
    assert lines[:2] == ["[0] héllo", "[0] saved, and exiting"] and lines[-1] == "[1] ValueError"
    assert {len(line) for line in lines[2:-1]} == {204}
    assert (
        kept_logs.MAX_BYTES - 201 <= sum(len(line) - 3 for line in lines[2:]) <= kept_logs.MAX_BYTES
    )
    assert command("logs", "job", KUBECONFIG=viewer).startswith("[1] again\n")
    assert "its latest is 1" in command("logs", "job", "--attempt=2", code=2)
    stranger = account(plane, space, "stranger")
    assert "forbidden" in command("logs", "job", "--attempt=0", code=2, KUBECONFIG=stranger)
    (kept,) = space.api.items("configmaps", labelSelector=kept_logs.LABEL)
    assert kept["metadata"]["ownerReferences"][0]["uid"] == space.job()["metadata"]["uid"]


def test_a_job_that_succeeds_keeps_its_logs_even_without_its_pods(space, command, kubelet):
    space.apply(runPolicy={"cleanPodPolicy": "All"})
    for index, pod in enumerate(space.running(2)):
        kubelet.logs[pod["metadata"]["name"]] += [f"result {index}"]
        space.exit(pod, 0)
    eventually(lambda: not space.pods())
    assert command("logs", "job") == "[0] result 0\n[1] result 1\n"
    assert command("logs", "job", "--follow").startswith("[0] result 0\n[1] result 1\n")


def test_the_logs_of_a_job_that_has_ended_outlive_a_drain(space, command, kubelet):
    space.apply(workers=1)
    (pod,) = space.running(1)
    kubelet.logs[pod["metadata"]["name"]] += ["accuracy 0.93"]
    space.exit(pod, 0)
    eventually(lambda: space.api.items("configmaps", labelSelector=kept_logs.LABEL))
    space.api.create(
        f"pods/{pod['metadata']['name']}/eviction",
        EVICTION | {"metadata": {"name": pod["metadata"]["name"]}},
    )
    eventually(lambda: not space.pods())
    assert command("logs", "job") == "[0] accuracy 0.93\n"


def test_one_workers_last_lines_come_from_pods_and_from_what_was_kept(space, command, kubelet):
    kubelet.exited.set()
    for name, policy in (("kept", "All"), ("left", "Running")):
        job = space.manifest(name, runPolicy={"cleanPodPolicy": policy})
        job["metadata"]["labels"] = {sweep.NAME: "s"}
        space.api.create("trainingjobs", job)
        for index, pod in enumerate(space.running(2, name)):
            kubelet.logs[pod["metadata"]["name"]] += [f"{name} {index} {n}" for n in "abc"]
            space.exit(pod, 0)
        space.condition("Succeeded", name=name)
    eventually(lambda: not space.pods("kept"))
    assert command("logs", "--sweep=s", "--tail=1").splitlines() == [
        f"[{name} {index}] {name} {index} c" for name in ("kept", "left") for index in "01"
    ]
    for name in ("kept", "left"):
        printed = command("logs", name, "--worker=1", "--tail=2", "--follow")
        assert printed == f"[1] {name} 1 b\n[1] {name} 1 c\n{name} is Succeeded\n"
    assert command("logs", "kept", "--worker=0", "--tail=4").count("[0] ") == 3
    assert "no worker 2; its last is 1" in command("logs", "left", "--worker=2", code=2)
