import pytest

from paceline_cli import submit
from paceline_operator.builders import workload
from paceline_operator.model.job import digest
from tests.operator.world import job_of
from tests.support import training_job


def named(trainer, pod=None):
    return workload.name(job_of(training_job("job", 2, trainer, pod)).spec)


def mounted(path, config_map, command=("python", "/code/train.py"), **more):
    trainer = {"command": list(command), "volumeMounts": [{"name": "v", "mountPath": path}]}
    return named(trainer | more, {"volumes": [{"name": "v", "configMap": {"name": config_map}}]})


def test_submitted_scripts_are_told_apart_by_their_text(tmp_path):
    def submitted(text, name):
        (script := tmp_path / "train.py").write_text(text)
        body = submit.manifest([script], [], submit.SubmitOptions(image="image", name=name))
        return workload.name(job_of(body).spec)

    assert submitted("one", "a") == submitted("one", "b") != submitted("two", "a")


@pytest.mark.parametrize(
    "name",
    [
        lambda which: mounted("/code", which),
        lambda which: mounted("/code/", which, ["python", "-m", "train"], workingDir="/code/src"),
        lambda which: named({"command": ["python", "train.py"], "workingDir": f"/{which}"}),
        lambda which: named({"command": ["$(RUN)"], "env": [{"name": "RUN", "value": which}]}),
    ],
)
def test_one_command_that_runs_two_scripts_is_two_workloads(name):
    assert name("one") == name("one") != name("two")


def test_a_script_in_the_image_keeps_the_name_under_which_it_was_learned():
    trainer = job_of(training_job("job", 2, {"command": ["python", "/code/train.py"]}))
    fields = {"image", "command", "args", "resources"}
    released = digest(trainer.spec.template.spec.trainer.model_dump(include=fields))
    assert mounted("/data", "inputs", env=[{"name": "SEED", "value": "1"}]) == released


def spec_of(*command, **more):
    return job_of(training_job("job", 2, {"command": list(command)}, **more)).spec


@pytest.mark.parametrize(
    "start", [["python", "{}.py"], ["torchrun", "-m", "paceline", "{}.py"], ["python", "-m", "{}"]]
)
def test_a_script_is_the_same_whatever_its_arguments(start):
    def script(name, *arguments):
        return workload.script(spec_of(*(word.format(name) for word in start), *arguments))

    assert script("train", "--lr", "1") == script("train", "--lr", "2") != script("other")


def test_a_job_says_that_it_balances_by_its_command_or_by_the_field():
    wrapped = "torchrun", "-m", "paceline", "train.py"
    assert workload.balances(spec_of(*wrapped))
    assert workload.balances(spec_of("python", "train.py", workload={"balances": True}))
    assert not workload.balances(spec_of(*wrapped, workload={"balances": False}))
    assert not workload.balances(spec_of("python", "train.py"))
