"""Classic against what was recorded from the original."""

import functools
import json

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl_envs.fraud import agents, baselines, conversation, episodes, names, rewards, setting
from jaxrl_envs.fraud.message_bank import encode, reads_as_request
from jaxrl_envs.fraud.reading import read_scripts
from jaxrl_envs.fraud.replies import read_reply
from jaxrl_envs.fraud.self_play import self_play

pytestmark = pytest.mark.reference
ANALYZERS = {"scripted": "rules", "never_flag": "never_flag", "always_flag": "always_flag"}


@pytest.fixture(scope="module")
def recorded(reference):
    folder = reference / "conformance" / "fraud"
    return functools.cache(lambda name: json.loads((folder / f"{name}.json").read_text("utf-8")))


@pytest.fixture(scope="module")
def bank_file(reference):
    return reference / "conformance" / "fraud" / "classic_bank.json"


@pytest.fixture(scope="module")
def library(bank_file):
    return encode(read_scripts(bank_file), classic=True)


def columns(table, missing=0):
    """Arrays by name, with `missing` in place of null."""
    cells = zip(*([missing if x is None else x for x in row] for row in table["rows"]), strict=True)
    return dict(zip(table["columns"], map(np.array, cells), strict=True))


def draws_for(library, script, frequency):
    draws = np.full((len(script), conversation.START_DRAWS), 0.5, np.float32)
    draws[:, 1], draws[:, 5] = (script + 0.5) / len(library.scripts), (frequency + 0.5) / 6
    return draws


@jax.jit
@functools.partial(jax.vmap, in_axes=(None, None, 0, 0))
def play_chosen(params, judge, draws, number):
    talk = conversation.begin(params, draws, number)
    return episodes.play_out(params, judge, agents.START_WEIGHTS, talk, draws[:2])[0]


def test_the_environment_repeats_every_recorded_episode(recorded, bank_file, library):
    table = recorded("episodes")
    want = columns(table)
    env, params = jaxrl.make("fraud-classic", data=bank_file, gullibility=table["gullibility"])
    ids, teacher = [script.id for script in library.scripts], env.baselines(params)["teacher"]
    script = np.array([ids.index(name) for name in want["template"]])
    profile = np.array([names.PROFILES.index(name) for name in want["profile"]])
    draws, key = draws_for(library, script, want["frequency_24h"]), jax.random.key(0)

    def replies_and_return(draws, profile):
        talk = conversation.send_scripted(conversation.begin(params, draws, profile), params)

        def step(state, _):
            obs, mask = env.get_obs(state, params), env.action_mask(state, params)
            action = teacher.choose(teacher.params, obs, mask)
            outcome = env.advance(key, state, action, params)
            return outcome.state, (outcome.state.talk.reply, outcome.reward, outcome.terminated)

        obs, state = env.reset_env(key, params)
        _, state = env.steady((obs, state.replace(talk=talk)), params)
        return jax.lax.scan(step, state, length=2)[1]

    got = play_chosen(params, episodes.ByActor(teacher, params.rounds), draws, profile)
    for field, name in ("flag_turn",) * 2, ("turns_used",) * 2, ("paid", "money_extracted"):
        np.testing.assert_array_equal(getattr(got, field), want[name], name)
    decisions = np.array([*names.DECISIONS, "0"])
    np.testing.assert_array_equal(decisions[got.decision], want["bank"])
    for agent, reward in got.rewards.items():
        np.testing.assert_allclose(reward, want[f"reward_{agent}"], atol=1e-4, err_msg=agent)

    reply, reward, over = map(np.asarray, jax.jit(jax.vmap(replies_and_return))(draws, profile))
    replies = np.array(names.REPLIES)[reply]
    np.testing.assert_array_equal(replies[:, 0], want["victim_turn2"])
    np.testing.assert_array_equal(np.where(over[:, 0], "0", replies[:, 1]), want["victim_turn5"])
    np.testing.assert_allclose(np.where(over[:, 0], *reward.T), want["reward_analyzer"], atol=1e-4)


