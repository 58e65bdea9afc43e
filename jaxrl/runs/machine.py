"""Process-wide JAX settings, changed only when asked for."""

import logging
import os
from pathlib import Path

import jax
import jax.extend.backend

log = logging.getLogger("jaxrl")

CACHE_BYTES = 2**31


def setup() -> None:
    """Make each CPU core a JAX device, and keep compiled programs on disk.

    Call it early. Whatever you have set yourself, through JAX's configuration or its environment
    variables, stays as it is.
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
        # JAX has started, as it does when gymnax is merely imported. Its arrays outlive a restart,
        # but not their ties to particular devices.
        if jax.default_backend() != "cpu" or jax.process_count() > 1:
            return
        if any(array.committed for array in jax.live_arrays()):
            log.warning("jaxrl.setup() came too late to use every core. Call it before other work.")
            return
        jax.extend.backend.clear_backends()
        jax.config.update("jax_num_cpu_devices", cores or 1)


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
