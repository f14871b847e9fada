"""The reasons to evict, one in each file. They propose evictions, and carry out none."""
