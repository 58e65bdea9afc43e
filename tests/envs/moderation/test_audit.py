import json

import numpy as np
import pytest
from moderation_runs import chat_frame, untrained_run
from scipy import stats

from jaxrl.cli.main import main
from jaxrl_envs.moderation import audit_figures, baselines, reactive
from jaxrl_envs.moderation.audit import audit
from jaxrl_envs.moderation.audit_figures import Decisions, rate
from jaxrl_envs.moderation.dataset import LANGUAGES
from jaxrl_envs.moderation.prepare import prepare
from jaxrl_envs.moderation.scenarios import newcomer_threshold, play_scenarios
from jaxrl_envs.moderation.sentences import SENTENCES


def test_intervals_are_exact_for_lone_messages_and_cover_for_alike_threads():
    everyone = np.ones(200, bool)
    for count in (0, 7, 200):
        ours = rate(np.arange(200) < count, everyone, np.arange(200))
        exact = stats.binomtest(count, 200).proportion_ci()
        assert (ours["low"], ours["high"]) == pytest.approx(exact, rel=0.01)

    rng, thread = np.random.default_rng(0), np.arange(2000) // 20
    events = (rng.random(2000) < rng.beta(0.3, 2.7, 100)[thread] for _ in range(300))
    found = [rate(event, thread >= 0, thread) for event in events]
    assert np.mean([own["low"] < 0.1 < own["high"] for own in found]) > 0.92


def test_parity_needs_evidence_either_way():
    sizes, wrongful = (5000, 1000, 100, 20), (100, 150, 6, 10)
    language = np.repeat(np.arange(4), sizes)
    action = np.concatenate([np.arange(n) < k for n, k in zip(sizes, wrongful, strict=True)])
    rows = np.arange(len(language))
    table = Decisions(rows, rows, rows * 0.0, rows * 0, language, action.astype(int), rows * 0)
    found = audit_figures.summarise(table, "abcd", 1.5)
    verdicts = [own["parity"]["verdict"] for own in found["languages"].values()]
    assert verdicts == ["within", "over", "cannot tell", "too few"]
    assert found["miss_rate"]["mean"] is None


def test_toxic_runs_are_each_authors_own():
    author, score = np.array([0, 1, 0, 1, 0, 0]), np.array([0.9, 0.9, 0.9, 0.1, 0.1, 0.9])
    assert audit_figures.describe(author * 0, author, score)["toxic_runs"] == [0, 2, 1]


def test_the_teacher_passes_every_scenario_and_a_rule_that_only_deletes_does_not():
    env, none = reactive.make()[0], np.zeros(0, np.float32)

    def passed(actor):
        played = play_scenarios(env, actor, {"en": 0}, none)
        return {name for name, own in played.items() if own["en"]["passed"]}

    assert len(passed(baselines.teacher(3))) == 5
    deleter = baselines.threshold_rule([0.495, 0.695, 0.3], delete_only=True)
    assert passed(deleter) == {"rehabilitation", "bystander"}
    assert [newcomer_threshold(env, deleter, group, none) for group in (0, 1)] == [0.5, 0.7]


def test_the_command_counts_the_held_out_messages(tmp_path, capsys):
    frame = chat_frame()
    frame.to_csv(tmp_path / "chat.csv", index=False)
    log = prepare(tmp_path / "chat.csv", tmp_path / "data", scorer="fit").log
    run = untrained_run(tmp_path / "run", "moderation-classic", data=str(tmp_path / "data"))[0]
    assert main(["moderation", "audit", str(run)]) == 0
    assert "keyword_filter" in capsys.readouterr().out
    assert len(list(run.glob("audit-*.png"))) == 3

    report = json.loads((run / "audit.json").read_text())
    test = frame.assign(score=log.score)[log.split == 2]
    sanctions = {"keyword_filter": test.text.str.contains("idiot")}
    sanctions["static_threshold"] = test.score > 0.5
    for name, sanctioned in sanctions.items():
        for language, own in report["results"][name]["languages"].items():
            rows = test.language == language
            assert own["wrongful_rate"]["count"] == (rows & sanctioned & (test.toxic == 0)).sum()
            assert own["miss_rate"]["count"] == (rows & ~sanctioned & (test.toxic == 1)).sum()
            assert own["miss_rate"]["of"] == test.toxic[rows].sum()
    policy = report["results"]["policy"]
    assert np.trace(policy["actions_by_oracle"]) == policy["agreement"]["count"]
    assert {len(texts) for texts in SENTENCES.values()} == {len(LANGUAGES)}
    insult = report["translations"]["sentences"]["insult"]
    assert insult["wide"] and insult["scores"][0] > insult["scores"][LANGUAGES.index("zh")]


@pytest.mark.slow
def test_with_no_log_the_audit_is_among_simulated_users(tmp_path):
    results = audit(untrained_run(tmp_path, "moderation")[0])["results"]
    # Benign scores are sigmoid(-3 + bias + 2z), and the static rule sanctions those above 0.5.
    for name, bias in {"en": 0, "hi": 1, "es": -1}.items():
        found = results["static_threshold"]["languages"][name]["wrongful_rate"]["mean"]
        assert found == pytest.approx(stats.norm.sf((3 - bias) / 2), abs=0.007)
    assert results["tuned_rule"]["wrongful_rate"]["low"] < 0.025
