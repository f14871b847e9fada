"""Builds the TrainingJob that runs some code with the given options."""

import math
import re
from collections.abc import Sequence
from pathlib import Path

from paceline_cli import durations, jobfile
from paceline_cli.errors import CliError
from paceline_cli.submit import script
from paceline_cli.submit.code import Code, literal
from paceline_cli.submit.options import SubmitOptions
from paceline_core.api import API_VERSION, KIND
from paceline_core.contract import gang, kueue
from paceline_core.pods import Json

_VOLUME = re.compile(r"([a-z0-9][-a-z0-9.]*):(/[^:]+)(?::(ro|rw))?")
_TOLERATION = re.compile(r"([^=:\s]+)(?:=([^=:\s]*))?(?::(NoSchedule|PreferNoSchedule|NoExecute))?")


def manifest(files: Sequence[Path], arguments: Sequence[str], options: SubmitOptions) -> Json:
    """The first file is the script."""
    return job(script.read(files), arguments, options)


def job(code: Code, arguments: Sequence[str], options: SubmitOptions) -> Json:
    if options.gpu_model and not options.gpus:
        raise CliError("--gpu-model needs --gpus, to say how many each worker gets")
    name = {"name": options.name} if options.name else {"generateName": f"{stem(code)}-"}
    spec = _present(
        workers=options.workers,
        minWorkers=options.min_workers,
        checkpoint=_present(claimName=options.checkpoint),
        outputs=_outputs(code, options),
        after=options.after,
        devices=_present(
            model=options.gpu_model,
            minMemory=options.min_gpu_memory,
            minComputeCapability=options.min_compute_capability,
            mix=options.mix,
        ),
        runPolicy=_present(
            backoffLimit=options.retries, timeLimitSeconds=_time_limit(options.time)
        ),
        template={"spec": _pod(code, arguments, options)},
    )
    metadata = name | _present(labels=options.queue and {kueue.QUEUE: options.queue})
    made = {"apiVersion": API_VERSION, "kind": KIND, "metadata": metadata, "spec": spec}
    jobfile.check(made, "the job")
    return made


def stem(code: Code) -> str:
    return re.sub(r"[^a-z0-9]+", "-", code.title.lower())[:50].strip("-") or "job"


def _outputs(code: Code, options: SubmitOptions) -> Json:
    if options.discard_outputs:
        return {}
    return _present(mountPath=code.trainer["workingDir"], size=options.output_size)


def _pod(code: Code, arguments: Sequence[str], options: SubmitOptions) -> Json:
    requests = _present(cpu=options.cpu, memory=options.memory)
    gpus = {options.gpu_resource: options.gpus} if options.gpus else {}
    variables = [_pair("--env", text) for text in ("PYTHONUNBUFFERED=1", *options.env)]
    # The init container gets these too, for a private package index and for a ResourceQuota.
    shared = _present(
        image=options.image,
        env=[{"name": name, "value": literal(value)} for name, value in variables],
        envFrom=[{"secretRef": {"name": name}} for name in options.secret],
        resources=_present(requests=requests),
    )
    mounts, claims = _volumes(options.volume)
    words = [*filter(None, [code.activator]), *_launcher(code, options), *code.target, *arguments]
    trainer = {
        "name": gang.TRAINER,
        **shared,
        "command": [literal(word) for word in words],
        "resources": _present(requests=requests, limits=gpus),
        **code.trainer,
        "volumeMounts": [*code.trainer["volumeMounts"], *mounts],
    }
    unpacker = {"name": "unpack", "terminationMessagePolicy": "FallbackToLogsOnError", **shared}
    # GPU nodes commonly have a taint that is named after their resource.
    tolerations = [*(f"{resource}:NoSchedule" for resource in gpus), *options.tolerate]
    return _present(
        containers=[trainer],
        initContainers=code.unpacker and [unpacker | code.unpacker],
        volumes=[*code.volumes, *claims],
        tolerations=list(map(_toleration, tolerations)),
        nodeSelector=dict(_pair("--node-selector", text) for text in options.node_selector),
        priorityClassName=options.priority,
        runtimeClassName=options.runtime_class,
        imagePullSecrets=options.pull_secret and [{"name": options.pull_secret}],
        securityContext=options.fs_group is not None
        and {"fsGroup": options.fs_group, "fsGroupChangePolicy": "OnRootMismatch"},
    )


def _launcher(code: Code, options: SubmitOptions) -> list[str]:
    if options.balance and code.target[0] == "-m":
        raise CliError("--balance needs a script's path as the entry, not a module")
    if options.balance and code.shell:
        raise CliError(
            "--balance needs a Python script. In a shell script, run `torchrun -m paceline SCRIPT`"
        )
    if code.shell:
        return [*code.shell]
    if options.gpus <= 1 and not options.balance:
        return ["python"]
    torchrun = ["python", "-m", "torch.distributed.run"] if code.activator else ["torchrun"]
    return [*torchrun, *(["-m", "paceline"] if options.balance else [])]


def _time_limit(text: str | None) -> int | None:
    if text is None:
        return None
    if not (seconds := durations.seconds(text)):
        raise CliError(f"--time takes a length with its unit, such as 90m, 4h or 2d, not {text!r}")
    return math.ceil(seconds)


def _volumes(texts: Sequence[str]) -> tuple[list[Json], list[Json]]:
    """A pod that names one claim in two volumes never starts, so each claim gets one."""
    mounts, names = [], dict[str, str]()
    for text in texts:
        if not (found := _VOLUME.fullmatch(text)):
            raise CliError(f"--volume takes CLAIM:/PATH or CLAIM:/PATH:ro, not {text!r}")
        name = names.setdefault(found[1], f"claim-{len(names)}")
        mounts.append(_present(name=name, mountPath=found[2], readOnly=found[3] == "ro"))
    claims = [{"name": n, "persistentVolumeClaim": {"claimName": c}} for c, n in names.items()]
    return mounts, claims


def _toleration(text: str) -> Json:
    if not (found := _TOLERATION.fullmatch(text)):
        raise CliError(
            f"--tolerate takes a taint, as KEY, KEY=VALUE or KEY:NoSchedule, not {text!r}"
        )
    key, value, effect = found.groups()
    operator = "Exists" if value is None else "Equal"
    return _present(key=key, operator=operator, value=value, effect=effect)


def _pair(flag: str, text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise CliError(f"{flag} takes NAME=VALUE, not {text!r}")
    return name, value


def _present(**fields: object) -> Json:
    """Without the fields that are empty. A count of 0 is not."""
    return {name: value for name, value in fields.items() if value or type(value) is int}
