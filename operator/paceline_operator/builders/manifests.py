"""Builds a job's pods, and the objects that they need, as plain manifests."""

from collections.abc import Mapping

from paceline_core import pods
from paceline_core.api import kept_logs, outputs
from paceline_core.api.spec import TrainingJobSpec
from paceline_core.contract import env, gang, kueue, storage
from paceline_core.pods import Json
from paceline_operator.builders import launchers, volumes, workload
from paceline_operator.model.job import Job
from paceline_operator.model.roster import Newcomer
from paceline_operator.verdicts import bad_nodes

_GRACE_SECONDS, _GRACE_SECONDS_TO_SAVE = 30, 300
# Copied into a template from a running pod, these would make a gated pod look released.
_RESERVED_PREFIX = "paceline.dev/"
_PLAIN_CLAIMS = volumes.Claims()


def companions(job: Job, spec: TrainingJobSpec, claimed_gpus: int = 0) -> list[Json]:
    """The Service gives each worker a name in DNS as soon as it has an address."""
    selector = {gang.JOB: job.name}
    service: Json = {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": {"name": job.service_name},
        "spec": {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": selector},
    }
    objects = [service, *(launchers.mpi_objects(job) if spec.launcher == "mpi" else ())]
    objects += filter(None, [_defaults(job, spec.with_claimed(claimed_gpus), claimed_gpus)])
    for each in objects:
        each["metadata"] |= {"labels": selector, "ownerReferences": _owner(job)}
    return objects


def pod(
    job: Job,
    spec: TrainingJobSpec,
    attempt: int,
    index: int,
    *,
    size: int = 0,
    claimed_gpus: int = 0,
    claims: volumes.Claims = _PLAIN_CLAIMS,
    newcomer: Newcomer | None = None,
) -> Json:
    """`size` is the gang's, if that is not the spec's."""
    spec = spec.with_claimed(claimed_gpus)
    template = spec.template.to_json()
    theirs, body = template.get("metadata", {}), template["spec"]
    name = job.pod_name(attempt, index, newcomer.generation if newcomer else 0)
    labels = {
        gang.JOB: job.name,
        gang.GANG: job.gang_name(attempt),
        gang.ATTEMPT: str(attempt),
        gang.INDEX: str(index),
        # Even with no queue named: Kueue may give the pods a default one.
        kueue.GROUP: job.gang_name(attempt),
        kueue.INDEX: str(index),
        **job.kueue_labels,
    }
    notes = {
        k: v for k, v in theirs.get("annotations", {}).items() if not k.startswith(_RESERVED_PREFIX)
    }
    body.update(
        hostname=name,
        subdomain=job.service_name,
        schedulerName=gang.SCHEDULER_NAME,
        schedulingGates=[*body.get("schedulingGates", ()), {"name": gang.GATE}],
        restartPolicy="Never",  # the same process would look for a rendezvous that is long over
    )
    _add_pod_defaults(body, spec)
    _add_shared_memory(body)
    volumes.add(body, job, spec, attempt, index, claims)
    in_place = spec.launcher != "mpi" and env.CHECKPOINT_DIR in volumes.variables(job, spec, claims)
    in_place &= spec.workers > 1  # A script for one worker need not be fit for dividing.
    place = _place(job, spec, attempt, index, claimed_gpus, newcomer)
    place |= {env.IN_PLACE: "1"} if in_place else {}
    place |= {env.ELASTIC: "1"} if (spec.min_workers or spec.workers) < spec.workers else {}
    _add_environment(body, job, spec, attempt, place, claimed_gpus, claims)
    launchers.adapt(body, job, spec)
    metadata = {
        "name": name,
        "labels": {**theirs.get("labels", {}), **labels},
        "annotations": {
            **notes,
            **_gang_annotations(job, spec, size or spec.workers),
            **(_regrouping_annotations(job, newcomer) if in_place else {}),
            **bad_nodes.annotations(job.status),
        },
        "ownerReferences": _owner(job),
    }
    made = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": body}
    outputs.join_readers(made, claims.read)
    return made


def logs(job: Job, attempt: int, by_worker: Mapping[int, bytes]) -> Json:
    data = kept_logs.encode(by_worker)
    metadata = {
        "name": job.logs_name(attempt),
        "labels": kept_logs.labels(job.name, attempt),
        "annotations": {storage.BYTES: str(sum(map(len, data.values())) * 3 // 4)},
        "ownerReferences": _owner(job),
    }
    return {"metadata": metadata, "immutable": True, "binaryData": data}


def _defaults(job: Job, spec: TrainingJobSpec, claimed_gpus: int) -> Json | None:
    """For a trainer with `envFrom`. In its `env`, our thread count would override the user's."""
    threads = spec.environment(index=0, address="", claimed_gpus=claimed_gpus).get(env.THREADS)
    if not threads or not spec.template.spec.trainer.to_json().get("envFrom"):
        return None
    metadata = {"name": f"{job.service_name}-threads-{threads}"}
    kind = {"apiVersion": "v1", "kind": "ConfigMap"}
    return {**kind, "metadata": metadata, "immutable": True, "data": {env.THREADS: threads}}


def _owner(job: Job) -> list[Json]:
    return [{**job.reference, "controller": True, "blockOwnerDeletion": True}]


def _gang_annotations(job: Job, spec: TrainingJobSpec, size: int) -> dict[str, str]:
    trainer, hints, devices = spec.template.spec.trainer, spec.workload, spec.devices
    notes = {
        pods.DEFAULT_CONTAINER: trainer.name,
        gang.SIZE: size,
        kueue.GROUP_SIZE: size,
        kueue.RETRIABLE: "false",
        gang.MIN_SIZE: spec.min_workers,
        gang.QUEUED_AT: job.status.start_time,
        gang.SERVICE_SECONDS: job.status.service_seconds,
        gang.STEPS_LEFT: job.status.progress and job.status.progress.steps_after_resume,
        gang.WORKLOAD: workload.name(spec),
        gang.SCRIPT: workload.script(spec),
        gang.BALANCES: "true" if workload.balances(spec) else None,
        gang.TIME_LIMIT: job.policy.time_limit_seconds,
        gang.GRADIENT_SIZE: hints and hints.gradient_size,
        gang.STATE_SIZE: hints and hints.state_size,
        gang.STEP_SECONDS: hints and hints.step_seconds,
        gang.DEVICE_MODEL: devices and devices.model,
        gang.MIN_DEVICE_MEMORY: devices and devices.min_memory,
        gang.MIN_COMPUTE_CAPABILITY: devices and devices.min_compute_capability,
        gang.MIX_DEVICES: devices and devices.mix,
        gang.PREFER_DEVICES: devices and devices.prefer,
        gang.USER: job.user,
    }
    return {key: str(value) for key, value in notes.items() if value is not None}


def _regrouping_annotations(job: Job, newcomer: Newcomer | None) -> dict[str, str]:
    notes = {gang.IN_PLACE: "true"}
    if newcomer and job.status.attempt and (since := job.status.attempt.release_time):
        notes |= {gang.GENERATION: str(newcomer.generation), gang.RUNNING_SINCE: since}
    return notes


def _place(
    job: Job,
    spec: TrainingJobSpec,
    attempt: int,
    index: int,
    claimed_gpus: int,
    newcomer: Newcomer | None,
) -> dict[str, str]:
    """The variables by which a worker finds the others. A newcomer's launcher runs alone."""
    if newcomer:
        alone = spec.environment(index=0, address="127.0.0.1", claimed_gpus=claimed_gpus)
        return alone | env.joining(index=index, workers=newcomer.first_size)
    address = f"{job.pod_name(attempt, 0)}.{job.service_name}.{job.namespace}.svc"
    return spec.environment(index=index, address=address, claimed_gpus=claimed_gpus)


def _add_pod_defaults(body: Json, spec: TrainingJobSpec) -> None:
    grace = _GRACE_SECONDS_TO_SAVE if spec.checkpoint or spec.outputs else _GRACE_SECONDS
    body.setdefault("terminationGracePeriodSeconds", grace)
    if "serviceAccountName" not in body:
        body.setdefault("automountServiceAccountToken", False)
    # As process 1, torchrun loses a SIGTERM that comes while it starts, and Python ignores one.
    if not body.get("hostPID"):
        body.setdefault("shareProcessNamespace", True)
    if body.get("hostNetwork"):
        body.setdefault("dnsPolicy", "ClusterFirstWithHostNet")
    # A Service called `paceline` or `master` would otherwise add variables that shadow ours.
    body.setdefault("enableServiceLinks", False)
    pods.trainer_of(body).setdefault("terminationMessagePolicy", "FallbackToLogsOnError")


def _add_shared_memory(body: Json) -> None:
    mounts = pods.trainer_of(body).setdefault("volumeMounts", [])
    body.setdefault("volumes", [])
    # DataLoader workers pass batches through /dev/shm, which has only 64 MB by default.
    if not body.get("hostIPC") and all(m.get("mountPath") != "/dev/shm" for m in mounts):
        body["volumes"].append({"name": "paceline-shm", "emptyDir": {"medium": "Memory"}})
        mounts.append({"name": "paceline-shm", "mountPath": "/dev/shm"})


def _add_environment(
    body: Json,
    job: Job,
    spec: TrainingJobSpec,
    attempt: int,
    place: Mapping[str, str],
    claimed_gpus: int,
    claims: volumes.Claims,
) -> None:
    trainer = pods.trainer_of(body)
    values = {
        **place,
        env.JOB_UID: job.uid,
        env.ATTEMPT: str(attempt),
        env.TERMINATION_LOG: trainer.get("terminationMessagePath", "/dev/termination-log"),
        "PET_SHUTDOWN_TIMEOUT": str(body["terminationGracePeriodSeconds"]),
    }
    if gpus := pods.gpus_of(trainer) + claimed_gpus:
        values[env.GPUS] = str(gpus)
    values |= volumes.variables(job, spec, claims)
    if defaults := _defaults(job, spec, claimed_gpus):
        del values[env.THREADS]
        source = {"configMapRef": {"name": defaults["metadata"]["name"]}}
        trainer["envFrom"] = [source, *trainer["envFrom"]]
    theirs = {variable["name"] for variable in trainer.get("env", ())}
    if env.METRICS_PORT not in theirs:
        values[env.METRICS_PORT] = str(env.DEFAULT_METRICS_PORT)
        port = {"name": env.METRICS_PORT_NAME, "containerPort": env.DEFAULT_METRICS_PORT}
        trainer.setdefault("ports", []).append(port)
    # The scheduler decides the size after the pod exists, when only annotations can still change.
    size = {"fieldRef": {"fieldPath": f"metadata.annotations['{gang.WORLD_SIZE}']"}}
    # Ours come first, so that the user's can refer to them as $(NAME).
    trainer["env"] = [
        *(
            {"name": name, "valueFrom": size}
            for name in env.WORLD_SIZE_VARIABLES
            if name not in values
        ),
        *({"name": name, "value": value} for name, value in values.items() if name not in theirs),
        *trainer.get("env", ()),
    ]
