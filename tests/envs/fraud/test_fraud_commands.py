import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from untrained import random_policy, save_run

import jaxrl
from jaxrl.policies.networks import NetworkSettings
from jaxrl.runs.problem import Problem
from jaxrl_envs.fraud.analyzers import Analyzer
from jaxrl_envs.fraud.reading import SHIPPED, read_scripts
from jaxrl_envs.fraud.self_play import self_play

LOG = Path("logs/self_play.json")
FUNCTION = "def mine(conversations):\n    return [%s for texts in conversations]\n"


def test_the_log_is_plain_indented_json_that_agrees_with_its_summary(command):
    printed = command("self-play", "--episodes", 300, "--seed-base", 7, "--no-wandb")
    log = json.loads(LOG.read_text())
    assert LOG.read_text() == json.dumps(log, indent=2) + "\n"
    summary, rows = log.values()
    assert [(row["ep"], row["seed"]) for row in rows] == [(n, n + 7) for n in range(300)]
    for name, scam in ("detection_rate", True), ("false_alarm_rate", False):
        flags = [row["analyzer_flagged"] for row in rows if row["is_scam"] == scam]
        assert summary[name] == round(np.mean(flags), 4)
        assert f"{name:<27} {summary[name]}" in printed
    met = dict.fromkeys(row["category"] for row in rows if row["is_scam"])
    assert list(summary["per_category_detection"]) == list(met)
    rewards = [row["reward_analyzer"] for row in rows]
    assert summary["avg_reward_analyzer"] == pytest.approx(np.mean(rewards), abs=1e-4)
    assert list(summary["regulator_weights"].values()) != [0.25, 0.2, 0.35, 0.25]


def test_an_earlier_log_is_kept_and_another_file_is_left_alone(command, write):
    for episodes in 1, 2, 3:
        command("self-play", "--episodes", episodes, "--analyzer", "never_flag")
    logs = {p.name: json.loads(p.read_text())["summary"] for p in LOG.parent.iterdir()}
    assert [logs[f"self_play{n}.json"]["episodes"] for n in (".1", ".2", "")] == [1, 2, 3]
    assert logs[LOG.name]["avg_detection_turn"] == -1
    mine = write("mine.json", "{}")
    assert "not a self-play log" in command("self-play", "--log-path", mine, status=2)
    assert mine.read_text() == "{}"


def test_a_function_sees_each_conversation_so_far_once_and_can_be_an_oracle():
    openers, asked = {s.texts[0] for s in read_scripts() if s.scam}, []

    def oracle(conversations):
        asked.extend(map(tuple, conversations))
        return [float(texts[0] in openers) for texts in conversations]

    summary = self_play(oracle, episodes=5000).summary
    assert len(asked) == len(set(asked)) == summary["asked"] < 700
    assert all(texts[:-1] in asked for texts in asked if len(texts) > 1)
    figures = [summary[name] for name in ("detection_rate", "false_alarm_rate", "avg_money_lost")]
    assert figures == [1, 0, 0]
    assert self_play(oracle, episodes=5).summary["asked"] <= 15


def test_unreadable_replies_flag_in_self_play():
    mute = Analyzer("mute", lambda conversations: [""] * len(conversations), lambda reply: None)
    with pytest.warns(match="gave no score"):
        summary = self_play(mute).summary
    assert summary["unreadable_replies"] == summary["asked"] > 0
    assert (summary["detection_rate"], summary["false_hold_rate"]) == (1, 0)


def test_novelty_wears_off_as_scripts_repeat():
    played = self_play("never_flag", episodes=9000, scam_share=1).played
    bonus = played.rewards["scammer"] - (played.paid * played.amount / 1e4 - 0.01 * played.sent)
    assert bonus[0] == pytest.approx(0.2 * (0.3 + played.characters[0] / 1000), abs=1e-5)
    assert (bonus[:20] > 0.05).sum() > 15 and (bonus[-1000:] > 0.05).sum() < 5


