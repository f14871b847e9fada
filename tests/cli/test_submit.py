import pytest
from hypothesis import given
from hypothesis import strategies as st

from lab.paths import ROOT
from paceline_cli import local, submit
from paceline_cli.errors import CliError

SCRIPT = ROOT / "examples/digits/train.py"


def trainer_of(*arguments, **options):
    job = submit.manifest([SCRIPT], arguments, submit.SubmitOptions(image="image", **options))
    return job["spec"]["template"]["spec"]["containers"][0]


@given(st.text("$()RANK `;"))
def test_a_users_words_reach_the_script_unchanged(word):
    trainer = trainer_of(word, env=[f"A={word}"])
    sent = trainer["command"][-1], trainer["env"][-1]["value"]
    assert [local.expand(each, {"RANK": "0"}) for each in sent] == [word, word]


def test_several_gpus_get_torchrun():
    assert [trainer_of(gpus=n)["command"][0] for n in (0, 1, 8)] == ["python", "python", "torchrun"]


@pytest.mark.parametrize(
    ("data", "options", "named"),
    [
        (None, {}, "cannot read"),
        (b"", {"env": ["A"]}, "NAME=VALUE"),
        (b"", {"env": ["RANK=1"]}, "RANK"),
        (b"", {"gpu_model": "T4"}, "needs --gpus"),
        (b"", {"memory": "4 GB"}, "memory"),
        (b"", {"time": "90"}, "--time takes a length with its unit"),
        (b"", {"time": "0h"}, "--time takes"),
        (b"", {"name": "My Job"}, "metadata.name"),
        (b"", {"workers": 10_000}, "spec.workers"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_mistake_is_named(tmp_path, data, options, named):
    if data is not None:
        (tmp_path / "train.py").write_bytes(data)
    with pytest.raises(CliError, match=named):
        submit.manifest([tmp_path / "train.py"], [], submit.SubmitOptions(image="image", **options))
