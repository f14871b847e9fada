"""What `paceline nodes` says of GPUs that are held and idle. Prometheus has a stand-in."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs

import pytest

from paceline_core.readings import gpus


@pytest.fixture
def prometheus():
    """Its address, and by node the GPUs that it will report as working."""
    working = {}

    class Queries(BaseHTTPRequestHandler):
        def do_POST(self):
            form = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
            known = working if form["query"] == [gpus._WORKING] else {}
            rows = [{"metric": {"node": node}, "value": [0, str(n)]} for node, n in known.items()]
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"status": "success", "data": {"result": rows}}).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Queries) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", working
        server.shutdown()


def test_only_gpus_that_are_held_and_known_to_do_nothing_are_named(space, command, prometheus):
    url, working = prometheus
    half, busy, _ = (space.node(name, gpus=4) for name in ("half", "busy", "unmeasured"))
    space.apply(workers=3, trainer={"resources": {"limits": {"nvidia.com/gpu": 3}}})
    space.running(3)
    working |= {half: 1, busy: 3, space.node("unheld", gpus=4): 0}
    listed = command("nodes", PACELINE_PROMETHEUS_URL=url)
    assert " ".join(listed.split()).endswith(f"held, and idle for five minutes: 2 on {half}")
