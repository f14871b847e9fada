"""Environment variables that a launcher sets for a worker, beside torch.distributed's own."""

BATCH_NORM = "PACELINE_BATCH_NORM"
"""`exact`, or `local` for the statistics of whatever rows a rank computes together."""

BACKEND = "PACELINE_BACKEND"
"""`auto`, `nccl`, `gloo` or `mpi`."""

GPUS = "PACELINE_GPUS"
"""How many GPUs the container was given, of any maker. Unset when it asked for none."""

JOB_UID = "PACELINE_JOB_UID"
"""Identifies the job. A job that is deleted and applied again gets a new one."""

ATTEMPT = "PACELINE_ATTEMPT"
"""Counts the starts of the job's gang, from 0."""

CHECKPOINT_DIR = "PACELINE_CHECKPOINT_DIR"
"""A folder that all workers of all attempts share. Unset when the job has no such claim."""

CHECKPOINT_MOUNT = "/paceline/checkpoints"
"""Where the claim that holds that folder is mounted."""

HANDED_ON = "PACELINE_HANDED_ON"
"""`1` when the checkpoint folder was handed on on purpose, so another job's save may be resumed."""

ELASTIC = "PACELINE_ELASTIC"
"""`1` when the scheduler may give a later attempt another number of workers."""

BATCH_MAY_CHANGE = "PACELINE_BATCH_MAY_CHANGE"
"""`1` lets a script whose batch size is each rank's resume with its own batches at any size."""

IN_PLACE = "PACELINE_IN_PLACE"
"""`1` when the launcher replaces single workers, so the others may train on without one."""

JOINS_AS = "PACELINE_JOINS_AS"
"""`INDEX/WORKERS`, for a worker that joins a running attempt. Its own launcher runs alone.

It finds the others through the checkpoint folder. A worker that has its index then leaves.
"""

SILENCE_SECONDS = "PACELINE_SILENCE_SECONDS"
"""For how long a worker's machine may not answer before the others give it up."""

OUTPUTS_DIR = "PACELINE_OUTPUTS_DIR"
"""For init containers: the folder that the trainer will have at `outputs.mountPath`."""

ATTEMPT_DIR = "PACELINE_ATTEMPT_DIR"
"""A folder that is kept for the user, but that no other worker and no later attempt sees."""

AFTER_DIR = "PACELINE_AFTER_DIR"
"""From `paceline submit --after`: the other job's outputs, to read."""

METRICS_PORT = "PACELINE_METRICS_PORT"
"""Where a worker serves `/metrics`, once for all its processes. Unset means no server."""

TERMINATION_LOG = "PACELINE_TERMINATION_LOG"
"""The file that becomes the container's termination message. Unset means none is written."""

THREADS = "OMP_NUM_THREADS"
"""How many threads each process computes with."""

DEFAULT_MASTER_PORT = 29500
DEFAULT_METRICS_PORT = 9464
METRICS_PORT_NAME = "paceline"

WORLD_SIZE_VARIABLES = ("WORLD_SIZE", "PET_NNODES")
"""Both hold the number of workers, which on a cluster is known only once the gang is planned."""


def rendezvous(*, index: int, processes: int, address: str, port: int) -> dict[str, str]:
    """What a worker needs, beside the world size, under `python` and under `torchrun` alike.

    A plain process reads `RANK`. torchrun reads the `PET_` ones, and sets the others afresh for
    each process that it starts.
    """
    return {
        "RANK": str(index),
        "NODE_RANK": str(index),
        "LOCAL_RANK": "0",
        "LOCAL_WORLD_SIZE": "1",
        "MASTER_ADDR": address,
        "MASTER_PORT": str(port),
        "PET_NODE_RANK": str(index),
        "PET_NPROC_PER_NODE": str(processes),
        "PET_MASTER_ADDR": address,
        "PET_MASTER_PORT": str(port),
    }


def joining(*, index: int, workers: int) -> dict[str, str]:
    """What a newcomer has beside a rendezvous with itself. The attempt began with `workers`."""
    return {JOINS_AS: f"{index}/{workers}", **dict.fromkeys(WORLD_SIZE_VARIABLES, "1")}


RESERVED = frozenset(
    {*rendezvous(index=0, processes=1, address="", port=0), *WORLD_SIZE_VARIABLES, JOB_UID, ATTEMPT}
) - {"MASTER_PORT"}
"""Variables that a template may not set, since the workers could then not find each other."""
