"""Several processes that train one run. All take the same steps; the first keeps the files."""

import contextlib
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxrl.core.errors import UserError


def several() -> bool:
    return jax.process_count() > 1


def is_first() -> bool:
    return jax.process_index() == 0


def gather(value: Any) -> list[Any]:
    """Every process's `value`, which must be JSON. All of them wait here for one another."""
    if not several():
        return [value]
    text = json.dumps(value).encode()
    longest = int(multihost_utils.process_allgather(np.int32(len(text))).max())
    # Few lengths, because each is a compiled program.
    padded = np.frombuffer(text.ljust(max(256, 1 << longest.bit_length())), np.uint8)
    return [json.loads(row.tobytes()) for row in multihost_utils.process_allgather(padded)]


def on_first(work: Callable[[], Any]) -> Any:
    """Let the first process do `work`. All get its result, or its refusal."""
    return _everywhere(work if is_first() else lambda: None)[0]


def share_out(work: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    """`[work(item) for item in items]`, with each process doing its part."""
    count, own = jax.process_count(), items[jax.process_index() :: jax.process_count()]
    parts = _everywhere(lambda: [work(item) for item in own])
    return [parts[index % count][index // count] for index in range(len(items))]


@contextlib.contextmanager
def entered_on_first(
    block: contextlib.AbstractContextManager[Any], other: Any = None
) -> Iterator[Any]:
    """Only the first process enters `block`. The rest get `other` in place of its value."""
    values = [other]
    with contextlib.ExitStack() as stack:
        on_first(lambda: values.append(stack.enter_context(block)))
        yield values[-1]


def _everywhere(work: Callable[[], Any]) -> list[Any]:
    """A process that stopped alone would leave the others waiting for it."""
    if not several():
        return [work()]
    outcome: tuple[Any, str | None]
    try:
        outcome = work(), None
    except (UserError, OSError) as error:
        outcome = None, str(error)
    results, errors = zip(*gather(outcome), strict=True)
    if any(errors):
        raise UserError(next(filter(None, errors)))
    return list(results)
