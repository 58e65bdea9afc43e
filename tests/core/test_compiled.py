import subprocess
import sys

import pytest

# In a process of its own, so that the other tests keep their programs.
SESSION = """
import jax
from jaxrl.core import compiled

traces = []
double = jax.jit(lambda x: traces.append(x) or 2 * x)
for compiled.CROWDED in (10**9, 10**9, 0):
    compiled.make_room()
    double(1)
    print(len(traces))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits memory maps")
def test_programs_are_dropped_only_when_they_crowd_the_process():
    assert subprocess.check_output([sys.executable, "-c", SESSION]).split() == [b"1", b"1", b"2"]
