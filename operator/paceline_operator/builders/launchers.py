"""What a worker needs beyond its environment, under `launcher: mpi` and `accelerate launch`."""

import base64
import hashlib
import io
import secrets
import zipfile
from functools import cache
from importlib.resources import files

from paceline_core import mpi, pods
from paceline_core.api.spec import TrainingJobSpec
from paceline_core.contract import env, gang
from paceline_core.pods import Json
from paceline_operator.model.job import Job

_MOUNT, _PROGRAM = "/paceline/mpi", "launch"


def adapt(pod_spec: Json, job: Job, spec: TrainingJobSpec) -> None:
    trainer = pods.trainer_of(pod_spec)
    if spec.launcher == "mpi":
        supervise = ["python3", f"{_MOUNT}/{_PROGRAM}", "supervise", str(spec.processes)]
        trainer["command"] = [*supervise, *trainer["command"]]
        source = {"secretName": _secret_name(job), "defaultMode": 0o555}
        pod_spec["volumes"].append({"name": "paceline-mpi", "secret": source})
        mount = {"name": "paceline-mpi", "mountPath": _MOUNT, "readOnly": True}
        trainer["volumeMounts"].append(mount)
    elif command := spec.accelerate_command():
        trainer["command"] = command
        trainer.pop("args", None)


def mpi_objects(job: Job) -> list[Json]:
    """Without their owner. The launcher comes with the key, so the image need not hold it."""
    contents = {_PROGRAM: program(), mpi.KEY_FILE: secrets.token_bytes(32)}
    secret = {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": _secret_name(job)},
        "immutable": True,
        "data": {name: base64.b64encode(data).decode() for name, data in contents.items()},
    }
    # MPI's own daemons can start processes too, and ask nobody for a key.
    own = {"podSelector": {"matchLabels": {gang.JOB: job.name}}}
    metrics = {"from": [{"namespaceSelector": {}}], "ports": [{"port": env.METRICS_PORT_NAME}]}
    policy = {
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": {"name": job.service_name},
        "spec": {**own, "policyTypes": ["Ingress"], "ingress": [{"from": [own]}, metrics]},
    }
    return [secret, policy]


@cache
def program() -> bytes:
    """`paceline_core.mpi` as one executable archive, the same for the same code."""
    sources = {
        f"paceline_core/mpi/{file.name}": file.read_text()
        for file in files(mpi).iterdir()
        if file.name.endswith(".py")
    }
    sources["paceline_core/__init__.py"] = ""
    sources["__main__.py"] = "from paceline_core.mpi.__main__ import main\nmain()\n"
    packed = io.BytesIO()
    packed.write(b"#!/usr/bin/env python3\n")
    with zipfile.ZipFile(packed, "w") as archive:
        for name in sorted(sources):
            archive.writestr(zipfile.ZipInfo(name), sources[name], zipfile.ZIP_DEFLATED)
    return packed.getvalue()


def _secret_name(job: Job) -> str:
    """After an upgrade, the next attempt gets the launcher that its command was written for."""
    return f"{job.service_name}-mpi-{hashlib.sha256(program()).hexdigest()[:6]}"
