"""A shell in a worker: of a job that runs, or of one that is queued for it."""
