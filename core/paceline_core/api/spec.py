"""What a user asks for."""

from typing import Annotated, Literal, Self

from pydantic import ConfigDict, Field, StrictInt, field_validator, model_validator

from paceline_core import pods
from paceline_core.api.base import Model, rules
from paceline_core.api.template import PodTemplate, Quantity, of_trainer
from paceline_core.contract import env, gang

TEN_YEARS = 10 * 366 * 86400
_TOO_FEW = "minWorkers must not exceed workers"
_NO_COMMAND = "launcher: mpi needs a `command` in the trainer container, to run under mpiexec"
_LAUNCHERS = ("accelerate", "mpiexec", "mpirun", "torchrun")
# accelerate ignores the variables that torchrun reads, and each pod would train alone. A shell
# multiplies, since the size is not known when the pod is made. The user's flags come last and win.
_ACCELERATE = (
    'exec "$0" launch --num_machines="$WORLD_SIZE" --machine_rank="$RANK"'
    " --num_processes=$((WORLD_SIZE * PET_NPROC_PER_NODE))"
    ' --main_process_ip="$MASTER_ADDR" --main_process_port="$MASTER_PORT" "$@"'
)
_OUTSIDE = "path must stay inside the claim: no leading / and no .."
_BOTH = "an exit code cannot be in both finalExitCodes and freeExitCodes"

ExitCode = Annotated[StrictInt, Field(ge=1, le=255)]


class Workload(Model):
    name: str | None = Field(None, pattern=r"^[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$")
    """Names the kind of work. Default: derived from the image, command, resources and
    script."""
    gradient_size: Quantity | None = None
    """The size of the gradients that one step exchanges, such as 10Mi."""
    state_size: Quantity | None = None
    """For a script that calls `shard_model`: its parameters, gradients and optimiser's state
    together, such as 70Gi. The job starts only on devices that hold that between them."""
    step_seconds: float | None = Field(None, gt=0, le=86400)
    """Compute time for one global batch on one typical device."""
    balances: bool | None = None
    """The script gives its workers shares by speed, so even its first run may mix GPU models.
    Default: true if the command has `-m paceline`."""


class Devices(Model):
    model: str | None = Field(None, max_length=100, pattern=r"[A-Za-z0-9]")
    """Words of the GPU's name as `paceline nodes` prints it, such as H100 or A100 80GB."""
    min_memory: Quantity | None = None
    """The least memory that each GPU must have."""
    min_compute_capability: str | None = Field(None, pattern=r"^[0-9]{1,2}(\.[0-9])?$")
    """The least CUDA compute capability, in quotes, such as "8.0"."""
    mix: Literal["auto", "always", "never"] = "auto"
    """Whether one gang may mix GPU models. auto: only if the job balances its batch, or divides
    its state by memory."""
    prefer: Literal["fastest", "slowest"] | None = None
    """slowest: take the slowest model that has room, as for a shell. Default: fastest."""


class Checkpoint(Model):
    claim_name: str = Field(max_length=253, pattern=r"^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$")
    """A PersistentVolumeClaim that all workers can mount at once."""
    path: str | None = Field(
        None,
        min_length=1,
        max_length=255,
        json_schema_extra=rules(("!self.startsWith('/') && !('..' in self.split('/'))", _OUTSIDE)),
    )
    """A folder in the claim, given to the script as PACELINE_CHECKPOINT_DIR. Jobs that name one
    folder go on from each other's checkpoints. Default: `status.folder`."""

    @field_validator("path")
    @classmethod
    def _stays_inside(cls, path: str | None) -> str | None:
        if path and (path.startswith("/") or ".." in path.split("/")):
            raise ValueError(_OUTSIDE)
        return path


class Outputs(Model):
    mount_path: str = Field(max_length=255, pattern=r"^/[^:]+$")
    """A folder of the trainer that is kept, in place of whatever the template mounts there. Init
    containers find it in PACELINE_OUTPUTS_DIR."""
    size: Quantity | None = None
    """Of the claim that is made for a job without `checkpoint`. Default: 50Gi."""


class RunPolicy(Model):
    model_config = ConfigDict(
        json_schema_extra=rules(
            (
                "!has(self.finalExitCodes) || !has(self.freeExitCodes)"
                " || !self.finalExitCodes.exists(code, code in self.freeExitCodes)",
                _BOTH,
            )
        )
    )

    backoff_limit: int = Field(3, ge=0, le=10_000)
    """How often the gang, or a worker that failed alone, is started again after a failure.
    Disruptions do not count."""
    final_exit_codes: list[ExitCode] | None = Field(None, max_length=255)
    """A worker that exits with one of these fails the job at once."""
    free_exit_codes: list[ExitCode] | None = Field(None, max_length=255)
    """A worker that exits with one of these restarts the gang, and spends no retry."""
    active_deadline_seconds: int | None = Field(None, ge=1, le=TEN_YEARS)
    """The job fails this long after it was created or last resumed. A wait for `after` does not
    count."""
    time_limit_seconds: int | None = Field(None, ge=1, le=TEN_YEARS)
    """The job saves and fails once all its attempts together have held nodes for this long. Time
    in the queue does not count."""
    ttl_seconds_after_finished: int | None = Field(None, ge=0, le=TEN_YEARS)
    """The job is deleted this long after it ends, unless its outputs would go with it."""
    progress_deadline_seconds: int | None = Field(None, ge=60, le=TEN_YEARS)
    """An attempt fails if the script has reported steps, and then reports none for this long;
    or if some workers have exited, and the rest neither exit nor report a step for this long.
    Leave room for evaluation and saving."""
    clean_pod_policy: Literal["Running", "All", "None"] = "Running"
    """Which pods are deleted when the job ends. Running keeps those that have exited, and so
    their logs."""
    suspend: bool = False
    """While true, the job has no pods."""
    cancel: bool | None = None
    """True ends the job for good: it fails with the reason Cancelled."""

    @model_validator(mode="after")
    def _exit_codes_agree(self) -> Self:
        if set(self.final_exit_codes or ()) & set(self.free_exit_codes or ()):
            raise ValueError(_BOTH)
        return self


