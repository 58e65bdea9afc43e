import json
import struct
import sys

import numpy as np
import pytest

from jaxrl.runs import trackers
from jaxrl.runs.trackers import TrackerSettings


class Recorder:
    def __init__(self):
        self.calls = []

    def log(self, section, step, figures):
        self.calls.append((section, step, figures))

    def summarise(self, figures):
        self.calls.append(figures)

    def close(self, *, finished):
        self.calls.append(finished)


class Broken(Recorder):
    def log(self, section, step, figures):
        raise ConnectionError("no route")


def track(folder, *own, **settings):
    with trackers.opened(TrackerSettings(**settings), folder, "trial", {"rate": 3}, own) as tracker:
        tracker.log("bc", 50, {"loss": np.float32(0.5), "return": np.nan})
        tracker.log("ppo", 10, {"return": 7})
        tracker.summarise({"ppo": {"mean": 9.0, "low": None, "note": "text"}})


def test_a_failing_tracker_is_reported_once_and_the_others_go_on(tmp_path, caplog):
    broken, working = Broken(), Recorder()
    track(tmp_path, broken, working)
    points = [("bc", 50, {"loss": 0.5}), ("ppo", 10, {"return": 7.0})]
    assert working.calls == [*points, {"ppo.mean": 9.0}, True]
    assert broken.calls == [True]
    assert caplog.text.count("no route") == 1
    assert not list(tmp_path.iterdir())


def test_a_missing_client_stops_nothing(tmp_path, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "wandb", None)
    track(tmp_path, wandb_project="trials")
    assert "without the tracker WeightsAndBiases" in caplog.text


def test_trackers_hear_of_an_interruption(tmp_path):
    own = Recorder()
    block = trackers.opened(TrackerSettings(), tmp_path, "trial", {}, [own])
    with pytest.raises(KeyboardInterrupt), block:
        raise KeyboardInterrupt
    assert own.calls == [False]


@pytest.mark.slow
def test_tensorboard_gets_every_point(tmp_path):
    events = pytest.importorskip("tensorboardX.proto.event_pb2")
    track(tmp_path, tensorboard=True)
    (file,) = (tmp_path / "tensorboard").iterdir()
    data, points = file.read_bytes(), []
    while data:  # A record is a length, a checksum, an event and a checksum.
        (size,) = struct.unpack("<Q", data[:8])
        event, data = events.Event.FromString(data[12 : 12 + size]), data[16 + size :]
        points += [(value.tag, event.step, value.simple_value) for value in event.summary.value]
    assert points == [("bc/loss", 50, 0.5), ("ppo/return", 10, 7), ("summary/ppo.mean", 0, 9)]


@pytest.mark.slow
def test_weights_and_biases_gets_every_point_offline(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for kind in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{kind}_DIR", str(tmp_path / "home"))
    wandb = pytest.importorskip("wandb")
    track(tmp_path, wandb_project="trials")
    wandb.teardown()
    assert "without the tracker" not in caplog.text
    (file,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    data, records = file.read_bytes()[7:], []
    while data:  # A record is a checksum, a length, a kind and a message.
        (size,) = struct.unpack("<H", data[4:6])
        records.append(wandb.proto.wandb_internal_pb2.Record.FromString(data[7 : 7 + size]))
        data = data[7 + size :]
    items = [item for r in records for item in (*r.history.item, *r.summary.update)]
    figures = {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}
    expected = {"bc/loss": 0.5, "bc/step": 50, "ppo/return": 7, "ppo/step": 10, "ppo.mean": 9}
    assert expected.items() <= figures.items()
    (run,) = (record.run for record in records if record.HasField("run"))
    assert (run.project, run.display_name) == ("trials", "trial")
    assert ("rate", "3") in [(item.key, item.value_json) for item in run.config.update]
