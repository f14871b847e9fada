"""The manual's shell commands and YAML, and the tier of tests that runs each command."""

import os
import pty
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from lab.paths import BIN, ROOT

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
TEXT = "\n".join(page.read_text() for page in PAGES)
TIERS = {
    "local": r"paceline run examples/ctr|python |torchrun |mpiexec |PACELINE_ALLREDUCE=",
    "plane": r"helm |paceline (convert|submit (train|\.)|jobs|(suspend|resume) tune|cancel|rerun)",
    "lab": r"paceline (doctor|submit examples|(top|explain|logs|report) lm)"
    r"|paceline (suspend|resume|download) lm|kubectl (create (secret|-f)|wait|logs)",
    "week": r"paceline (shell|(explain|logs) slow|quota|nodes|usage|report --cluster)"
    r"|paceline (download (?!lm)|delete)"
    r"|kubectl (create (cluster)?rolebinding|cordon|drain|uncordon)",
    # test_install.py installs the package and runs that job. The lab builds the same two images.
    "elsewhere": r"pip install|paceline run examples/digits|docker |REGISTRY=",
    # These are the tests and the lab itself, or need a Grafana.
    "nowhere": r"make |lab/exec|kubectl port-forward",
}


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", TEXT, re.DOTALL)


def commands(tier=None):
    """In the manual's order, without their comments."""
    lines = re.sub(r"\\\n\s*", "", "".join(blocks("sh"))).splitlines()
    found = [re.sub(r"\s+#.*", "", line) for line in lines]
    return [line for line in found if re.match(TIERS[tier], line)] if tier else found


def run(command, folder, stand_ins, env=None, wrap=list):
    """In a shell on a terminal, as a reader would. Return what it printed."""
    for written, real in stand_ins.items():
        command = command.replace(written, str(real))
    for name in ("bench", "charts", "examples"):
        with suppress(FileExistsError):
            (folder / name).symlink_to(ROOT / name)
    env = os.environ | {"TERM": "xterm", "COLUMNS": "120"} | (env or {})
    env["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), str(BIN), env["PATH"]])
    screen, terminal = pty.openpty()
    shell = wrap(["timeout", "280", "bash", "-o", "pipefail", "-c", command])
    streams = {"stdin": subprocess.DEVNULL, "stdout": terminal, "stderr": terminal}
    with subprocess.Popen(shell, cwd=folder, env=env, **streams) as process:
        os.close(terminal)
        printed = b""
        with os.fdopen(screen, "rb", buffering=0) as reader, suppress(OSError):
            while chunk := reader.read(1 << 16):
                printed += chunk
    assert process.returncode == 0, f"{command}\n{printed.decode()}"
    return printed.decode()