def test_score_counts_with_a_function_from_a_file(command, write):
    table = write(
        "m.csv", "text,label\nPay now,scam\nHello,scam\nPay day!,ham\nLunch?,ham\nHi,ham\n"
    )
    write("mine.py", FUNCTION % "'Pay' in texts[0]")
    lines = command("score", table, "--analyzer", "mine.py:mine").splitlines()
    assert " ".join(lines[3].split()) == "detection 1 of 2 50.0% 9.5% to 90.5%"
    assert " ".join(lines[4].split()) == "false alarms 1 of 3 33.3% 6.1% to 79.2%"
    cached = "score", table, "--analyzer", "mine.py:mine", "--json", "--cache-key", table
    counts = [json.loads(command(*cached, *more))["cached"] for more in ([], [], ["--no-cache"])]
    assert counts == [0, 5, 0]
    write("mine.py", FUNCTION % "float('nan')")
    assert "score nan" in command("score", table, "--analyzer", "mine.py:mine", status=2)


def test_fit_writes_a_detector_and_never_replaces_one(command):
    assert "cross-validated" in command("fit", SHIPPED, "--out", "new/d.npz")
    report = json.loads(command("score", SHIPPED, "--analyzer", "new/d.npz", "--json"))
    assert report["f1"]["mean"] > 0.9
    assert "already exists" in command("fit", SHIPPED, "--out", "new/d.npz", status=2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--episodes 0", "--episodes cannot be 0"),
        ("--seed-base -1", "--seed-base cannot be -1"),
        ("--threshold nan", "threshold cannot be nan"),
        ("--lora-path absent", "no adapter folder absent"),
        ("--lora-path .", "has no adapter_config.json"),
        ("--model a --classifier b", "only one of"),
        ("--analyzer rulez", "Did you mean 'rules'"),
        ("--analyzer absent.py:f", "Cannot load the analyzer 'absent.py:f'"),
        ("--analyzer json:absent", "Cannot load the analyzer"),
        ("--profiles senior,child", "Unknown victim profile 'child'"),
        ("--gullibility senior=nan", "gullibility of senior"),
        ("--data absent.json", "absent.json does not exist"),
        ("--consultation", "for classic"),
        ("--wandb-project a/b", "wandb_project"),
    ],
)
def test_a_mistake_is_named_and_writes_nothing(command, arguments, message):
    assert message in command("self-play", *arguments.split(), status=2)
    assert not list(Path().iterdir())


def test_a_tracker_that_fails_or_is_turned_off_stops_nothing(command, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "wandb", None)
    command("self-play", "--wandb-project", "trials", "--no-wandb")
    assert not caplog.text
    command("self-play", "--wandb-project", "trials")
    assert "without the tracker" in caplog.text and LOG.exists()


@pytest.mark.slow
def test_the_real_trackers_get_the_episodes(command, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for kind in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{kind}_DIR", str(tmp_path / "home"))
    wandb, _ = map(pytest.importorskip, ("wandb", "tensorboardX"))
    command("self-play", "--episodes", 12, "--wandb-project", "trials", "--tensorboard")
    wandb.teardown()
    assert "without the tracker" not in caplog.text
    for pattern in "wandb/offline-run-*/*.wandb", "tensorboard/*":
        (file,) = LOG.parent.glob(pattern)
        assert file.read_bytes().count(b"episodes/reward_scammer") >= 12


def test_help_imports_nothing_heavy():
    code = "import sys, jaxrl_envs.fraud.cli; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_a_run_is_refused_if_it_is_not_of_fraud_or_its_scripts_have_changed(command, tmp_path):
    env, params = jaxrl.make("fraud-classic")
    policy = random_policy(Problem(env, params).policy_spec(NetworkSettings()))
    other = save_run(tmp_path / "other", policy, env={"name": "moderation"})
    assert "holds no fraud analyzer" in command("score", SHIPPED, "--analyzer", other, status=2)
    options = {"name": "fraud-classic", "data": str(SHIPPED)}
    changed = save_run(tmp_path / "changed", policy, {"env.data": "0"}, env=options)
    assert "has changed since" in command("score", SHIPPED, "--analyzer", changed, status=2)
