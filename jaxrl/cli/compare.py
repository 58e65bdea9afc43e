"""The command `compare`."""

import argparse
from typing import Any


def add_commands(commands: Any) -> None:
    summary = "draw runs' learning curves together, and write the table behind them"
    parser = commands.add_parser("compare", help=summary, description=f"{summary.capitalize()}.")
    parser.add_argument("folders", nargs="+", metavar="DIR", help="a run or a sweep")
    parser.add_argument("--out", metavar="FILE", help="a new .png or .pdf (default: compare.png)")
    parser.add_argument("--metric", default="return", help="a key of metrics.jsonl")
    parser.add_argument(
        "--label", action="append", default=[], metavar="TEXT", help="one for each DIR, in order"
    )
    parser.set_defaults(run=_compare)


def _compare(options: argparse.Namespace) -> None:
    from jaxrl.runs.compare import compare

    made = compare(*options.folders, out=options.out, metric=options.metric, labels=options.label)
    print(f"Saved {made.picture} and {made.table}")
