"""A stand-in for Kueue, written from its documentation of plain pod groups. It is not Kueue.

Its webhook is a real one, on loopback. The test says when a group is admitted or preempted.
"""

import base64
import json
import ssl
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from lab.api import RefusedError
from tests.support import eventually

PREFIX = "kueue.x-k8s.io/"
GATE, MANAGED = f"{PREFIX}admission", f"{PREFIX}managed"
WORKLOADS = "workloads.kueue.x-k8s.io"


class Webhook(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["request"]
        pod = request["object"]
        patch = {
            "/spec/schedulingGates": [*pod["spec"].get("schedulingGates", ()), {"name": GATE}],
            "/metadata/labels": pod["metadata"]["labels"] | {MANAGED: "true"},
            "/metadata/finalizers": [MANAGED],
        }
        steps = [{"op": "add", "path": path, "value": value} for path, value in patch.items()]
        response = {"uid": request["uid"], "allowed": True, "patchType": "JSONPatch"}
        response["patch"] = base64.b64encode(json.dumps(steps).encode()).decode()
        review = {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview"}
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(review | {"response": response}).encode())


class Kueue:
    def __init__(self, api):
        self.api = api

    def admit(self, pods, **flavour):
        """Only a whole group, with one name, that frees its quota once it has stopped."""
        (queue,) = {pod["metadata"]["labels"][f"{PREFIX}queue-name"] for pod in pods}
        (group,) = {pod["metadata"]["labels"][f"{PREFIX}pod-group-name"] for pod in pods}
        for pod in pods:
            notes, spec = pod["metadata"]["annotations"], pod["spec"]
            assert notes[f"{PREFIX}pod-group-total-count"] == str(len(pods))
            assert notes[f"{PREFIX}retriable-in-group"] == "false"
            if not spec.get("schedulingGates"):  # it runs, and another has been replaced
                continue
            gates = [gate for gate in spec["schedulingGates"] if gate["name"] != GATE]
            change = {"schedulingGates": gates, "nodeSelector": spec["nodeSelector"] | flavour}
            self.api.patch(f"pods/{pod['metadata']['name']}", {"spec": change})
        return queue, group

    def preempt(self, pods, cause="Preempted"):
        condition = {"type": "TerminationTarget", "status": "True", "message": cause}
        condition["reason"] = f"WorkloadEvictedDueTo{cause}"
        for name in (pod["metadata"]["name"] for pod in pods):
            self.api.patch(f"pods/{name}/status", {"status": {"conditions": [condition]}})
            self.api.delete(f"pods/{name}")

    def finalize(self, pods):
        for pod in pods:
            try:
                self.api.patch(
                    f"pods/{pod['metadata']['name']}", {"metadata": {"finalizers": None}}
                )
            except RefusedError as error:
                assert error.status == 404


class Workloads:
    def __init__(self, plane, namespace):
        self._plane, self._scope = plane, f"--namespace={namespace}"

    def create(self, name):
        body = {"apiVersion": f"{PREFIX}v1beta1", "kind": "Workload", "metadata": {"name": name}}
        self._plane.kubectl("create", self._scope, "--filename=-", stdin=json.dumps(body))

    def names(self):
        found = self._plane.kubectl("get", WORKLOADS, self._scope, "-ojson")
        return {each["metadata"]["name"] for each in json.loads(found)["items"]}


@contextmanager
def workloads(plane, space):
    """Kueue's Workloads, with no fields, and only in the older of their two versions."""
    version = {"name": "v1beta1", "served": True, "storage": True}
    spec = {
        "group": PREFIX.rstrip("/"),
        "scope": "Namespaced",
        "names": {"plural": "workloads", "kind": "Workload"},
        "versions": [version | {"schema": {"openAPIV3Schema": {"type": "object"}}}],
    }
    kind = "CustomResourceDefinition"
    body = {"apiVersion": "apiextensions.k8s.io/v1", "kind": kind, "spec": spec}
    plane.kubectl(
        "create", "--filename=-", stdin=json.dumps(body | {"metadata": {"name": WORKLOADS}})
    )
    try:
        plane.kubectl("wait", "--for=condition=Established", kind, WORKLOADS)
        yield Workloads(plane, space.name)
    finally:
        plane.kubectl("delete", kind, WORKLOADS)


@contextmanager
def stand_in(plane, space):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(plane.folder / "serving.pem")
    server = ThreadingHTTPServer(("127.0.0.1", 0), Webhook)
    server.socket = context.wrap_socket(server.socket, server_side=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    authority = base64.b64encode((plane.folder / "ca.crt").read_bytes()).decode()
    pods = {"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"]}
    webhook = {
        "name": "pods.kueue.test",
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        "clientConfig": {"url": f"https://127.0.0.1:{server.server_port}", "caBundle": authority},
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": space.name}},
        "rules": [pods | {"operations": ["CREATE"]}],
    }
    kind = "MutatingWebhookConfiguration"
    body = {"apiVersion": "admissionregistration.k8s.io/v1", "kind": kind, "webhooks": [webhook]}
    text = json.dumps(body | {"metadata": {"name": space.name}})
    plane.kubectl("create", "--filename=-", stdin=text)
    probe = ["run", "probe", "--image=x", f"--namespace={space.name}", "--dry-run=server", "-ojson"]
    try:
        eventually(lambda: GATE in plane.kubectl(*probe))
        yield Kueue(space.api)
    finally:
        plane.kubectl("delete", kind, space.name)
        Kueue(space.api).finalize(space.api.items("pods"))
        server.shutdown()
        server.server_close()
