"""The labels and annotations through which a controller and the scheduler speak of a gang."""

SCHEDULER_NAME = "paceline"

GATE = "paceline.dev/gang"
"""The scheduling gate behind which every pod of a gang is created."""

TRAINER = "trainer"
"""The container that does the training. A pod without one of this name uses its first."""

GPU_RESOURCE = "nvidia.com/gpu"

# Labels that the controller sets.

GANG = "paceline.dev/gang"
"""Pods of one namespace with the same value start together or not at all."""

INDEX = "paceline.dev/index"
"""The pod's place in its gang, from 0."""

JOB = "paceline.dev/job"
"""The name of the TrainingJob."""

ATTEMPT = "paceline.dev/attempt"
"""Which of the TrainingJob's gangs the pod belongs to, from 0."""

# Annotations that the controller sets. Only the size is required.

SIZE = "paceline.dev/gang-size"
SIZE_OF_JOB = "job"
"""As the size, it makes a gang of the pods of one Job, as large as that Job's parallelism."""

MIN_SIZE = "paceline.dev/gang-min-size"
WORKLOAD = "paceline.dev/workload"
GRADIENT_SIZE = "paceline.dev/gradient-size"
STATE_SIZE = "paceline.dev/state-size"
STEP_SECONDS = "paceline.dev/step-seconds"
MIN_DEVICE_MEMORY = "paceline.dev/min-device-memory"
MIN_COMPUTE_CAPABILITY = "paceline.dev/min-compute-capability"
DEVICE_MODEL = "paceline.dev/device-model"
MIX_DEVICES = "paceline.dev/mix-devices"
PREFER_DEVICES = "paceline.dev/prefer-devices"

USER = "paceline.dev/user"
"""Who submitted the work, by their own word. A TrainingJob hands it on to its pods."""

SCRIPT = "paceline.dev/script"
"""Equal for workloads that differ only in their arguments, or by an edit."""

BALANCES = "paceline.dev/balances"
"""With "true", the workers are taken to get shares by speed until a run shows otherwise."""

TIME_LIMIT = "paceline.dev/time-limit-seconds"
"""Its controller ends the work once this gang and the earlier ones have run for so long."""

QUEUED_AT = "paceline.dev/queued-at"
"""When the work first waited, so that a restarted gang keeps its place. RFC 3339."""

SERVICE_SECONDS = "paceline.dev/service-seconds"
"""How long earlier gangs of the same work have run."""

STEPS_LEFT = "paceline.dev/steps-left"
"""Steps from the last checkpoint to the end, as an earlier gang of the same work reported."""

BARRED_NODES = "paceline.dev/barred-nodes"
"""`NODE=TIME,...`. Until that time, the gang uses the node only if it could never fit without."""

AVOIDED_NODES = "paceline.dev/avoided-nodes"
"""The same form, for nodes that the gang leaves if others have room now. The worst comes first."""

IN_PLACE = "paceline.dev/in-place"
"""With "true", the controller replaces single workers while they report that they can regroup."""

GENERATION = "paceline.dev/generation"
"""On a newcomer, a pod that can only join a running gang: 1, or one more than the last of its
index."""

RUNNING_SINCE = "paceline.dev/running-since"
"""On a newcomer: when the gang was released, since it may outlive all the first pods. RFC 3339."""

# Annotations that the scheduler sets.

WAITING = "paceline.dev/waiting"
"""On the first pod of a gang that is not planned yet: what it waits for."""

PLACEMENT = "paceline.dev/placement"
"""On the first pod of a planned gang: why it went where it did."""

NOT_GROWING = "paceline.dev/not-growing"
"""On the first pod of an elastic gang that runs without its spares: why it stays so."""

PLANNED_NODE = "paceline.dev/planned-node"
"""Where the pod should go. Once it is bound, `spec.nodeName` is the truth."""

PLANNED_AT = "paceline.dev/planned-at"

PREDICTED_STEP = "paceline.dev/predicted-step-seconds"

NARROWED = "paceline.dev/narrowed"
"""The pod's required node affinity is the scheduler's, set to spare kube-scheduler a search."""

EVICTED = "paceline.dev/evicted"
"""Why the scheduler evicts the pod."""

EVICTED_ALONE = "paceline.dev/evicted-alone"
"""In place of that, if the rest of the gang is to train on."""

MOVE_TO = "paceline.dev/move-to"
"""`NODE=TIME`. Until that time, the scheduler would release there a newcomer with this pod's index.

The controller creates it. This pod leaves by itself when the newcomer has joined.
"""

WORLD_SIZE = "paceline.dev/world-size"
"""How many of the gang's pods were released at its start. The rest stay gated, as spares."""

MAX_SIZE = 4096
"""The largest gang. A TrainingJob's status lists every worker, and must fit in etcd."""
