import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from lab.paths import ROOT
from paceline_cli import documents, jobfile, local
from paceline_cli.errors import CliError
from tests.support import training_job

PACELINE = Path(sys.executable).with_name("paceline")
EXAMPLE = (ROOT / "examples/digits/job.yaml").read_text()


def write(folder, script, *arguments, trainer=None, **spec):
    (folder / "train.py").write_text(script)
    trainer = {"args": list(arguments)} | (trainer or {})
    (folder / "job.yaml").write_text(yaml.safe_dump(training_job(trainer=trainer, **spec)))
    return folder / "job.yaml"


def run(file):
    return subprocess.run([PACELINE, "run", file], capture_output=True, text=True, timeout=120)


def test_each_worker_gets_its_rank_and_its_words_unchanged(tmp_path):
    script = "import os, sys; print(os.environ['RANK'], os.environ['WORLD_SIZE'], *sys.argv[1:])"
    env = [{"name": "OUT", "value": "run-$(RANK)"}]
    done = run(
        write(tmp_path, script, "$(OUT)", "$$(OUT)", "$(NONE); `id` *", trainer={"env": env})
    )
    assert done.returncode == 0 and done.stderr == "job succeeded\n"
    assert sorted(done.stdout.splitlines()) == [
        f"[{i}] {i} 2 run-{i} $(OUT) $(NONE); `id` *" for i in "01"
    ]


def test_a_failure_stops_the_others_and_is_named(tmp_path):
    script = "import os, time; os.environ['RANK'] == '1' and exit(3); time.sleep(600)"
    done = run(write(tmp_path, script))
    assert done.returncode == 3 and "worker 1 exited with code 3" in done.stderr


def test_a_signal_reaches_every_worker_and_they_may_save(tmp_path):
    script = """
import signal, time
signal.signal(signal.SIGTERM, lambda *_: exit(print("saved")))
print("ready")
time.sleep(600)
"""
    with subprocess.Popen(
        [PACELINE, "run", write(tmp_path, script)], stdout=subprocess.PIPE, text=True
    ) as process:
        assert all("ready" in process.stdout.readline() for _ in range(2))
        process.send_signal(signal.SIGINT)
        assert process.stdout.read().count("saved") == 2
    assert process.returncode == 130


def test_the_deadline_ends_even_a_worker_that_ignores_the_signal(tmp_path):
    script = "import signal, time; signal.signal(signal.SIGTERM, signal.SIG_IGN); time.sleep(600)"
    limits = {
        "runPolicy": {"activeDeadlineSeconds": 1},
        "pod": {"terminationGracePeriodSeconds": 1},
    }
    done = run(write(tmp_path, script, **limits))
    assert done.returncode == 1 and "activeDeadlineSeconds" in done.stderr


@pytest.mark.parametrize(
    ("trainer", "named"),
    [
        ({"command": ["no-such-program"]}, "no-such-program"),
        ({"command": None}, "needs a `command`"),
        (
            {"env": [{"name": "SOME_TOKEN", "valueFrom": {"secretKeyRef": {}}}]},
            "export it here first",
        ),
    ],
)
def test_what_cannot_run_locally_is_said_without_a_traceback(tmp_path, trainer, named):
    done = run(write(tmp_path, "", trainer=trainer))
    assert done.returncode == 2 and named in done.stderr and "Traceback" not in done.stderr


def test_workers_divide_the_gpus_and_share_a_checkpoint_folder(tmp_path):
    gpus = {"resources": {"limits": {"nvidia.com/gpu": 2}}}
    job = jobfile.load(write(tmp_path, "", trainer=gpus, checkpoint={"claimName": "saves"}))
    launches = local.plan(job, {"CUDA_VISIBLE_DEVICES": "4,5,6,7"}, 1, tmp_path)
    assert [each.environment["CUDA_VISIBLE_DEVICES"] for each in launches] == ["4,5", "6,7"]
    assert {each.environment["PACELINE_CHECKPOINT_DIR"] for each in launches} == {
        str(tmp_path / "saves/job")
    }


def test_the_same_command_again_is_the_same_job_and_another_is_not(tmp_path):
    def uid(rate):
        job = jobfile.load(write(tmp_path, "", trainer={"args": [rate]}))
        return local.plan(job, {}, 1, tmp_path)[0].environment["PACELINE_JOB_UID"]

    assert uid("0.1") == uid("0.1") != uid("0.2")


AS_SAVED = {
    "CRLF and a byte-order mark": EXAMPLE.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16": EXAMPLE.encode("utf-16"),
    "other documents": f"---\nkind: ConfigMap\n---\n{EXAMPLE}\n---\n".encode(),
    "JSON with tabs": json.dumps(yaml.safe_load(EXAMPLE), indent="\t").encode(),
    "a list from kubectl": json.dumps(
        {"kind": "List", "items": [yaml.safe_load(EXAMPLE)]}
    ).encode(),
    "a quoted number": EXAMPLE.replace("workers: 3", 'workers: "3"').encode(),
    "an anchor": EXAMPLE.replace("name: digits\n", "name: &n digits\n")
    .replace(": digits}", ": *n}")
    .encode(),
}


@pytest.mark.parametrize("form", AS_SAVED)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, form):
    (tmp_path / "job").write_bytes(AS_SAVED[form])
    assert jobfile.load(tmp_path / "job") == jobfile.load(ROOT / "examples/digits/job.yaml")


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{i}: &a{i} [*a{i - 1}, *a{i - 1}]\n" for i in range(1, 40))


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("", "one object with `kind: TrainingJob`; its kinds are: none"),
        (f"{EXAMPLE}---\n{EXAMPLE}", "are: 'TrainingJob', 'TrainingJob'"),
        (EXAMPLE.replace("  workers", "\tworkers"), "line 8"),
        (
            EXAMPLE.replace("workers: 3", "workers: 0"),
            "line 8: spec.workers: Input should be greater",
        ),
        (EXAMPLE.replace("workers: 3", "workers: yes"), "spec.workers"),
        (
            EXAMPLE.replace("stepSeconds", "step_seconds"),
            "spec.workload.step_seconds: unknown field",
        ),
        (EXAMPLE.replace("500m", "half"), "containers[0].resources.requests.cpu: 'half' is not"),
        (EXAMPLE.replace("v1alpha1", "v1"), "line 3: apiVersion must be"),
        (EXAMPLE.replace("name: digits\n", "name: ../up\n"), "metadata.name"),
        (EXAMPLE.partition("spec:")[0], "spec:"),
        (EXAMPLE + BOMB, "anchors expand"),
        ("[" * 100_000, "not valid YAML"),
        (" " * (documents.MAX_BYTES + 1), "larger than 3 MiB"),
    ],
    ids=lambda value: value[:30],
)
def test_a_mistake_is_named(tmp_path, text, named):
    (tmp_path / "job").write_text(text)
    with pytest.raises(CliError) as error:
        jobfile.load(tmp_path / "job")
    assert named in str(error.value)


def test_the_command_loads_no_part_that_it_does_not_need():
    heavy = {"torch", "kopf", "kubernetes", "numpy"}
    script = f"import sys, paceline_cli.main; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
