import os
from pathlib import Path

import hypothesis
import pytest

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
