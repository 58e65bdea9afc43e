import os
from pathlib import Path

import hypothesis
import jax
import pytest

from jaxrl.core import compiled

# Most of the suite's time is compilation, and parallel workers gain nothing from BLAS threads.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=1")
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Two devices on any machine, so that sharded seeds and paired cores are always tested.
jax.config.update("jax_num_cpu_devices", 2)

hypothesis.settings.register_profile(
    "quick",
    max_examples=20,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("quick")


@pytest.fixture(scope="session")
def reference():
    """The folder of recorded traces and real data that is kept outside the project."""
    if not os.environ.get("JAXRL_REFERENCE"):
        pytest.skip("JAXRL_REFERENCE is not set")
    return Path(os.environ["JAXRL_REFERENCE"])


@pytest.fixture(scope="module", autouse=True)
def room_for_programs():
    compiled.make_room()


@pytest.fixture(scope="session", autouse=True)
def own_compilation_cache(tmp_path_factory):
    """Commands share compiled programs with one another, and never with the user's own cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield
