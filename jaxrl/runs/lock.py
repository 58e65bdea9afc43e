"""One writer for each run folder.

On one machine the system's file lock settles it, and dies with its holder. A synced folder does not
carry such locks between machines, so the holder also keeps changing a file for them to watch.
"""

import contextlib
import errno
import itertools
import logging
import socket
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import filelock

from jaxrl.core.errors import UserError

log = logging.getLogger("jaxrl")

LOCK, PULSE = ".lock", ".pulse"
BEAT_SECONDS = 2.0
WATCHED_BEATS = 5
# A pulse as old as this is not watched at all. It allows for clocks that disagree.
DEAD_SECONDS = 600


@contextlib.contextmanager
def held(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        locked = True
        try:
            lock = filelock.FileLock(folder / LOCK, fallback_to_soft=False)
            stack.enter_context(lock.acquire(blocking=False))
        except filelock.Timeout:
            raise UserError(f"Another process is writing to {folder}.") from None
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
            locked = False
        _check_no_pulse(folder / PULSE, known_dead=socket.gethostname() if locked else None)
        with _beating(folder / PULSE):
            yield


def _check_no_pulse(path: Path, known_dead: str | None) -> None:
    try:
        seen, age = path.read_bytes(), time.time() - path.stat().st_mtime
        machine = seen.decode(errors="replace").rpartition(" ")[0]
        if machine == known_dead or age > DEAD_SECONDS:
            return
        log.warning("Checking that the machine %r no longer writes to %s.", machine, path.parent)
        for _ in range(WATCHED_BEATS):
            time.sleep(BEAT_SECONDS)
            if path.read_bytes() != seen:
                raise UserError(f"Another process, on {machine!r}, is writing to {path.parent}.")
    except FileNotFoundError:
        return


@contextlib.contextmanager
def _beating(path: Path) -> Iterator[None]:
    done, count = threading.Event(), itertools.count()
    path.write_bytes(b"")

    def beat() -> None:
        with contextlib.suppress(OSError), path.open("r+b") as file:  # The disk may be full.
            file.write(f"{socket.gethostname()} {next(count)}".encode())

    def keep_beating() -> None:
        while not done.wait(BEAT_SECONDS):
            beat()

    beat()
    heart = threading.Thread(target=keep_beating, daemon=True)
    heart.start()
    try:
        yield
    finally:
        done.set()
        heart.join()
        with contextlib.suppress(OSError):
            path.unlink()
