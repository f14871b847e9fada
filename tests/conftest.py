import multiprocessing
import signal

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

# A shell ignores SIGINT in what it starts in the background, and the tests' children would too.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser, pluginmanager):
    if not pluginmanager.hasplugin("timeout"):  # A GPU machine may lack pytest-timeout.
        parser.addini("timeout", "unused: the jobs in tests/devices have deadlines of their own")


def pytest_collection_finish(session):
    """Ranks are forked from a server, or each would spend seconds on these imports."""
    modules = ["paceline.gradients.replica", "paceline.graph", "torch._dynamo"]
    if any(item.path.parent.name == "trainers" for item in session.items):
        modules += ["paceline.trainers.trainer", "torchmetrics"]
        modules += ["transformers.models.llama.modeling_llama"]
    if any(item.path.parent.name == "sharded" for item in session.items):
        modules += ["paceline.checkpoints.chunks", "paceline.sharding.fsdp"]
    if any(item.get_closest_marker("gpu") for item in session.items):
        # A fork cannot use CUDA if its parent has started it, as any import but torch's own might.
        modules = ["torch"]
    multiprocessing.set_forkserver_preload([*modules, "pytest", "hypothesis"])
