"""A stand-in for Prometheus, which says of workers that regroup what the test tells it."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs

from paceline_core.readings import workers

FIELDS = {query: field for field, query in workers.QUERIES.items()}
JOB = {"step": 100, "total_steps": 1e5, "step_seconds": 2, "global_batch": 32, "regroups": 1}
JOB |= {"balanced": 1, "gradient_bytes": 12}


class Answers(BaseHTTPRequestHandler):
    def do_POST(self):
        asked = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
        field = FIELDS.get(asked["query"][0])
        rows = [
            {"metric": {"namespace": namespace, "pod": pod}, "value": [0, str(figures[field])]}
            for (namespace, pod), figures in self.server.said.items()
            if field in figures
        ]
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"data": {"result": rows}}).encode())

    def log_message(self, *arguments):
        pass


class Readings(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Answers)
        self.said = {}
        self.flags = [f"--prometheus-url=http://127.0.0.1:{self.server_port}", "--poll-seconds=0.5"]

    def handle_error(self, request, address):
        """Its clients get killed."""


def of_members(pods, **figures):
    """The first serves the job's series."""
    keys = [(pod["metadata"]["namespace"], pod["metadata"]["name"]) for pod in pods]
    said = {key: {"up": 1, "share": 1 / len(pods), "speed": 16 / len(pods)} for key in keys}
    said[keys[0]] |= JOB | figures
    return said


@contextmanager
def stand_in():
    with Readings() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
