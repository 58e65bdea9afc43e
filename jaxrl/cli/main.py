"""The `jaxrl` command. Nothing heavy is imported until a subcommand runs."""

import argparse
import gc
import logging
import signal
import sys
import warnings
from collections.abc import Sequence
from importlib import metadata

from jaxrl.cli import collect, compare, estimate, export, runs
from jaxrl.core.errors import DivergedError, UserError


def parser() -> argparse.ArgumentParser:
    root = argparse.ArgumentParser(
        prog="jaxrl", description="Clone a rule, an expert or a log, then beat it."
    )
    root.add_argument("--version", action="version", version=metadata.version("jaxrl"))
    commands = root.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in (runs, compare, collect, estimate, export):
        module.add_commands(commands)
    for entry in metadata.entry_points(group="jaxrl.commands"):
        entry.load()(commands)
    return root


def main(arguments: Sequence[str] | None = None) -> int:
    """Return the exit status: 2 for a user's mistake, 1 for a failed run, 130 if interrupted."""
    options = parser().parse_args(arguments)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: logging.getLogger("jaxrl").warning(message)
            options.run(options)
    except (UserError, OSError, DivergedError) as error:
        print(f"jaxrl: {error}", file=sys.stderr)
        return 1 if isinstance(error, DivergedError) else 2
    except KeyboardInterrupt as interruption:
        print(str(interruption) or "Interrupted.", file=sys.stderr)
        return 130
    return 0


def script() -> int:
    """`main` for a process of its own."""
    # Imports and tracing make a million objects that live to the end. With the default settings the
    # collector walks them again and again, and once more at exit.
    gc.set_threshold(200_000, 10, 100)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # Orbax gives the root logger a handler that would prefix our warnings.
    logging.getLogger("jaxrl").addHandler(logging.StreamHandler())
    logging.getLogger("jaxrl").propagate = False
    status = main()
    gc.freeze()
    return status
