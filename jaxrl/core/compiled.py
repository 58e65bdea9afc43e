"""Keeping a long session from running out of room for compiled code."""

import sys
from pathlib import Path

import jax

# Linux gives a process 65,530 memory maps by default. A run's CPU programs take a few thousand,
# JAX keeps them for as long as their functions live, and past the limit its compiler crashes.
CROWDED = 30_000


def make_room() -> None:
    """Drop JAX's cached programs if there are very many. Those needed again are compiled again."""
    if sys.platform == "linux" and Path("/proc/self/maps").read_bytes().count(b"\n") > CROWDED:
        jax.clear_caches()
