"""Breaking a run off, and comparing it with an unbroken one."""

import contextlib
import json
import os
import signal

import chex
import pytest

from jaxrl.runs import catalogue, checkpoints, loop
from jaxrl.runs.folder import RunFolder


def final_state(path):
    folder = RunFolder.open(path)
    last = catalogue.read(folder.recipe)["stages"][-1]
    return checkpoints.load(folder.checkpoints(last)[0])[0]


def assert_same_run(path, expected):
    chex.assert_trees_all_equal(final_state(path), final_state(expected.path))
    assert (path / "metrics.jsonl").read_text() == (expected.path / "metrics.jsonl").read_text()
    assert json.loads((path / "summary.json").read_text())["results"] == expected.results


def interrupt_at(monkeypatch, stage, update, group=None):
    advance = loop.StageLoop._advance

    def advance_then_signal(self, updates):
        results = advance(self, updates)
        here = group is None or self.folder.path.name == str(group)
        if here and (self.name, self.position.update) == (stage, update):
            os.kill(os.getpid(), signal.SIGINT)
        return results

    monkeypatch.setattr(loop, "CHUNK_SECONDS", 0)
    monkeypatch.setattr(loop.StageLoop, "_advance", advance_then_signal)


@contextlib.contextmanager
def broken_off(stage, update, group=None):
    """The block must be stopped by Ctrl-C at that update."""
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt, match="resume"):
        interrupt_at(patch, stage, update, group)
        yield
