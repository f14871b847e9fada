"""A containerd store that images are imported into once, and that every node gets a clone of."""

import json
import shlex
import shutil
from pathlib import Path

from lab import images
from lab.paths import IMAGES
from lab.shell import persist, run, step

_STORE = IMAGES / "containerd"
_DATABASES = [
    "io.containerd.metadata.v1.bolt/meta.db",
    "io.containerd.snapshotter.v1.overlayfs/metadata.db",
]
# containerd dies with this script, which is process 1 of its namespace. Docker's archive format
# is the one that buildah writes without compressing, which would take minutes.
_IMPORT = """
mount -t tmpfs tmpfs /run
cat > /run/containerd.toml <<END
version = 2
disabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt"]
END
containerd --config /run/containerd.toml --root {store} --log-level error &
for image; do
    {buildah} push --quiet "$image" "docker-archive:/dev/stdout:$image" |
        ctr --connect-timeout 60s --namespace k8s.io images import -
done
kill $! && wait $!
"""


def load(names: list[str]) -> None:
    """Those that the store does not have already."""
    record = IMAGES / "loaded.json"
    loaded = json.loads(record.read_text()) if record.exists() else {}
    built = {name: images.identity(name) for name in names}
    if not (new := [name for name in names if loaded.get(name) != built[name]]):
        return
    script = _IMPORT.format(store=shlex.quote(str(_STORE)), buildah=shlex.join(images.BUILDAH))
    isolate = ["unshare", "--mount", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    with step(f"loading {', '.join(name.partition('/')[2] for name in new)}"):
        # An import fails now and then, as when another holds the store, and is safe to repeat.
        persist(*isolate, "bash", "-eo", "pipefail", "-c", script, "-", *new)
    record.write_text(json.dumps(loaded | built))


def clone(destination: Path) -> None:
    """Layers never change, so hard links will do. The databases must be real copies."""
    run("cp", "--archive", "--link", _STORE, destination)
    for database in _DATABASES:
        (destination / database).unlink()
        shutil.copy(_STORE / database, destination / database)
