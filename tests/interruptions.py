"""Breaking a run off, and comparing it with an unbroken one."""

import json
import os
import signal

import chex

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


def interrupt_at(monkeypatch, stage, update):
    advance = loop.StageLoop._advance

    def advance_then_signal(self, updates):
        results = advance(self, updates)
        if (self.name, self.position.update) == (stage, update):
            os.kill(os.getpid(), signal.SIGINT)
        return results

    monkeypatch.setattr(loop, "CHUNK_SECONDS", 0)
    monkeypatch.setattr(loop.StageLoop, "_advance", advance_then_signal)
