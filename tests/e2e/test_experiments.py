"""Experiments that follow each other, as a researcher submits them."""

import json
import zipfile

import pytest

from lab import images
from lab.user import CLAIM
from tests.e2e.test_watching import paceline

TRAIN = """
import os, pathlib, sys, time, paceline
paceline.init()
for step in range(1, 7):
    paceline.report(step=step, loss=float(sys.argv[2]) / step)
    time.sleep(1)
folder = pathlib.Path(os.environ["PACELINE_CHECKPOINT_DIR"])
folder.mkdir(exist_ok=True)
(folder / "result").write_text(f"trained with {sys.argv[2]}\\n")
"""
EVALUATE = """
set -e
touch "$PACELINE_AFTER_DIR/result" || echo read-only
cat "$PACELINE_AFTER_DIR/result"
exec torchrun -m extra
"""


@pytest.mark.long
def test_a_sweep_is_ranked_and_a_shell_script_reads_the_best_runs_result(user, tmp_path):
    user.add_claim()
    files = {"train.py": TRAIN, "evaluate.sh": EVALUATE, "r.txt": "extra-1-py3-none-any.whl"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with zipfile.ZipFile(tmp_path / files["r.txt"], "w") as wheel:
        wheel.writestr("extra.py", "print('installed')")
        wheel.writestr(
            "extra-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: extra\nVersion: 1"
        )
        wheel.writestr("extra-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr("extra-1.dist-info/RECORD", "")
    submit = "submit", str(tmp_path), f"--image={images.TARGETS['train']}", f"--checkpoint={CLAIM}"
    paceline(user, *submit, "--entry=train.py", "--name=s", "--sweep=lr=12,6")
    after = "--entry=evaluate.sh", "--requirements=r.txt", "--name=last", "--after=s-1"
    paceline(user, *submit, *after)
    for name in ("s-0", "last"):
        user.wait(name, "Succeeded")
    lines = paceline(user, "logs", "last").splitlines()
    assert {"[0] read-only", "[0] trained with 6"} <= set(lines)
    assert paceline(user, "logs", "last", "--tail=1") == "[0] installed\n"
    ranked = json.loads(paceline(user, "jobs", "--sweep=s", "-ojson"))
    assert [job["metadata"]["name"] for job in ranked] == ["s-1", "s-0"]
    paceline(user, "report", "--sweep=s", f"--file={tmp_path}/page.html")
    assert (tmp_path / "page.html").read_text().count("<polyline") == 2