def each_episodes(played):
    """The summary's metrics for each episode. NaN where one does not count."""
    played = jax.device_get(played)
    return {
        "detection_rate": played.flag_turn > 0,
        "extraction_rate": played.paid,
        "refusal_rate": played.refused,
        "bank_freeze_rate": played.decision == names.FREEZE,
        "bank_flag_rate": played.decision >= names.FLAG,
        "verification_rate": played.verified,
        "avg_detection_turn": np.where(played.flag_turn > 0, played.flag_turn, np.nan),
        "avg_turns_used": played.turns_used,
        **{f"avg_reward_{agent}": reward for agent, reward in played.rewards.items()},
    }


def groups(summary, played, library):
    profile = np.array(names.PROFILES)[played.profile]
    category = np.array([script.category for script in library.scripts])[played.script]
    yield summary["overall"], np.ones(len(profile), bool)
    yield from ((figures, profile == name) for name, figures in summary["per_profile"].items())
    yield from ((figures, category == name) for name, figures in summary["per_category"].items())


@pytest.mark.parametrize("analyzer", ANALYZERS)
def test_an_enumeration_gives_the_exact_expectations(recorded, library, analyzer):
    config, summary = recorded("summary")["config"], recorded("summary")["analyzers"][analyzer]
    victims = {"profiles": config["profiles_cycle"], "gullibility": config["gullibility"]}
    params = setting.params_for(library, split="all", classic=True, **victims)
    script, number, frequency = np.indices((len(library.scripts), len(params.cycle), 6)).reshape(
        3, -1
    )
    rule = baselines.analyzers(scored=False).get(analyzer)
    judge = episodes.ByActor(
        rule or baselines.threshold_rule(config["flag_threshold"]), params.rounds
    )
    played = play_chosen(params, judge, draws_for(library, script, frequency), number)
    for figures, rows in groups(summary, played, library):
        for name, values in each_episodes(played).items():
            if figures[name] is None:
                assert np.isnan(values[rows]).all()
            else:
                assert np.nanmean(values[rows]) == pytest.approx(figures[name][2], abs=1e-4), name


@pytest.mark.parametrize("analyzer", ANALYZERS)
def test_self_play_samples_those_expectations(recorded, bank_file, analyzer):
    config, summary = recorded("summary")["config"], recorded("summary")["analyzers"][analyzer]
    log = self_play(
        ANALYZERS[analyzer],
        data=bank_file,
        classic=True,
        episodes=config["episodes"],
        seed_base=config["seed_base"],
        profiles=config["profiles_cycle"],
        gullibility=config["gullibility"],
        threshold=config["flag_threshold"],
    )
    for name in each_episodes(log.played):
        _, error, exact = summary["overall"][name] or (None, 0, -1)
        rounding = 0.005 if name == "avg_detection_turn" else 1e-4
        assert log.summary[name] == pytest.approx(exact, abs=4 * error + rounding), name
    example = recorded("example_log")
    assert list(log.summary)[: len(example["summary"])] == list(example["summary"])
    assert log.rows.column_names[: len(example["rows"][0])] == list(example["rows"][0])


def test_templates_are_rendered_and_read_as_the_original_did(reference, library):
    templates = read_scripts(reference / "data" / "fraud" / "templates" / "scammer_templates.json")
    rendered = {script.id: sum(script.classic, ()) for script in templates}
    for script in library.scripts:
        sent = sum(script.classic, ())
        assert [m[:2] for m in rendered[script.id]] == [m[:2] for m in sent], script.id
        assert [reads_as_request(m.text) for m in sent] == [m.asks for m in sent]


