"""The `jaxrl trictrac` commands. Building the parser must import nothing heavy."""

from typing import Any


def add_commands(subparsers: Any) -> None:
    subparsers.add_parser("trictrac")
