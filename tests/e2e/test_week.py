"""A week in a lab, as a user with only the chart's roles, and as its administrator."""

import json
import os
import pty
import re
import select
import subprocess
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

from lab import images, jobs
from lab.paths import CHART, NAMESPACE
from lab.user import User
from paceline_core.api import API_VERSION
from tests import manual
from tests.cli.test_pages import opened
from tests.e2e.test_gpus import apply, simulation  # noqa: F401
from tests.support import eventually, free_port

TRAIN = """
import json, pathlib, sys, paceline
accuracy = 1 - abs(float(sys.argv[2]) - 2) / 10
paceline.report(step=1, loss=0.5, metrics={"accuracy": accuracy})
folder = pathlib.Path("model")
folder.mkdir(parents=True)
(folder / "result.json").write_text(json.dumps(accuracy))
(folder / "weights").write_bytes(bytes(range(256)) * 40_000)
print("trained with", sys.argv[2])
"""
STARVED = """
import time, torch, paceline
class Files(torch.utils.data.Dataset):
    def __len__(self): return 10**5
    def __getitem__(self, index): time.sleep(0.05); return torch.ones(8)
paceline.init()
model, loader = paceline.prepare(torch.nn.Linear(8, 1), torch.utils.data.DataLoader(Files(), 32))
for batch in loader:
    model(batch).mean().backward()
"""
# It starts late, so the first connections are refused, as Jupyter's are.
SERVE = "sleep 3; timeout 12 python -m http.server --bind 127.0.0.1 {} || true"
FETCH = """
import sys, time, urllib.request as web
for _ in range(600):
    try: sys.exit(print(web.build_opener(web.ProxyHandler({})).open(sys.argv[1]).read().decode()))
    except OSError: time.sleep(0.2)
"""


@dataclass
class Student:
    admin: User
    folder: Path
    env: dict

    def run(self, command, **stand_ins):
        """One line, in the project's folder."""
        wrap = self.admin.lab.backend.command
        return manual.run(command, self.folder, stand_ins, self.env, wrap).replace("\r", "")

    def json(self, command):
        return json.loads(self.run(f"{command} -ojson 2>/dev/null"))

    @contextmanager
    def terminal(self, *words):
        """Gives the process, and a function that types and then awaits some text."""
        screen, own = pty.openpty()
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), own)
        argv, seen = self.admin.lab.backend.command(["paceline", *words]), bytearray()

        def type_and_await(typed, text):
            os.write(screen, typed.encode())
            while text.encode() not in seen:
                assert select.select([screen], [], [], 120)[0], seen.decode()
                seen.extend(os.read(screen, 4096))

        with subprocess.Popen(argv, cwd=self.folder, env=os.environ | self.env, **streams) as shell:
            try:
                yield shell, type_and_await
            finally:
                shell.terminate()
                os.close(own)
                os.close(screen)


def of_manual(start):
    found = [line for line in manual.commands("week") if line.startswith(start)]
    assert found
    return found


@pytest.fixture
def student(lab, user, tmp_path):
    name, config = user.namespace, json.loads(user.kubectl("config", "view", "--raw", "-ojson"))
    account = f"--user system:serviceaccount:{name}:default"
    for line in of_manual("kubectl create"):
        line = line.replace("--user student", account).replace("student", name)
        lab.run(*line.replace("vision", name).split())
    config["users"][0]["user"] = {"token": user.kubectl("create", "token", "default").strip()}
    config["contexts"][0]["context"]["namespace"] = name
    (tmp_path / "config").write_text(json.dumps(config))
    (folder := tmp_path / "project").mkdir()
    files = {
        "paceline.toml": f'image = "{images.TARGETS["train"]}"',
        ".gitignore": "bench\ncharts\nexamples\nresults\n",
        "train.py": TRAIN,
        "starved.py": STARVED,
        "evaluate.sh": 'cat "$PACELINE_AFTER_DIR/model/result.json"',
    }
    for file, text in files.items():
        (folder / file).write_text(text)
    yield Student(user, folder, lab.environment | {"KUBECONFIG": str(tmp_path / "config")})
    lab.run("kubectl", "delete", "clusterrolebinding", f"{name}-nodes")


