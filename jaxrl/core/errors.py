"""The errors that the command prints as one message, with no traceback."""

import difflib
from collections.abc import Iterable


class UserError(ValueError):
    """A mistake in a setting or a file. The message names the cause and the remedy."""


class DivergedError(RuntimeError):
    """Training produced numbers that are not finite."""


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence naming the known name nearest to a mistyped one, or listing the choices."""
    choices = sorted(known)
    by_lower_case = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(name.lower(), by_lower_case, n=1)
    if nearest:
        return f"Did you mean '{by_lower_case[nearest[0]]}'?"
    return f"Choose from: {', '.join(choices)}." if choices else "There are none to choose from."
