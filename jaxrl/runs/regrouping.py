"""Moving finished stages between folders that divide the same members differently."""

import collections
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jaxrl.runs import hosts
from jaxrl.runs.families import Member
from jaxrl.runs.folder import RunFolder, to_json, write_whole
from jaxrl.runs.groups import Results
from jaxrl.runs.saved import StageResult


class Holder(NamedTuple):
    """A folder and its members. If it is `labelled`, its lines of metrics name their trial."""

    folder: RunFolder
    members: Sequence[Member]
    labelled: bool = False


def move(
    sources: Sequence[tuple[Holder, Results]], targets: Sequence[Holder], names: Sequence[str]
) -> Iterator[Results]:
    """Give each target its members' lines and policies for those stages, and yield the results."""
    places = {
        member: (index, row)
        for index, (holder, _) in enumerate(sources)
        for row, member in enumerate(holder.members)
    }
    lines = _lines([holder for holder, _ in sources]) if hosts.is_first() else {}
    for target in targets:
        by_source = itertools.groupby(map(places.__getitem__, target.members), lambda at: at[0])
        parts = [(sources[index][1], [row for _, row in own]) for index, own in by_source]
        sizes = hosts.on_first(lambda target=target: _write(target, names, lines))  # type: ignore[misc]
        results = {}
        for name, size in zip(names, sizes, strict=True):
            result = StageResult.joined([(source[name], rows) for source, rows in parts])
            results[name] = dataclasses.replace(result, metrics_size=size)
            results[name].save(target.folder.policies(name))
        yield results


def _lines(holders: Sequence[Holder]) -> dict[tuple[str, Member], list[tuple[int, str]]]:
    """The update of each line, and its text from there on."""
    lines = collections.defaultdict(list)
    for holder in holders:
        for line in holder.folder.read_metrics():
            member = Member(line.pop("trial", holder.members[0].trial), line.pop("seed"))
            lines[line.pop("stage"), member].append((line["update"], to_json(line)[1:]))
    return lines


def _write(target: Holder, names: Sequence[str], lines: dict[Any, Any]) -> list[int]:
    """In the order that one group would have written. Returns the size after each stage."""
    texts = []
    for name in names:
        rows = []
        for member in target.members:
            label = member._asdict() if target.labelled else {"seed": member.seed}
            head = to_json({"stage": name, **label})[:-1]
            rows += [
                (update, f"{head}, {rest}\n") for update, rest in lines.get((name, member), ())
            ]
        texts.append("".join(text for _, text in sorted(rows, key=lambda row: row[0])))
    write_whole(target.folder.metrics, "".join(texts))
    return list(itertools.accumulate(map(len, texts)))