def test_a_shell_has_the_project_and_a_download_has_what_a_job_wrote(student):
    with student.terminal("shell") as (shell, type_and_await):
        type_and_await("", "ends when you leave it")
        type_and_await("test -t 0 && echo $((6 * 7)) *.sh\n", "42 evaluate.sh")
        type_and_await("exit 3\n", "")
        assert shell.wait(60) == 3
    assert not student.admin.get("trainingjobs")["items"]
    (student.folder / "write.sh").write_text("seq 999999 > n")
    assert "paceline download w" in student.run("paceline submit . --entry write.sh --name w -f")
    student.run("paceline download w results")
    assert (student.folder / "results/n").read_text().split() == [*map(str, range(1, 10**6))]
    eventually(lambda: len(student.admin.get("pods")["items"]) == 1, every=1)


@pytest.mark.long
def test_a_shell_ends_once_it_is_idle_and_not_while_it_works(student):
    with student.terminal("shell", "--idle=15s", "--empty") as (shell, type_and_await):
        type_and_await("", "ends when you leave it")
        type_and_await("timeout 30 sh -c 'while :; do :; done'; echo $((6 * 7))x\n", "42x")
        type_and_await("", "it was idle")
        assert shell.wait(60)


def through_a_port(student, line):
    remote, local = re.search(r"--port (\d+)", line)[1], free_port()
    line = re.sub(r"--port .*", f"--port {local}:{remote} -c '{SERVE.format(remote)}'", line)
    (student.folder.parent / "fetch.py").write_text(FETCH)
    return student.run(f"{line} & python ../fetch.py http://127.0.0.1:{local}/train.py; wait $!")


@pytest.mark.long
@pytest.mark.usefixtures("simulation")
def test_a_users_week(lab, student, tmp_path):
    admin, folder = student.admin, student.folder
    spec = {"namespaces": [admin.namespace], "guaranteed": [{"model": "H100", "count": 1}]}
    admin.create(API_VERSION, "TeamQuota", "lab-team", spec=spec)
    try:
        plain, jupyter = of_manual("paceline shell --gpus")
        assert "Placed on: far" in student.run(plain)  # which has the T4s
        assert "accuracy" in through_a_port(student, jupyter)

        student.run("paceline submit . --entry train.py --gpus 1 --name search --sweep lr=1,2,5")
        for number in range(3):
            admin.wait(f"search-{number}", "Succeeded")
        ranked = student.json("paceline jobs --sweep search --highest accuracy")
        assert [job["metadata"]["name"] for job in ranked] == ["search-1", "search-0", "search-2"]
        after = "--entry evaluate.sh --after search-1 --gpus 1 --gpu-model A100 --name last -f"
        assert "[0] 1.0" in student.run(f"paceline submit . {after}")
        assert jobs.workers(admin.get("trainingjob", "last"))[0]["node"] == "fast"

        for line in of_manual("paceline download"):
            student.run(line)
        assert (folder / "results/model/weights").read_bytes() == bytes(range(256)) * 40_000
        assert [f.read_text() for f in sorted(folder.glob("results/*/model/*"))] == [
            "0.9",
            "1.0",
            "0.7",
        ]
        assert "So are its outputs" in student.run(*of_manual("paceline delete"))
        student.run("paceline report --sweep search --highest accuracy")
        page = opened((folder / "search.html").read_text(), tmp_path / "browser")
        assert re.search(r"Highest accuracy\s+search-1, with 1: lr=2", page["text"])

        assert "Guaranteed: 1 H100" in student.run(*of_manual("paceline quota"))
        assert "warning" not in student.run(*of_manual("paceline nodes"))
        far = next(node for node in student.json("paceline nodes") if node["name"] == "far")
        assert far["cores"] and far["link"] and far["free_gpus"]
        used = eventually(lambda: student.json("paceline usage --by team,user"), every=2)
        assert [(each["team"], each["user"].rpartition(":")[2]) for each in used] == [
            ("lab-team", "default")
        ]
    finally:
        admin.kubectl("delete", "teamquota", "lab-team")


