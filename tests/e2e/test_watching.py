"""The other examples on the lab, seen through the command and through every dashboard's queries."""

import json
import math
import re
import time

import pytest
import yaml
from prometheus_client import CollectorRegistry, generate_latest

from lab import images
from lab.paths import CHART, NAMESPACE, ROOT
from lab.shape import STANDARD
from lab.user import CLAIM, User
from paceline_agent.collectors import Collectors
from paceline_agent.collectors.gpu import Gpus
from tests.agent.recorded import SAMPLE, RecordedNvml
from tests.support import eventually

EXAMPLES = {"ctr": (r"test AUC: (\S+)", 0.6), "dynamic-graph": (r"test MAE: (\S+)", 0)}
SERVE = """
import sys, wsgiref.simple_server as server
def app(_, respond):
    respond("200 OK", [("Content-Type", "text/plain")])
    return [sys.argv[1].encode()]
server.make_server("", 8080, app).serve_forever()
"""
# The examples are so short that Prometheus could miss their last steps and their save.
LINGER = "import runpy, time; runpy.run_path('train.py', run_name='__main__'); time.sleep(10)"
RETRYING = """
import os, sys, helper
print(helper.WORD, os.environ["PACELINE_ATTEMPT"], *sys.argv[1:])
sys.exit(os.environ["PACELINE_ATTEMPT"] == "0")
"""


@pytest.fixture
def recorded_gpus(lab):
    """A pod that Prometheus scrapes as it does an agent, and that the scheduler does not heed."""
    registry, home = CollectorRegistry(), User(lab, NAMESPACE)
    registry.register(Collectors({"gpu": Gpus(RecordedNvml(SAMPLE)).collect}))
    container = {
        "name": "gpus",
        "image": images.TARGETS["control-plane"],
        "command": ["python", "-c", SERVE, generate_latest(registry).decode()],
        "ports": [{"name": "metrics", "containerPort": 8080}],
    }
    labels = {"app.kubernetes.io/name": "paceline", "app.kubernetes.io/component": "recording"}
    spec = {"nodeName": "system", "terminationGracePeriodSeconds": 0, "containers": [container]}
    home.create("v1", "Pod", "", metadata={"name": "recording", "labels": labels}, spec=spec)
    yield
    home.kubectl("delete", "pod", "recording")


def paceline(user, command, *words):
    return user.lab.run("paceline", command, f"--namespace={user.namespace}", *words)


def empty_panels(user, since, *names):
    def answers(query, job):
        values = {
            "$namespace": user.namespace,
            "$job": job,
            "$node": ".*",
            "$__rate_interval": "15s",
        }
        query = re.sub(r"\$\w+", lambda match: values[match[0]], query)
        rows = user.lab.ask("query_range", query=query, start=since, end=time.time(), step=2)
        return any(math.isfinite(float(value)) for row in rows for _, value in row["values"])

    boards = [json.loads((CHART / f"dashboards/{name}.json").read_text()) for name in names]
    targets = [
        (p["title"], t["expr"]) for b in boards for p in b["panels"] for t in p.get("targets", ())
    ]
    variables = [v for b in boards for v in b["templating"]["list"] if v["type"] == "query"]
    targets += [
        (v["name"], re.fullmatch(r"label_values\((.*), \w+\)", v["query"])[1]) for v in variables
    ]
    assert len(targets) > 5 * len(names)
    return [title for title, query in targets if not any(answers(query, job) for job in EXAMPLES)]


def test_the_examples_train_and_every_panel_has_something_to_show(user, recorded_gpus, tmp_path):
    since = time.time()
    user.add_claim()
    for name in EXAMPLES:
        job = yaml.safe_load((ROOT / "examples" / name / "job.yaml").read_text())
        job["spec"]["checkpoint"] = {"claimName": CLAIM}
        job["spec"]["template"]["spec"]["containers"][0]["command"] = ["python", "-c", LINGER]
        user.kubectl("apply", "--filename=-", stdin=json.dumps(job))

    def timed_ranks():
        (entry,) = json.loads(paceline(user, "top", "ctr", "-ojson"))
        return len(entry["ranks"]) == 2 and all(rank["compute"] for rank in entry["ranks"])

    eventually(timed_ranks, timeout=240, every=1)
    assert re.search(
        r"Limit: (compute|rank|the gradient|the data)", paceline(user, "explain", "ctr")
    )
    for name, (figure, least) in EXAMPLES.items():
        assert float(re.search(figure, user.logs(user.wait(name, "Succeeded")))[1]) > least
    assert empty_panels(user, since, "cluster", "job", "scheduler") == ["GPU utilisation"]
    paceline(user, "report", "ctr", f"--file={tmp_path}/page.html")
    assert (tmp_path / "page.html").read_text().count("<figure>") == 9


def test_a_submitted_script_is_followed_across_a_restart(user, tmp_path):
    (tmp_path / "My script.py").write_text(RETRYING)
    (tmp_path / "helper.py").write_text('WORD = "héllo"\r\n')
    files = [str(tmp_path / "My script.py"), f"--with={tmp_path}/helper.py"]
    options = ["--workers=2", f"--image={images.TARGETS['train']}", "--follow"]
    _, *lines = paceline(user, "submit", *files, *options, "--", "$(RANK);", "-x").splitlines()
    assert sorted(lines) == [f"[{i}] héllo {n} $(RANK); -x" for i in "01" for n in "01"]


def test_the_doctor_and_the_list_of_nodes_find_all_well(user):
    assert {each["outcome"] for each in json.loads(paceline(user, "doctor", "-ojson"))} == {"ok"}
    assert {line.split()[0] for line in paceline(user, "nodes").splitlines()[1:]} == STANDARD.keys()


def test_where_the_api_server_cannot_serve_prometheus_a_port_forward_does(user, tmp_path):
    home, name = User(user.lab, NAMESPACE), user.namespace
    account = f"--serviceaccount={name}:default"
    home.kubectl("create", "role", name, "--verb=create,get", "--resource=pods/portforward")
    home.kubectl("create", "rolebinding", name, f"--role={name}", account)
    home.kubectl("create", "rolebinding", f"{name}-view", "--clusterrole=view", account)
    config = json.loads(user.kubectl("config", "view", "--raw", "--output=json"))
    config["users"][0]["user"] = {"token": user.kubectl("create", "token", "default").strip()}
    (tmp_path / "config").write_text(json.dumps(config))
    listed = user.lab.run("env", f"KUBECONFIG={tmp_path / 'config'}", "paceline", "nodes", "-ojson")
    assert {node["name"] for node in json.loads(listed) if node["cores"]} == STANDARD.keys()
