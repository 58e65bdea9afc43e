"""Process-wide JAX settings, changed only when asked for."""

import logging
import os
from pathlib import Path

import jax
import jax.extend.backend

from jaxrl.core.errors import UserError

log = logging.getLogger("jaxrl")

CACHE_BYTES = 2**31


def setup() -> None:
    """Make each CPU core a JAX device, and keep compiled programs on disk.

    Call it early. A device count or a cache that you have set yourself stays as it is.
    """
    # Handing a call to another thread takes several times as long as a small policy takes to act.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    _use_every_core()
    _cache_compilations()


def join(coordinator: str | None, processes: int | None, process: int | None) -> None:
    """Join the other hosts of a run. JAX finds what is None from Slurm, MPI or the TPU."""
    if coordinator is not None and not coordinator.rpartition(":")[2].isdigit():
        raise UserError(f"--coordinator is '{coordinator}'. Give it as HOST:PORT.")
    # By default the coordinator would listen on every interface.
    local = coordinator is not None and coordinator.startswith(("localhost:", "127."))
    try:
        jax.distributed.initialize(
            coordinator, processes, process, coordinator_bind_address=coordinator if local else None
        )
    except ValueError as error:
        raise UserError(
            f"The other hosts cannot be joined: {error} Outside Slurm, MPI and TPU slices, give "
            "--coordinator HOST:PORT, --processes N and --process I."
        ) from None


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
