"""From the actions and masks that a file spells out to indices, flags and bounds."""

from collections.abc import Iterable, Sequence

import numpy as np

from jaxrl.core.actions import ActionSpec, Continuous, Discrete
from jaxrl.core.errors import UserError, suggest
from jaxrl.data.dataset import Source
from jaxrl.data.dataset_settings import DatasetSettings
from jaxrl.data.tables import Table
from jaxrl.policies.columns import Columns, label_key

MAX_ACTIONS = 10_000
MAX_FRACTIONAL_CHOICES = 50
_FLAGS = {"0": False, "1": True, "false": False, "true": True}


def numbered(size: int) -> tuple[str, ...]:
    return tuple(map(str, range(size)))


def natural_order(names: Iterable[str]) -> list[str]:
    """Sorted as numbers if all are numbers, and otherwise as text."""
    names = list(names)
    try:
        return sorted(names, key=float)
    except ValueError:
        return sorted(names, key=label_key)


def choice_names(
    seen: Iterable[str],
    source: Source,
    settings: DatasetSettings,
    columns: Columns | None,
    actions: ActionSpec | None,
) -> tuple[str, ...]:
    """The name of each action index, given the spellings `seen` in the file."""
    if columns is not None:
        return columns.action_names
    if names := settings.action_names:
        if len(set(map(label_key, names))) < len(names):
            raise UserError("'dataset.action_names' names an action twice. Remove one.")
        return names
    spellings = {label_key(name): name for name in sorted(seen, reverse=True) if name}
    whole = all(key.isdecimal() for key in spellings)
    if isinstance(actions, Discrete):
        if not whole:
            raise UserError(
                f"{source.path} names its actions, and the environment or policy numbers them. "
                f"List the {actions.size} names in their order in 'dataset.action_names'."
            )
        return numbered(actions.size)
    fractions = sum(
        key.lstrip("-").replace(".", "", 1).isdecimal() and "." in key for key in spellings
    )
    if len(spellings) > MAX_ACTIONS or fractions > MAX_FRACTIONAL_CHOICES:
        raise UserError(
            f"{source.path} has {len(spellings):,} different actions, too many to be choices. If "
            f'the action is an amount, name it in a list: dataset.action = ["{settings.action}"].'
        )
    return tuple(natural_order(spellings if whole else spellings.values()))


def places(labels: Iterable[str], names: Sequence[str]) -> np.ndarray:
    """Each label's index among the names, or -1."""
    known = {label_key(name): place for place, name in enumerate(names)}
    return np.array([known.get(label_key(label), -1) for label in labels], np.int32)


def indices(
    codes: np.ndarray, labels: Sequence[str], names: Sequence[str], row: np.ndarray, source: Source
) -> np.ndarray:
    """int32 `[N]` from `codes` into `labels`. `row` `[N]` is each one's row in the file."""
    action = places(labels, names)[codes]
    if (unknown := action < 0).any():
        label = labels[codes[unknown.argmax()]]
        problem = "the action is missing. Fill it in or remove the row."
        if label:
            hint = suggest(label, names) if len(names) <= 50 else ""
            problem = f"the action '{label}' is not among the {len(names)} known ones. {hint}"
        raise source.error(row[unknown.argmax()], problem.strip())
    return action


def bounds(action: np.ndarray) -> Continuous:
    """The range of the logged actions `[N, size]`, for files that record no bounds."""
    return Continuous(tuple(action.min(axis=0).tolist()), tuple(action.max(axis=0).tolist()))


def allowed(
    rows: np.ndarray, codes: np.ndarray, labels: list[str], size: int
) -> dict[str, np.ndarray]:
    """From `Table.lists`, whether each of `size` rows lists each label."""
    flags = np.zeros((len(labels), size), bool)
    flags[codes, rows] = True
    return dict(zip(labels, flags, strict=True))


def mask_of(listed: dict[str, np.ndarray], names: Sequence[str], size: int) -> np.ndarray:
    """bool `[size, A]`. A listed action that is not among the names could never be chosen."""
    mask = np.zeros((size, len(names)), bool)
    for flags, place in zip(listed.values(), places(listed, names), strict=True):
        if place >= 0:
            mask[:, place] |= flags
    return mask


def read_mask(table: Table, mask: str | tuple[str, ...]) -> np.ndarray | dict[str, np.ndarray]:
    """Flags `[N, A]` in the order of the actions, or `allowed` if the file lists them by name."""
    if not isinstance(mask, str):
        return np.stack([table.flags(name) for name in mask], axis=1)
    rows, codes, labels = table.lists(mask)
    lengths = np.bincount(rows, minlength=len(table))
    table.require(lengths > 0, mask, "no action is allowed. List the allowed ones, as in a|b.")
    if len(labels) > MAX_ACTIONS:
        raise table.error(0, mask, f"the column lists over {MAX_ACTIONS:,} different actions.")
    keys = [label_key(label) for label in labels]
    if set(keys) <= set(_FLAGS) and (lengths == lengths[0]).all() and lengths[0] > 1:
        flags = np.array([_FLAGS[key] for key in keys])[codes].reshape(len(table), -1)
        # [0, 1] on every row lists two actions. Anything else of that shape is flags.
        if flags.shape[1] > 2 or not (flags == [False, True]).all():
            return flags
    return allowed(rows, codes, labels, len(table))
