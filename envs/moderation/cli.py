"""The `jaxrl moderation` commands. Building the parser must import nothing heavy."""

import argparse
from typing import Any

from .prepare_columns import COLUMNS, NO_COLUMN


def add_commands(subparsers: Any) -> None:
    """Adds `moderation` and its subcommands to the result of `add_subparsers`."""
    summary = "work with chat logs"
    parser = subparsers.add_parser("moderation", help=summary, description=summary)
    commands = parser.add_subparsers(dest="moderation_command", metavar="COMMAND", required=True)
    _add_prepare(commands)


def _add_prepare(commands: Any) -> None:
    summary = "split and score a chat log, ready for training"
    parser = commands.add_parser("prepare", help=summary, description=summary)
    parser.add_argument("log", metavar="LOG", help="a CSV, TSV, JSON Lines or Parquet file")
    parser.add_argument("--out", metavar="DATA", required=True, help="the folder to write")
    parser.add_argument(
        "--scorer",
        choices=("auto", "column", "fit"),
        default="auto",
        help="use the score column, or fit a scorer to the labels "
        "(auto: the column, unless it is absent or only repeats the labels)",
    )
    parser.add_argument(
        "--group-by",
        choices=("auto", "language", "script"),
        default="auto",
        help="what the parity limit compares (auto: language if the log has that column)",
    )
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="fixes the split")
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier prepared log")
    columns = parser.add_argument_group(
        "columns", f"Each is found by its usual names. Give '{NO_COLUMN}' to ignore one."
    )
    for role, (meaning, usual) in COLUMNS.items():
        examples = ", ".join(usual.split()[:3])
        columns.add_argument(f"--{role}-column", metavar="NAME", help=f"{meaning} ({examples}...)")
    parser.set_defaults(run=_prepare)


def _prepare(args: argparse.Namespace) -> None:
    from .prepare import prepare

    prepared = prepare(
        args.log,
        args.out,
        columns={role: getattr(args, f"{role}_column") for role in COLUMNS},
        scorer=args.scorer,
        group_by=args.group_by,
        seed=args.seed,
        overwrite=args.overwrite,
    )
    print(prepared)
