"""Print the hardware and its float32 matrix-product rate, as JSON."""

import json
import platform
import timeit
from pathlib import Path

import jax

from .processes import cores


def processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text(encoding="utf-8").splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or platform.machine())


def gigaflops(size: int) -> float:
    """The best of several products of two `[size, size]` matrices, on one device."""
    matrix = jax.random.normal(jax.random.key(0), (size, size))
    product = jax.jit(jax.numpy.matmul)
    times = timeit.repeat(lambda: product(matrix, matrix).block_until_ready(), number=1, repeat=12)
    return 2 * size**3 / min(times) / 1e9


if __name__ == "__main__":
    backend = jax.default_backend()
    machine = {
        "processor": processor(),
        "cores": cores(),
        "backend": backend,
        "device": f"{jax.device_count()} x {jax.devices()[0].device_kind}",
        "system": f"{platform.system()} {platform.machine()}, Python {platform.python_version()}",
        "gigaflops": gigaflops(2048 if backend == "cpu" else 8192),
    }
    print(json.dumps(machine))
