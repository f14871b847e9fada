"""All that reads from the cluster, or writes to it."""
