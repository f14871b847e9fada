"""Mounts the simulated driver into each new container that sets NVIDIA_VISIBLE_DEVICES.

Like NVIDIA's container toolkit, it wraps runc and edits a container's spec as that is created. So
a container that is older than the driver never gets the library.

Usage: python -m lab.gpus.toolkit DRIVER_FOLDER RUNC_ARGUMENT...
"""

import json
import shlex
import shutil
import sys
from pathlib import Path

from lab.paths import ROOT

_WRAPPER = """\
#!/bin/sh
case " $* " in *" create "*) {edit} "$@" || exit ;; esac
exec {runc} "$@"
"""


def install(wrapper: Path, driver: Path) -> None:
    """`wrapper` is a `runc` that comes before the real one on containerd's path."""
    edit = ["env", "-C", str(ROOT), sys.executable, "-S", "-m", __name__, str(driver)]
    runc = shlex.quote(shutil.which("runc") or "")
    # Renamed into place, since containerd may run it at any moment.
    draft = wrapper.with_suffix(".draft")
    draft.write_text(_WRAPPER.format(edit=shlex.join(edit), runc=runc))
    draft.chmod(0o755)
    draft.replace(wrapper)


def mount_driver(driver: str, bundle: Path) -> None:
    file = bundle / "config.json"
    spec = json.loads(file.read_text())
    environment = dict(entry.split("=", 1) for entry in spec["process"].get("env", ()))
    if environment.get("NVIDIA_VISIBLE_DEVICES", "") not in ("", "void"):
        mount = {"source": driver, "destination": "/usr/local/nvidia", "options": ["rbind", "ro"]}
        spec["mounts"].append({"type": "bind", **mount})
        file.write_text(json.dumps(spec))


if __name__ == "__main__":
    mount_driver(sys.argv[1], Path(sys.argv[sys.argv.index("--bundle") + 1]))
