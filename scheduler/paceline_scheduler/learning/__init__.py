"""What runs report of their workloads, and the store that keeps it."""
