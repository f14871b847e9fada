"""The reasons that conditions carry. Programs match on them, so they never change."""

PODS_CREATED = "PodsCreated"
CREATE_REFUSED = "CreateRefused"
CLAIM_UNUSABLE = "ClaimUnusable"
AWAITING_JOB = "AwaitingJob"
WAITING = "Waiting"
PLACED = "Placed"
STARTING = "Starting"
WORKERS_RUNNING = "WorkersRunning"
WORKERS_SUCCEEDED = "WorkersSucceeded"
SUSPENDED = "Suspended"
RESUMED = "Resumed"
WORKER_JOINED = "WorkerJoined"
MOVED = "Moved"

# Why an attempt ends without counting against `backoffLimit`.
DISRUPTED = "Disrupted"
NODE_LOST = "NodeLost"
NODE_FAILED = "NodeFailed"
POD_REJECTED = "PodRejected"
SPEC_CHANGED = "SpecChanged"
WITHDRAWN = "Withdrawn"
FREE_EXIT_CODE = "FreeExitCode"
WORKER_LEFT = "WorkerLeft"
TOO_FEW_WORKERS = "TooFewWorkers"

# The same, and the job is then suspended.
IDLE = "Idle"
DEACTIVATED = "Deactivated"

# Why an attempt fails.
WORKER_FAILED = "WorkerFailed"
WORKER_HUNG = "WorkerHung"
OUT_OF_MEMORY = "OutOfMemory"
CANNOT_START = "CannotStart"
STALLED = "ProgressDeadlineExceeded"

# Why a job fails at once.
FINAL_EXIT_CODE = "FinalExitCode"
INVALID_SPEC = "InvalidSpec"
CHECKPOINT_IN_USE = "CheckpointInUse"
PREDECESSOR_FAILED = "PredecessorFailed"
DEADLINE_EXCEEDED = "DeadlineExceeded"
TIME_LIMIT_EXCEEDED = "TimeLimitExceeded"
CANCELLED = "Cancelled"
