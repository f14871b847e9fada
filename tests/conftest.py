import multiprocessing

from hypothesis import HealthCheck, settings

# Seeded, so that a failure repeats; and with no deadline, since tests never time anything.
settings.register_profile(
    "paceline",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("paceline")

# Or every rank that a test starts would spend seconds on these imports.
multiprocessing.set_forkserver_preload(
    ["paceline.training.replica", "paceline.graph", "torch._dynamo", "pytest", "hypothesis"]
)