@pytest.mark.long
@pytest.mark.usefixtures("simulation")
def test_the_manuals_python_client_fetches_the_best_run(student):
    (example,) = (each for each in manual.blocks("python") if "Client(" in each)
    (student.folder.parent / "use.py").write_text(
        example.replace("vision", student.admin.namespace)
    )
    assert "'accuracy': 0.8003, 'loss': 0.5} trained with 0.003" in student.run("python ../use.py")
    assert json.loads((student.folder / "best/model/result.json").read_text()) == pytest.approx(
        0.8003
    )


@pytest.mark.long
def test_a_job_that_waits_for_data_is_explained_entered_and_drained(lab, student):
    admin = student.admin
    student.run("paceline submit . --entry starved.py --name slow --workers 2")
    admin.wait("slow", "Running")

    def starves(ranks):
        return len(ranks) == 2 and all((r["loading"] or 0) > (r["compute"] or 1) for r in ranks)

    eventually(lambda: starves(student.json("paceline top slow")[0]["ranks"]), 180, every=2)
    assert "Limit: the data" in student.run(*of_manual("paceline explain"))
    through_prometheus = ("paceline", "explain", "slow", f"--namespace={admin.namespace}")
    eventually(lambda: "Limit: the data" in lab.run(*through_prometheus), every=2)
    student.run(*of_manual("paceline logs"))
    enter, tensorboard = of_manual("paceline shell slow")
    assert student.run(f"{enter} -c 'echo $RANK'") == "1\n"
    assert "accuracy" in through_a_port(student, tensorboard)
    assert "has written nothing" in student.run("paceline download slow --list")

    node = jobs.workers(admin.get("trainingjob", "slow"))[0]["node"]
    cordon, drain, uncordon = (
        of_manual(f"kubectl {verb}")[0].replace("NODE", node).split()
        for verb in ("cordon", "drain", "uncordon")
    )
    try:
        lab.run(*cordon)
        assert "cordoned" in student.run("paceline nodes")
        lab.run(*drain)
        eventually(lambda: admin.get("trainingjob", "slow")["status"]["attempt"]["number"], every=1)
        job = admin.wait("slow", "Running")
    finally:
        lab.run(*uncordon)
    assert node not in [each["node"] for each in jobs.workers(job)]
    assert not job["status"].get("failures")


@pytest.mark.long
def test_the_clusters_report_is_the_same_after_an_upgrade(lab, simulation, user, tmp_path):  # noqa: F811
    def hours():
        words = "usage", "--by=job,model", "-ojson", f"--namespace={user.namespace}"
        return {line["job"]: line for line in json.loads(lab.run("paceline", *words))}

    on_fast = {"nodeSelector": {"kubernetes.io/hostname": "fast"}}
    working = simulation.node("fast").driver.gpus[0]
    working.write(utilization_percent=50)
    try:
        first = apply(user, ["sleep", "25"], 2, on_fast)
        user.wait(first, "Running")
        second = apply(user, ["sleep", "5"], 2, on_fast)
        utilisation = f'paceline_scheduler_job_gpu_utilization_ratio{{training_job="{first}"}}'
        eventually(lambda: [value for _, value in lab.query(utilisation)] == [0.25], every=1)
        user.wait(second, "Succeeded")
    finally:
        working.write(utilization_percent=0)
    before = eventually(lambda: (found := hours()).get(second, {}).get("device_hours") and found)
    assert before[first]["idle_hours"] == pytest.approx(
        0.75 * before[first]["device_hours"], rel=0.2
    )
    assert before[second]["waited_hours"] > 0

    home = f"--namespace={NAMESPACE}"
    changes = "--set=prometheus.retention=90d", "--set=scheduler.restartSeconds=61"
    lab.run(
        "helm", "upgrade", "paceline", CHART, home, "--reset-then-reuse-values", "--wait", *changes
    )
    assert hours()[first] == before[first]
    for line in (*of_manual("paceline usage"), *of_manual("paceline report")):
        manual.run(line, tmp_path, {}, lab.environment, lab.backend.command)
    text = opened((tmp_path / "cluster.html").read_text(), tmp_path / "browser")["text"]
    assert f"{user.namespace}\t{first}\t-\t{before[first]['device_hours']:.2f}" in text
    lab.install_paceline(gpus=simulation)
