"""Builds the project's Dockerfile, and the third-party images, without a registry."""

import ast
import hashlib
import json
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from lab.paths import BIN, IMAGES, ROOT
from lab.programs import KUBERNETES_VERSION
from lab.shell import LabError, run, step, succeeds

TARGETS = {"control-plane": "localhost/paceline:dev", "train": "localhost/paceline-train:dev"}
PAUSE = "localhost/pause:lab"
KUBE_SCHEDULER = f"localhost/kube-scheduler:v{KUBERNETES_VERSION}"
PROMETHEUS = "localhost/prometheus:lab"
THIRD_PARTY = [PAUSE, KUBE_SCHEDULER, PROMETHEUS]
# Built once for each name, so the number goes up when `_bootstrap` changes.
_BASE = "localhost/python:lab-2"
# In a mount namespace of its own, so that no crash leaves a mount below `build/`.
BUILDAH = [
    "unshare",
    "--mount",
    "buildah",
    f"--root={IMAGES}/buildah",
    f"--runroot={IMAGES}/buildah.run",
]


def sources() -> list[Path]:
    """The files that `.dockerignore` lets into a build."""
    lines = (ROOT / ".dockerignore").read_text().splitlines()
    tops = [ROOT / line[1:] for line in lines if line.startswith("!")]
    files = (path for top in tops for path in (top, *top.rglob("*")) if path.is_file())
    return sorted(path for path in files if "__pycache__" not in path.parts)


def fingerprint() -> str:
    """Changes when anything that goes into an image does."""
    digest = hashlib.sha256()
    for path in [ROOT / "Dockerfile", Path(__file__), *sources()]:
        digest.update(bytes(path) + b"\0" + path.read_bytes())
    return digest.hexdigest()


def identity(image: str) -> str:
    return _buildah("images", "--quiet", "--no-trunc", image).strip()


def _buildah(*arguments: str | Path) -> str:
    return run(*BUILDAH, *arguments)


def build_base() -> None:
    """A stand-in for the official Python image, from the mirror that apt is set to."""
    if succeeds(*BUILDAH, "inspect", "--type=image", _BASE):
        return
    with step("building the base image"), _folder() as context:
        run(*_bootstrap(context / "root.tar"))
        path = "ENV PATH=/usr/local/bin:/usr/sbin:/usr/bin"
        _build(_BASE, context, "FROM scratch", "ADD root.tar /", path)


def build_third_party() -> None:
    """Each is one program, at the path that it has in its official image."""
    for image, base, program, entrypoint in [
        (PAUSE, "scratch", Path(shutil.which("catatonit") or ""), ["/pause", "-P"]),
        (KUBE_SCHEDULER, _BASE, BIN / "kube-scheduler", ["/usr/local/bin/kube-scheduler"]),
        (PROMETHEUS, "scratch", BIN / "prometheus", ["/bin/prometheus"]),
    ]:
        if not succeeds(*BUILDAH, "inspect", "--type=image", image):
            with _folder() as context:
                shutil.copy(program, context / "program")
                copy, run_it = (
                    f"COPY program {entrypoint[0]}",
                    f"ENTRYPOINT {json.dumps(entrypoint)}",
                )
                _build(image, context, f"FROM {base}", copy, run_it)


def build_target(target: str) -> None:
    with step(f"building the {target} image"), _folder() as context:
        # buildah reads .dockerignore only after walking everything, `build/` included.
        for source in sources():
            copy = context / source.relative_to(ROOT)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, copy)
        _buildah(
            *["build", "--layers", "--pull-never", "--isolation=chroot"],
            *[*_pip_mounts(), _apt_mount()],
            *[f"--build-arg=BASE={_BASE}", f"--target={target}", f"--tag={TARGETS[target]}"],
            f"--file={ROOT / 'Dockerfile'}",
            context,
        )


def run_in_base(script: str, folder: Path) -> None:
    container = _buildah("from", "--pull-never", _BASE).strip()
    try:
        mounts = [*_pip_mounts(), f"--volume={folder}:/out"]
        _buildah("run", "--isolation=chroot", *mounts, container, "--", "sh", "-ec", script)
    finally:
        _buildah("rm", container)


@contextmanager
def _folder() -> Iterator[Path]:
    IMAGES.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=IMAGES) as folder:
        yield Path(folder)


def _build(image: str, context: Path, *instructions: str) -> None:
    (context / "Dockerfile").write_text("\n".join(instructions))
    _buildah("build", "--pull-never", "--isolation=chroot", f"--tag={image}", context)


def _bootstrap(archive: Path) -> list[str | Path]:
    columns = "$(ORIGIN) $(RELEASE) $(REPO_URI)"
    rows = [row.split() for row in run("apt-get", "indextargets", "--format", columns).split("\n")]
    official = [r for r in rows if len(r) == 3 and r[0] in ("Debian", "Ubuntu") and "-" not in r[1]]
    if not official:
        raise LabError("apt knows no Debian or Ubuntu mirror; run `apt-get update`")
    origin, release, mirror = official[0]
    return [
        *["unshare", "--mount", "mmdebstrap", "--variant=apt"],
        "--components=main,universe" if origin == "Ubuntu" else "--components=main",
        "--include=python3,python3-pip,python-is-python3,ca-certificates,passwd,libstdc++6",
        *[f"--aptopt={line}" for line in _apt_settings()],
        *[f"--dpkgopt=path-exclude=/usr/share/{unread}/*" for unread in ("doc", "man", "locale")],
        '--customize-hook=rm -f "$1"/usr/lib/python3*/EXTERNALLY-MANAGED',
        '--customize-hook=rm -f "$1"/etc/apt/apt.conf.d/99mmdebstrap',
        *[release, str(archive), mirror],
    ]


def _apt_settings() -> list[str]:
    """Those of this machine that it takes to reach its mirror."""
    fetching = run("apt-config", "dump", "--no-empty", "Acquire").splitlines()
    return [line for line in fetching if re.search("Proxy|Check-", line)]


def _apt_mount() -> str:
    config = IMAGES / "apt.conf"
    config.touch(0o600)
    config.write_text("".join(f"{line}\n" for line in _apt_settings()))
    return f"--volume={config}:/etc/apt/apt.conf:ro"


@cache  # builds run side by side, and one must not rewrite the file while another reads it
def _pip_mounts() -> list[str]:
    """Lend the build this machine's pip settings, and the files that they name."""
    settings = {}
    rows = run(sys.executable, "-m", "pip", "config", "list").splitlines()
    for row in sorted(rows, key=lambda row: row.startswith(":env:")):
        key, _, value = row.partition("=")
        settings[key.partition(".")[2]] = " ".join(ast.literal_eval(value).split())
    config = IMAGES / "pip.conf"
    config.touch(0o600)
    config.write_text("[global]\n" + "".join(f"{k} = {v}\n" for k, v in settings.items()))
    words = {word.removeprefix("file://") for word in " ".join(settings.values()).split()}
    # The pages of a local index link to files beside it.
    paths = {
        Path(word.rstrip("/").removesuffix("/simple")) for word in words if word.startswith("/")
    }
    lent = [f"--volume={path}:{path}:ro" for path in sorted(paths) if path.exists()]
    return [f"--volume={config}:/etc/pip.conf:ro", *lent]
