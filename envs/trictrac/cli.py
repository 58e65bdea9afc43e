"""The `jaxrl trictrac` commands. Building the parser must import nothing heavy."""

import argparse
import random
from typing import Any

from jaxrl.core.errors import UserError

SEEDS = 2**32


def add_commands(subparsers: Any) -> None:
    """Adds `trictrac` and its subcommands to the result of `add_subparsers`."""
    summary = "the game of Trictrac"
    parser = subparsers.add_parser("trictrac", help=summary, description=summary)
    commands = parser.add_subparsers(dest="trictrac_command", metavar="COMMAND", required=True)
    summary = "play a game against a trained policy or a baseline"
    play = commands.add_parser("play", help=summary, description=summary)
    opponent = play.add_mutually_exclusive_group()
    opponent.add_argument("folder", metavar="RUN", nargs="?", help="a run trained on trictrac")
    opponent.add_argument(
        "--opponent", choices=("greedy", "first", "random"), help="a baseline (default: greedy)"
    )
    play.add_argument("--second", action="store_true", help="let the opponent start")
    play.add_argument("--seed", type=int, metavar="N", help="fixes the dice")
    play.set_defaults(run=_play)


def _play(options: argparse.Namespace) -> None:
    seed = random.randrange(1_000_000) if options.seed is None else options.seed
    if not 0 <= seed < SEEDS:
        raise UserError(f"--seed must be from 0 to {SEEDS - 1}, not {seed}.")

    import jaxrl

    jaxrl.setup()

    from . import terminal
    from .environment import Trictrac

    baseline = options.opponent or "greedy"
    known = Trictrac().actors("player", None)
    opponent = known[baseline] if options.folder is None else _trained(options.folder)
    print(f"Trictrac against {options.folder or baseline}, with --seed {seed}.")
    terminal.play(opponent, seat=int(options.second), seed=seed)


def _trained(folder: str) -> Any:
    import jaxrl

    from .observations import SIZE
    from .plays import ACTIONS

    policy = jaxrl.load(folder)
    if (policy.spec.observations.size, policy.spec.actions.size) != (SIZE, ACTIONS):
        raise UserError(f"{folder} was not trained on trictrac. Try `jaxrl train trictrac`.")
    return policy.greedy()
