"""The environment contract, its registry, and rollouts."""

from jaxrl.core.imports import postponed

# gymnax imports these only to render, and they take longer to load than a small run takes to train.
with postponed("seaborn", "matplotlib.pyplot"):
    import gymnax  # noqa: F401
