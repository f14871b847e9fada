"""Outputs that last and come home, on real kubelets and volumes."""

import re
import shutil

import pytest

from lab import images, jobs
from lab.paths import ROOT, RUN
from lab.user import CLAIM
from tests import manual
from tests.cli.test_project import contents
from tests.e2e.test_watching import paceline
from tests.integration.test_outputs import default_class
from tests.support import eventually

IMAGE = f"--image={images.TARGETS['train']}"
# It goes on from its own file, as a script with a resume of its own does. Each job restarts once.
COUNTING = """
import os, pathlib, sys, time
rank = os.environ["RANK"]
for name in (f"rank-{rank}", "same"):
    with open(name, "a") as file:
        file.write(sys.argv[1] + rank)
print("result", sys.argv[1])
if os.environ["PACELINE_ATTEMPT"] == "0":
    time.sleep(float(sys.argv[2]))
    sys.exit(1)
"""
BEST_AT_STEP_4 = """
import time, transformers
class Slow(transformers.TrainerCallback):
    def on_step_end(self, *_, **__):
        time.sleep(1)
data = read_windows("data/sample text.txt")
arguments = TrainingArguments(
    "output", learning_rate=0.003, max_steps=24, use_cpu=True, disable_tqdm=True, logging_steps=4,
    per_device_train_batch_size=2,
    eval_strategy="steps", eval_steps=4, save_steps=4, load_best_model_at_end=True,
    metric_for_best_model="score")
trainer = Trainer(
    tiny_llama(), arguments, train_dataset=data, eval_dataset=data[:4], callbacks=[Slow()],
    compute_metrics=lambda _: {"score": -trainer.state.global_step})
trainer.train()
trainer.save_model("final-model")
"""


@pytest.fixture
def counting(tmp_path):
    (tmp_path / "count.py").write_text(COUNTING)
    return "submit", str(tmp_path / "count.py"), IMAGE, "--name=job"


def downloaded(user, folder, *words):
    paceline(user, "download", "job", str(folder), *words)
    return contents(folder)


def test_outputs_outlive_a_restart_and_logs_a_drain_and_both_go_with_the_job(
    user, counting, tmp_path
):
    paceline(user, *counting, "--", "a", "0")
    (worker,) = jobs.workers(user.wait("job", "Succeeded"))
    eventually(
        lambda: user.get("configmaps", "-lpaceline.dev/logs,paceline.dev/attempt=1")["items"]
    )
    try:
        ours = "--pod-selector=paceline.dev/job=job", "--delete-emptydir-data"
        user.kubectl("drain", worker["node"], *ours)
    finally:
        user.kubectl("uncordon", worker["node"])
    assert not user.get("pods")["items"] and paceline(user, "logs", "job") == "[0] result a\n"
    assert downloaded(user, tmp_path / "home") == {"rank-0": b"a0a0", "same": b"a0a0"}
    (claim,) = user.get("persistentvolumeclaims")["items"]
    folder = RUN / "shared/.volumes" / claim["spec"]["volumeName"]
    assert folder.exists()
    paceline(user, "delete", "job", "--yes")
    eventually(lambda: not folder.exists())


@pytest.mark.long
def test_a_name_that_is_used_again_takes_up_and_destroys_nothing(user, counting, tmp_path):
    claim = user.add_claim()
    for word in "ab":
        said = paceline(user, *counting, f"--checkpoint={CLAIM}", "--follow", "--", word, "0")
        assert f"result {word}" in said
        assert downloaded(user, tmp_path / word)["rank-0"].decode() == f"{word}0" * 2
        assert f"The claim {CLAIM} keeps job-" in paceline(user, "delete", "job")
    assert sorted(file.read_text() for file in claim.glob("job-*/rank-0")) == ["a0a0", "b0b0"]


@pytest.mark.long
def test_on_local_disks_every_workers_files_come_home(user, counting, tmp_path):
    with default_class(user.kubectl, "local"):
        paceline(user, *counting, "--workers=2", "--", "a", "10")
        user.wait("job", "Succeeded")
    files = downloaded(user, tmp_path / "all")
    latest = {"rank-0": b"a0", "rank-1": b"a1", "same": b"a0"}
    assert files == latest | {f"paceline-attempt-0/{name}": data for name, data in latest.items()}
    assert downloaded(user, tmp_path / "one", "--worker=1")["same"] == b"a1"


@pytest.fixture
def project(tmp_path):
    folder = shutil.copytree(ROOT / "examples/project", tmp_path / "project")
    start = (folder / "train.py").read_text().partition("arguments = ")[0]
    (folder / "train.py").write_text(start + BEST_AT_STEP_4)
    return folder


def await_step_8(user, name):
    eventually(lambda: re.search(r"'eval_score': '?-8", paceline(user, "logs", name)), 600, 2)


@pytest.mark.long
def test_by_the_readme_a_suspended_project_comes_home_as_if_undisturbed(user, project, tmp_path):
    def run(line, name):
        line = re.sub(r"\blm\b", name, line).replace(" results", f" {name}")
        stand_ins = {"examples/project": project, "$HF_TOKEN": "token"}
        stand_ins["$REGISTRY/paceline-train:0.1.0"] = images.TARGETS["train"]
        lab, line = user.lab, f"{line} --namespace {user.namespace}"
        return manual.run(line, tmp_path, stand_ins, lab.environment, lab.backend.command)

    def readme(start):
        return next(line for line in manual.commands("lab") if line.startswith(start))

    run(readme("kubectl create secret"), "")
    for name in ("moved", "calm"):
        run(readme("paceline submit"), name)
    await_step_8(user, "moved")
    run(readme("paceline suspend"), "moved")
    eventually(lambda: not user.get("pods", "-lpaceline.dev/job=moved")["items"], 120, 1)
    run(readme("paceline resume"), "moved")
    for name in ("calm", "moved"):
        user.wait(name, "Succeeded")
        assert f"paceline download {name} FOLDER" in run(readme("paceline logs"), name)
        run(readme("paceline download"), name)
    status = user.get("trainingjob", "moved")["status"]
    stopped = next(each for each in status["history"] if each["reason"] == "Suspended")
    assert 8 <= stopped["savedStep"] < 24 and stopped["stepsLost"] == 0
    assert not status.get("failures")

    from safetensors.torch import load_file
    from torch.testing import assert_close

    calm, moved, best = (
        load_file(tmp_path / folder / "model.safetensors")
        for folder in ("calm/final-model", "moved/final-model", "calm/output/checkpoint-4")
    )
    assert_close(moved, calm, rtol=0, atol=1e-4)
    assert_close(calm, best, rtol=0, atol=0)


@pytest.mark.long
def test_a_job_that_discards_its_outputs_claims_no_save(user, project):
    paceline(user, "submit", str(project), IMAGE, "--name=job", "--workers=1", "--discard-outputs")
    await_step_8(user, "job")
    paceline(user, "suspend", "job")
    eventually(lambda: not user.get("pods")["items"], 120, 1)
    said = eventually(
        lambda: re.search(r"back to step (\d+) with (\d+)", paceline(user, "explain", "job"))
    )
    assert said[1] == "0" and int(said[2]) >= 8
