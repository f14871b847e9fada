"""How what a namespace keeps in etcd is counted, and bounded."""

BYTES = "paceline.dev/bytes"
"""An annotation on jobs and ConfigMaps: about how much of etcd the object takes, with its pods.

It lets the total be had from their metadata alone.
"""

LIMIT = "paceline.dev/storage-limit"
"""An annotation on a namespace: the most that it may keep, as a quantity."""

DEFAULT_LIMIT = "512Mi"
"""A quarter of etcd's default quota."""
