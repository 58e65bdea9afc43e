import pytest


@pytest.fixture(scope="module")
def no_pictures():
    """Drawing its curves takes most of a tiny run's time."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("jaxrl.runs.curves.draw", lambda *_: None)
        yield