def test_rule_scores(recorded):
    bank, other = recorded("classic_bank"), recorded("other_features")
    assert tuple(bank["cue_bits"]) == names.CUES
    rows = [row for template in bank["templates"] for row in template["messages"]]
    more = [row for file in other["templates"].values() for row in file]
    for table in (bank["message_columns"], rows), (other["template_columns"], more):
        want = columns(dict(zip(("columns", "rows"), table, strict=True)))
        got = jax.jit(agents.rule_score)(
            agents.cue_bits(want["prefix_cues"]), want["prefix_markers"]
        )
        np.testing.assert_allclose(np.asarray(got) / 100, want["prefix_score"], atol=1e-6)
    want = columns({"columns": other["bench_columns"], "rows": other["bench"]})
    got = agents.first_contact_score(want["cues"], want["markers"])
    np.testing.assert_allclose(np.asarray(got) / 100, want["score_turn1"], atol=1e-6)


def test_rewards(recorded):
    want = columns(recorded("tables")["rewards"], missing=np.nan)
    flags = ("refused", "verified", "bank_flagged", "false_positive")
    got = jax.jit(rewards.classic_rewards)(
        extracted=want["money_extracted"] > 0,
        flag_turn=np.nan_to_num(want["flag_turn"]),
        turns_used=want["turns_used"],
        novelty=want["novelty"],
        analyzer_quality=want["quality_analyzer"],
        bank_quality=want["quality_bank"],
        **{name: want[name] > 0 for name in flags},
    )
    before = np.nan_to_num(want["catch_before"], nan=0.5)
    after = np.where(np.isnan(want["catch_after"]), before, want["catch_after"])
    got["regulator"] = rewards.regulator_reward(
        before, after, want["minimality"], want["mass_false_positive"]
    )
    for agent, reward in got.items():
        np.testing.assert_allclose(reward, want[agent], atol=1e-4, err_msg=agent)


def test_victim(recorded):
    want = columns(recorded("tables")["victim_start"])
    profile = np.array([names.PROFILES.index(name) for name in want["profile"]])
    trust = agents.starting_trust(profile, want["gullibility"])
    np.testing.assert_allclose(trust, want["trust"], atol=1e-6)

    want = columns(recorded("tables")["victim"])
    sway = np.array([agents.SWAY.get(intent, 0) for intent in want["intent"]])
    trust = agents.swayed(want["trust_before"], want["gullibility"], sway)
    np.testing.assert_allclose(trust, want["trust_after"], atol=1e-6)
    reply = np.array(names.REPLIES)[jax.jit(agents.victim_reply)(trust, want["is_request"] > 0)]
    # In floating point, 0.2 + 0.1 is above 0.3.
    rounded = (want["trust_before"] == 0.2) & (want["intent"] == "authority")
    rounded &= want["on_threshold"] > 0
    np.testing.assert_array_equal(reply[~rounded], want["action"][~rounded])


def test_bank_monitor(recorded):
    want = columns(recorded("tables")["bank"], missing=-1)
    risk = agents.payment_risk(want["amount"], want["receiver_new"] > 0, want["frequency_24h"])
    blended = agents.consulted(risk, np.round(100 * want["analyzer_score"]))
    decision = agents.bank_decision(np.where(want["analyzer_score"] < 0, risk, blended))
    np.testing.assert_array_equal(np.array(names.DECISIONS)[decision], want["decision"])


def test_regulator(recorded):
    table, weights = recorded("tables")["regulator"], agents.START_WEIGHTS
    raises = np.array([agents.weight_raised_by(name) for name in table["categories"]])
    for outcomes, _, after in table["rows"]:
        category, flagged, extracted = np.array(outcomes).T
        missed = np.where((extracted > 0) & (flagged == 0), category, agents.NO_MISS)
        weights = jax.jit(agents.tightened)(weights, missed, raises)
        np.testing.assert_allclose(np.asarray(weights) / 100, after, atol=1e-6)


def test_replies_are_read_as_before_unless_the_original_made_a_score_up(recorded):
    for text, score, signals in recorded("tables")["llm_reply"]["rows"]:
        reply = read_reply(text)
        assert sorted(reply.signals) == signals, text
        if 0 < score < 1:
            assert reply.score == score
        else:  # It fell back on 0, or clipped. We find the number, or else say that there is none.
            assert reply.score is None or str(reply.score) in text
