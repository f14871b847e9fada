"""Each script under each launcher, with the environment that the operator sets."""

import json
import os
import re
import subprocess

import pytest

from lab import jobs, mpi
from paceline_cli import jobfile, local
from tests.cli.test_run import PACELINE
from tests.support import skip_tier
from tests.unmodified import SCRIPTS

LAUNCHERS = {
    "python": ["python"],
    "torchrun": ["torchrun"],
    "accelerate": ["accelerate", "launch", "--cpu"],
}
WORDS = {
    "ddp": ["plain.py", "ddp"],
    "fsdp2": ["plain.py", "fsdp2"],
    "huggingface": ["huggingface.py", "out", "2"],
    "lightning": ["lit.py", "$(WORLD_SIZE)"],
}
QUICK = [("fsdp2", "accelerate"), ("huggingface", "python"), ("lightning", "torchrun")]
CASES = [
    pytest.param(script, launcher, marks=[] if (script, launcher) in QUICK else [pytest.mark.long])
    for script in WORDS
    for launcher in LAUNCHERS
]


def job_file(folder, command, **spec):
    file = folder / "job.json"
    file.write_text(json.dumps(jobs.manifest(trainer={"command": command}, **spec)))
    return file


def assert_one_model_on_two_ranks(folder, start, script, env=None, **spec):
    file, *arguments = WORDS[script]
    job = job_file(folder, [*start, str(SCRIPTS / file), *arguments], **spec)
    done = subprocess.run(
        [PACELINE, "run", job], capture_output=True, text=True, env=os.environ | (env or {})
    )
    assert done.returncode == 0, done.stdout + done.stderr
    results = [json.loads(text) for text in re.findall(r"RESULT (.*)", done.stdout)]
    assert sorted((each["rank"], each["size"]) for each in results) == [(0, 2), (1, 2)]
    assert results[0]["weights"] == results[1]["weights"]


@pytest.mark.parametrize(("script", "launcher"), CASES)
def test_two_workers_train_one_model(tmp_path, script, launcher):
    # Lightning loads mpi4py if it is installed, which then needs a library.
    assert_one_model_on_two_ranks(tmp_path, LAUNCHERS[launcher], script, mpi.MPICH.env)


@pytest.fixture(params=mpi.LIBRARIES, ids=lambda each: each.name)
def library(request):
    if not request.param.installed:
        skip_tier(f"{request.param.name} is missing; `make setup` installs it")
    return request.param


def test_a_script_that_knows_no_mpi_runs_under_it(tmp_path, library):
    assert_one_model_on_two_ranks(tmp_path, ["python"], "ddp", library.env, launcher="mpi")


@pytest.mark.parametrize(("end", "code"), [("exit 3", 3), ("kill -9 $$$$", 137)])
def test_a_rank_that_fails_before_it_joins_mpi_ends_the_job(tmp_path, library, end, code):
    command = ["sh", "-c", f'[ "$RANK" = 0 ] && exec sleep 100; {end}']
    job = job_file(tmp_path, command, launcher="mpi")
    done = subprocess.run([PACELINE, "run", job], env=os.environ | library.env, timeout=60)
    assert done.returncode == code


def test_accelerate_reads_the_gangs_shape_and_the_users_words_stay_words(tmp_path):
    from accelerate.commands.launch import launch_command_parser

    echo = tmp_path / "accelerate"
    echo.write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    echo.chmod(0o755)
    command = [str(echo), "launch", "--main_process_port=7", "train.py", "`id`; $HOME *"]
    job = jobfile.load(job_file(tmp_path, command, workers=3, processesPerWorker=8))
    launch = local.plan(job, {}, 1234, tmp_path)[2]
    words = subprocess.check_output(launch.argv, env=launch.environment, text=True).splitlines()
    read = launch_command_parser().parse_args(words[1:])
    assert (read.num_machines, read.machine_rank, read.num_processes) == (3, 2, 24)
    assert (read.main_process_ip, read.main_process_port) == ("127.0.0.1", 7)
    assert read.training_script_args == command[-1:]
