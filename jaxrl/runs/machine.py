"""Process-wide JAX settings, changed only when asked for."""

import logging
import os
from pathlib import Path

import jax

log = logging.getLogger("jaxrl")

CACHE_BYTES = 2**31


def setup() -> None:
    """Make each CPU core a JAX device, and keep compiled programs on disk.

    Call it before JAX computes anything, and so before gymnax is imported. Whatever you have set
    yourself, through JAX's configuration or its environment variables, stays as it is.
    """
    _use_every_core()
    _cache_compilations()


def _use_every_core() -> None:
    chosen = "xla_force_host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    if chosen or jax.config.values["jax_num_cpu_devices"] > 0:
        return
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    try:
        jax.config.update("jax_num_cpu_devices", cores or 1)
    except RuntimeError:
        if jax.default_backend() == "cpu":
            log.warning(
                "JAX has already started, so jaxrl.setup() cannot give it every core. "
                "Call it right after `import jaxrl`, before importing gymnax or anything from jaxrl."
            )


def _cache_compilations() -> None:
    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxrl"
    try:
        # Whoever can write to the cache can run code as its owner.
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        log.warning("Compiled programs will not be cached: %s.", error)
        return
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_compilation_cache_max_size", CACHE_BYTES)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
