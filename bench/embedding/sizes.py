"""The benchmark's case in numbers."""

WORKERS = 2
SERVERS = 2
LINK = 1e9

FIELDS = 26
IDS = 100_000
"""In each field."""
DIM = 64
BATCH = 2048
SKEW = 1.2
LEARNING_RATE = 0.05
CACHE_ROWS = FIELDS * IDS // 10 // WORKERS

STEPS = 10
"""In one sample."""
ROUNDS = 5

MEMORY_LIMIT = 640 << 20
"""Of each worker, where the table outgrows it."""
