"""The names by which Kueue admits plain pods as one group."""

PREFIX = "kueue.x-k8s.io/"

QUEUE = f"{PREFIX}queue-name"
PRIORITY_CLASS = f"{PREFIX}priority-class"
GROUP = f"{PREFIX}pod-group-name"
MAX_SECONDS = f"{PREFIX}max-exec-time-seconds"
INDEX = f"{PREFIX}pod-group-pod-index"
MANAGED = f"{PREFIX}managed"
"""The label that Kueue's webhook puts on the pods that it takes."""

GROUP_SIZE = f"{PREFIX}pod-group-total-count"
RETRIABLE = f"{PREFIX}retriable-in-group"
"""Unless this annotation is "false", a group that has failed keeps its quota and finalizers."""

STOPPED = "TerminationTarget"
"""The condition that Kueue sets on a pod before it deletes it."""

DEACTIVATED = "WorkloadEvictedDueToDeactivated"
"""How that condition's reason starts, if the group is not to be admitted again."""

API_VERSIONS = ("kueue.x-k8s.io/v1beta2", "kueue.x-k8s.io/v1beta1")
"""Of a group's Workload, which has the group's name. A cluster may serve either."""
