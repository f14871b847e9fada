import re

from paceline_cli.convert import common
from paceline_cli.convert.mistake import number, take_number
from paceline_core.pods import Json

_RENDEZVOUS = re.compile(
    r"--(rdzv[-_]\w+|nnodes|node[-_]rank|master[-_](addr|port)|standalone)(=.*)?", re.DOTALL
)


def convert(spec: Json, warnings: list[str]) -> Json:
    replicas = spec.pop("pytorchReplicaSpecs")
    counts = {role: take_number(replica, "replicas", 1) for role, replica in replicas.items()}
    chosen = replicas["Worker" if counts.get("Worker") else "Master"]
    if any(replica["template"] != chosen["template"] for replica in replicas.values()):
        warnings.append("the Master's template differs, and is dropped: all pods get the Worker's")
    template, trainer = common.template(chosen, "pytorch", warnings)
    _drop_rendezvous_flags(trainer, warnings)
    ours: Json = {"workers": sum(counts.values())}
    elastic = spec.pop("elasticPolicy", None) or {}
    each = spec.pop("nprocPerNode", None) or elastic.pop("nProcPerNode", "auto")
    if each == "cpu":
        warnings.append("nprocPerNode cpu is dropped: set processesPerWorker")
    elif each not in ("auto", "gpu"):
        ours["processesPerWorker"] = number(each, spec, "nprocPerNode")
    if elastic:
        ours |= _sizes(elastic, ours["workers"], warnings)
        if "maxRestarts" in elastic:
            policy = spec["runPolicy"] = spec.get("runPolicy") or {}
            policy.setdefault("backoffLimit", take_number(elastic, "maxRestarts"))
        warnings += [f"elasticPolicy.{key} has no counterpart, and is dropped" for key in elastic]
    return {**ours, "template": template}


def _sizes(elastic: Json, replicas: int, warnings: list[str]) -> Json:
    least, most = (take_number(elastic, key, replicas) for key in ("minReplicas", "maxReplicas"))
    if least == most:
        return {"workers": most}
    warnings.append(
        f"it starts with the fastest size that fits, from {least} to {most} workers. A change of "
        "size restarts the gang, so the script must resume from a checkpoint"
    )
    return {"workers": most, "minWorkers": least}


def _drop_rendezvous_flags(trainer: Json, warnings: list[str]) -> None:
    """They would override the variables from which torchrun learns the gang's real shape."""
    words = [*trainer.get("command", ()), *trainer.get("args", ())]
    launchers = ("torchrun", "torch.distributed.run", "torch.distributed.launch")
    start = next((n + 1 for n, word in enumerate(words) if word.endswith(launchers)), None)
    if start is None or "command" not in trainer:
        if any("--rdzv" in word or "--nnodes" in word for word in words):
            warnings.append("take torchrun's flags for nodes and rendezvous out of the command")
        return
    kept, rest = words[:start], words[start:]
    while rest and not rest[0].endswith(".py") and rest[0] not in ("-m", "--module"):
        word = rest.pop(0)
        if not _RENDEZVOUS.fullmatch(word):
            kept.append(word)
            continue
        if "=" not in word and word != "--standalone":
            word += f" {rest.pop(0)}"
        warnings.append(f"torchrun's {word} is dropped: Paceline sets up the rendezvous")
    if kept + rest != words:
        trainer["command"] = kept + rest
        trainer.pop("args", None)
