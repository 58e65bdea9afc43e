"""JSON Lines in and out: one reply for each line that is not blank, in order."""

import json
from collections.abc import Iterator
from io import BufferedIOBase
from typing import Any, TextIO

from .live import Moderator

MAX_LINE_BYTES = 2**20
_READ_BYTES = 2**14  # bounds how long a reply waits for those that are saved with it


def serve(moderator: Moderator, source: BufferedIOBase, out: TextIO, errors: TextIO) -> None:
    """Answer until `source` ends. A reply is written once its decision is saved."""
    for batch in _batches(source):
        requests: dict[int, Any] = {}
        replies: dict[int, Any] = {}
        for number, line in batch:
            try:
                requests[number] = _parse(line)
            except ValueError as error:
                replies[number] = {"error": str(error)}
        replies |= zip(requests, moderator.answer(list(requests.values())), strict=True)
        for number, reply in sorted(replies.items()):
            if "error" in reply:
                reply = {"line": number, **reply}
                print(f"Line {number}: {reply['error']}", file=errors)
            out.write(json.dumps(reply) + "\n")
        out.flush()


def _parse(line: bytes) -> Any:
    if len(line) > MAX_LINE_BYTES:
        raise ValueError(f"The line is over {MAX_LINE_BYTES:,} bytes. Shorten it.")
    try:
        return json.loads(line.decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"The line is not JSON in UTF-8: {error}.") from None


def _batches(source: BufferedIOBase) -> Iterator[list[tuple[int, bytes]]]:
    """The numbered lines that have arrived. It never waits for more while it holds any."""
    rest, count = b"", 0
    while chunk := source.read1(_READ_BYTES):
        *lines, rest = (rest + chunk).split(b"\n")
        rest = rest[: MAX_LINE_BYTES + 1]
        if batch := [pair for pair in enumerate(lines, count + 1) if pair[1].strip()]:
            yield batch
        count += len(lines)
    if rest.strip():
        yield [(count + 1, rest)]