_FIXED = [
    "template",
    "processesPerWorker",
    "launcher",
    "workload",
    "devices",
    "checkpoint",
    "outputs",
    "after",
]


def _fixed(field: str) -> tuple[str, str]:
    same = f"has(self.{field}) == has(oldSelf.{field})"
    same += f" && (!has(self.{field}) || self.{field} == oldSelf.{field})"
    return (
        f"oldSelf.runPolicy.suspend || ({same})",
        f"{field} can change only while the job is suspended (runPolicy.suspend)",
    )


class TrainingJobSpec(Model):
    model_config = ConfigDict(
        json_schema_extra=rules(
            ("!has(self.minWorkers) || self.minWorkers <= self.workers", _TOO_FEW),
            (
                "!has(self.launcher) || self.launcher != 'mpi' || "
                + of_trainer("self.template.spec", "has({0}.command) && size({0}.command) > 0"),
                _NO_COMMAND,
            ),
            *map(_fixed, _FIXED),
        )
    )

    workers: int = Field(ge=1, le=gang.MAX_SIZE)
    """How many pods train. They start together or not at all. A change restarts the gang, unless
    it has `minWorkers` and regroups."""
    template: PodTemplate
    """The pod that each worker runs."""
    min_workers: int | None = Field(None, ge=1, le=gang.MAX_SIZE)
    """The job may run with as few workers as this. Default: all."""
    processes_per_worker: int | None = Field(None, ge=1, le=1024)
    """How many processes torchrun, accelerate or mpiexec starts in a pod. Default: one for each
    GPU, else 1."""
    launcher: Literal["env", "mpi"] | None = None
    """env, the default: run the command in each pod, with RANK, WORLD_SIZE, MASTER_* and PET_*
    set. mpi: run it under the image's mpiexec, once for each process."""
    workload: Workload | None = None
    """Hints for choosing nodes."""
    devices: Devices | None = None
    """Which GPUs the job may use."""
    checkpoint: Checkpoint | None = None
    """Where the script keeps its checkpoints."""
    outputs: Outputs | None = None
    """What is kept across attempts and after the end: on the checkpoint claim, or else on a claim
    of the default StorageClass that is deleted with the job."""
    after: str | None = Field(None, max_length=63, pattern=r"^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$")
    """A job of the same namespace that must succeed first. If that fails or does not exist, this
    one fails."""
    run_policy: RunPolicy = RunPolicy()
    """Retries, deadlines and cleaning up."""

    @model_validator(mode="after")
    def _sizes_agree(self) -> Self:
        if (self.min_workers or 0) > self.workers:
            raise ValueError(_TOO_FEW)
        return self

    @model_validator(mode="after")
    def _mpi_has_a_command(self) -> Self:
        trainer = self.template.spec.trainer
        if self.launcher == "mpi" and not trainer.command:
            raise ValueError(_NO_COMMAND)
        if self.launcher == "mpi" and trainer.program in _LAUNCHERS:
            raise ValueError(
                f"launcher: mpi starts the processes itself; replace `{trainer.program}` and its "
                "flags in the command with `python`"
            )
        return self

    def accelerate_command(self) -> list[str] | None:
        """If the trainer runs `accelerate launch`: all its words, with the gang's shape added."""
        trainer = self.template.spec.trainer
        if trainer.program != "accelerate" or trainer.words[1:2] != ["launch"]:
            return None
        return ["sh", "-c", _ACCELERATE, trainer.words[0], *trainer.words[2:]]

    @property
    def processes(self) -> int:
        return self.processes_per_worker or pods.gpus_of(self.template.spec.trainer.to_json()) or 1

    def with_claimed(self, gpus: int) -> Self:
        """The spec of a job whose trainer also gets so many GPUs through resource claims."""
        if self.processes_per_worker or not gpus:
            return self
        total = gpus + pods.gpus_of(self.template.spec.trainer.to_json())
        return self.model_copy(update={"processes_per_worker": total})

    def environment(
        self, *, index: int, address: str, port: int | None = None, claimed_gpus: int = 0
    ) -> dict[str, str]:
        """What a worker gets wherever it runs, but for the world size."""
        port = port or self.template.spec.master_port
        values = env.rendezvous(index=index, processes=self.processes, address=address, port=port)
        trainer = self.template.spec.trainer.to_json()
        holder = pods.cpu_holder(self.template.spec.to_json(), trainer)
        # A GPU job that asks for no CPU is left to its libraries.
        if pods.amount(holder, "cpu") or not (claimed_gpus or pods.gpus_of(trainer)):
            values[env.THREADS] = str(max(1, pods.threads_of(holder) // self.processes))
        return values
