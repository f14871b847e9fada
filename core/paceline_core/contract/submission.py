"""How jobs that must be created all together, or not at all, are marked.

They are created suspended and open. Releasing the first is the one write that commits them all.
If the command falls silent, the operator deletes them before that write, and releases them after.
"""

ID = "paceline.dev/submission"
"""A label, the same on each of them."""

OPEN_UNTIL = "paceline.dev/open-until"
"""An annotation on those that are not yet released: a time, which the command keeps moving on."""

RELEASE = {
    "metadata": {"annotations": {OPEN_UNTIL: None}},
    "spec": {"runPolicy": {"suspend": False}},
}
"""The merge patch that releases one."""
