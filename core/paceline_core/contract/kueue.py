"""The names by which Kueue admits plain pods as one group."""

PREFIX = "kueue.x-k8s.io/"

QUEUE = f"{PREFIX}queue-name"
PRIORITY_CLASS = f"{PREFIX}priority-class"
GROUP = f"{PREFIX}pod-group-name"
MANAGED = f"{PREFIX}managed"
"""The label that Kueue's webhook puts on the pods that it takes."""

GROUP_SIZE = f"{PREFIX}pod-group-total-count"
RETRIABLE = f"{PREFIX}retriable-in-group"
"""Unless this annotation is "false", a group that has failed keeps its quota and finalizers."""

STOPPED = "TerminationTarget"
"""The condition that Kueue sets on a pod before it deletes it."""
