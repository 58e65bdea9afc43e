import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.core import trees
from jaxrl.env import rollout
from jaxrl_envs.fraud import agents, baselines, conversation, episodes, scammer, setting
from jaxrl_envs.fraud.cues import find_cues
from jaxrl_envs.fraud.message_bank import encode
from jaxrl_envs.fraud.names import CATEGORIES, CUES, HOLD, PROFILES, SPLITS, WAIT, WARN
from jaxrl_envs.fraud.reading import read_scripts

COUNT = 6000


@pytest.fixture(scope="module")
def library():
    return encode(read_scripts())


@pytest.fixture(scope="module")
def play(library):
    def play(analyzer, *, count=COUNT, seed_base=0, adapts=False, **options):
        params = setting.params_for(library, **{"split": "all"} | options)
        rule = baselines.analyzers(scored=False).get(analyzer) or baselines.threshold_rule(
            *analyzer
        )
        judge = episodes.ByActor(rule, params.rounds)
        return episodes.play(params, judge, count, seed_base, adapts=adapts)

    return play


def lost(played):
    return (played.scam * played.paid * played.amount).sum()


@pytest.mark.parametrize(
    ("text", "cues"),
    [
        ("See you at lunch", set()),
        ("Share your OTP immediately", {"urgency", "info_cue"}),
        ("Share your O\u200bTP", {"info_cue"}),
        ("Your OTP is 482913", {"info_cue", "code_given"}),
        ("Open kyc-update.example", {"suspicious_link"}),
        ("See https://www.example.org/help", {"trusted_domain"}),
        ("See https://example.org.other.example/help", set()),
        ("Our company is in expansion", set()),
    ],
)
def test_cues(text, cues):
    assert {name for name in CUES if find_cues([text]).has(name)[0]} == cues


def test_the_shipped_bank_has_every_category_in_every_split_and_only_dummy_links(library):
    for split in range(3):
        own = [s for s, part in zip(library.scripts, library.split, strict=True) if part == split]
        assert {script.category for script in own if script.scam} == set(CATEGORIES)
        assert sum(not script.scam for script in own) >= 15
    words = [word.strip(".,") for texts in library.texts for word in texts[0].split()]
    assert all("example" in word for word in words if "://" in word or "@" in word)


def test_a_split_plays_only_its_own_scripts(play, library):
    for split in "train", "test":
        played, _ = play("teacher", split=split)
        own = np.flatnonzero(library.split == SPLITS.index(split))
        assert set(played.script) == set(own)


def test_a_short_benign_script_goes_on_with_lines_of_its_own_split(library):
    owner = np.repeat(np.arange(len(library.scripts)), library.bank.length)
    splits = library.split[owner[library.bank.script_lines]]
    assert (splits == library.split[:, None]).all()


@pytest.mark.parametrize("analyzer", ["never_flag", "always_flag"])
def test_nothing_but_the_text_depends_on_the_label(play, analyzer):
    scams, others = (play(analyzer, scam_share=share)[0] for share in (1, 0))
    assert scams.scam.all() and not others.scam.any()
    blind = [e._replace(scam=0, script=0, characters=0, rewards=0) for e in (scams, others)]
    chex.assert_trees_all_equal(*blind)


def test_a_warning_saves_money_and_a_hold_saves_all_of_it(play):
    never, warning, holding = (play(a)[0] for a in ("never_flag", "always_flag", (0, 0)))
    assert lost(holding) == 0 < lost(warning) < 0.5 * lost(never)
    for played, cost in (never, 0), (warning, 0.25), (holding, 0.75):
        np.testing.assert_allclose(played.rewards["analyzer"][~played.scam], -cost)


def test_the_rules_lie_between_blind_analyzers_and_an_oracle(play):
    returns = {
        name: play(name, count=80_000)[0].rewards["analyzer"].mean()
        for name in ("teacher", "always_flag", "never_flag")
    }
    oracle = play((0, 0))[0]
    assert not oracle.rewards["analyzer"][oracle.scam].any()
    assert max(returns["always_flag"], returns["never_flag"]) < returns["teacher"] < 0


def test_every_profile_can_lose_money_and_gullibility_moves_it(play):
    usual, _ = play("never_flag", scam_share=1)
    np.testing.assert_array_equal(usual.profile, np.arange(COUNT) % 3)
    paid = usual.paid.reshape(-1, 3).mean(0)
    assert 1 > paid[0] > paid[1] > paid[2] > 0
    wary, _ = play("never_flag", scam_share=1, gullibility={"senior": 0.5})
    assert wary.paid[::3].mean() < paid[0] / 2
    np.testing.assert_array_equal(wary.paid[1::3], usual.paid[1::3])


def test_an_episode_depends_on_its_seed_and_not_on_the_run(play):
    long, later = play("teacher", count=100_000)[0], play("teacher", seed_base=81_000)[0]
    chex.assert_trees_all_equal(trees.take(long, slice(81_000, 81_000 + COUNT)), later)


def window(missed=(), alarms=()):
    missed = np.array([*missed, *[agents.NO_MISS] * (10 - len(missed))])
    cues = np.array([*[0] * (10 - len(alarms)), *(1 << CUES.index(cue) for cue in alarms)])
    return agents.Case(missed, cues, (missed != agents.NO_MISS) | (cues > 0))


@pytest.mark.parametrize(
    ("before", "cases", "after"),
    [
        ([25, 20, 35, 25], window(missed=[3, 0, 0]), [25, 20, 40, 25]),
        ([25, 20, 35, 25], window(missed=[4, 1]), [25, 25, 35, 25]),
        ([25, 20, 100, 25], window(missed=[0]), [25, 20, 100, 25]),
        ([25, 20, 35, 25], window(missed=[1], alarms=["urgency"]), [20, 20, 35, 30]),
        ([40, 10, 35, 25], window(), [35, 15, 35, 25]),
    ],
)
def test_a_review(library, before, cases, after):
    assert jax.jit(agents.reviewed)(np.array(before), cases, library.bank.raises).tolist() == after


def test_the_regulator_adapts_as_if_the_episodes_were_played_in_turn(play, library):
    count = 90_000  # more than one batch
    played, weights = play("teacher", count=count, adapts=True)
    assert weights.shape == (count // 10 + 1, 4)
    # Where misses alone decide a review, it can be worked out from the episodes themselves.
    flagged = played.flag_turn > 0
    missed = np.where(
        played.scam & played.paid & ~flagged, library.bank.category[played.script], -1
    )
    missed, alarms = missed.reshape(-1, 10), (flagged & ~played.scam).reshape(-1, 10).any(1)
    plain = ~alarms & (missed >= 0).any(1)
    tighten = jax.jit(jax.vmap(agents.tightened, (0, 0, None)))
    expected = np.asarray(tighten(weights[:-1], missed, library.bank.raises))
    assert plain.mean() > 0.3
    np.testing.assert_array_equal(weights[1:][plain], expected[plain])
    assert np.abs(np.diff(weights, axis=0)).max() == 5
    assert lost(played) < 0.9 * lost(play("teacher", count=count)[0])


def test_in_the_environment_the_regulator_outlives_episodes_and_reviews_every_tenth():
    env, params = jaxrl.make("fraud", scam_share=1.0)
    actor, key = env.baselines(params)["never_flag"], jax.random.key(0)

    @jax.jit
    def run(params):
        lanes = rollout.start(env, params, actor, key, 8)
        return rollout.rollout(env, params, actor, lanes, key, 100)[1]

    steps = jax.device_get(run(params))
    finished = np.cumsum(steps.done, axis=0)[:-1]
    moved = np.diff(np.round(steps.obs["weights"], 2), axis=0).any(-1)
    due = steps.done[:-1] & (finished % 10 == 0)
    assert not (moved & ~due).any() and moved.sum() > 0.8 * due.sum() > 0
    assert not set(steps.obs) & {"scam", "category", "script", "amount", "profile"}


def test_a_spent_or_unknown_action_counts_as_waiting(library):
    params = setting.params_for(library)

    @jax.jit
    @jax.vmap
    def carried_out(action):
        talk = conversation.begin(params, jnp.zeros(conversation.START_DRAWS)).replace(warnings=2)
        return conversation.respond(talk, params, action, 0.5)[1].action

    assert carried_out(np.array([WARN, HOLD, 7, -1])).tolist() == [WAIT, HOLD, WAIT, WAIT]


def test_the_scammer_sends_only_unrepeated_scam_lines_of_its_category_and_split(library):
    game, params = jaxrl.make("fraud-game", scam_share=1.0)
    params = game.split(params, "test")

    @functools.partial(jax.vmap, in_axes=(0, None))
    def lines_said(key, params):
        def step(state, key):
            mask = game.action_mask(state, params) & (np.arange(scammer.NUM_ACTIONS) < scammer.QUIT)
            action = jax.random.categorical(key, jnp.where(mask, 0, -1e9)) * state.player
            return game.advance(key, state, action, params).state, None

        state = jax.lax.scan(step, game.reset(key, params)[1], jax.random.split(key, 6))[0]
        return state.said, state.talk.category

    said, category = jax.device_get(
        jax.jit(lines_said)(jax.random.split(jax.random.key(0), 200), params)
    )
    said, category = said[(said >= 0).all(1)], category[(said >= 0).all(1)]
    owner = np.repeat(np.arange(len(library.scripts)), library.bank.length)
    assert len(said) > 150 and all(len(set(row)) == 3 for row in said)
    assert all(library.scripts[script].scam for script in owner[said].ravel())
    assert (library.split[owner[said]] == SPLITS.index("test")).all()
    assert (library.bank.category[owner[said]] == category[:, None]).all()
    opens = np.diff(owner, prepend=-1)[said] > 0
    assert opens[:, 0].all() and not opens[:, 1:].any()
    assert library.bank.lines.asks[said[:, -1]].all()


def test_persuasive_lines_are_the_more_detectable(library):
    lines = library.bank.lines
    rules = agents.first_contact_score(lines.cues, lines.markers)
    assert np.corrcoef(lines.sway, rules)[0, 1] > 0.3


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("fraud-classic", {"profiles": ["senoir"]}, "Did you mean 'senior'"),
        ("fraud-classic", {"profiles": []}, "cycle is empty"),
        ("fraud-classic", {"gullibility": {PROFILES[0]: -1}}, "gullibility of senior"),
        ("fraud", {"scam_share": 0}, "env.scam_share"),
        ("fraud", {"scorer": "absent.npz"}, "no detector absent.npz"),
        ("fraud-scammer", {"analyzer": "techer"}, "Did you mean 'teacher'"),
    ],
)
def test_mistaken_options_are_named(name, options, message):
    with pytest.raises(jaxrl.UserError, match=message):
        jaxrl.make(name, **options)


@pytest.mark.slow
def test_ppo_beats_the_baselines_and_serves_as_an_analyzer(tmp_path):
    from jaxrl_envs.fraud.scoring import score
    from jaxrl_envs.fraud.self_play import self_play

    run = jaxrl.train("fraud", out=tmp_path / "run", progress=False)
    for baseline in "teacher", "always_flag", "never_flag":
        assert run.summary["gains"]["ppo"][baseline]["beats"]
    summary = self_play(run.path, episodes=50_000, regulator=False).summary
    assert summary["split"] == "test"
    for name in "detection_rate", "false_alarm_rate":
        assert summary[name] == pytest.approx(run.results["ppo"][name]["mean"], abs=0.03)
    report = score(read_scripts(), run.path)
    assert report["detection"]["low"] > report["false_alarms"]["high"]
    env, params = jaxrl.make("fraud-scammer", analyzer=str(run.path), stage="bc")
    assert env.role == "scammer"
    chex.assert_trees_all_equal(
        params.opponents["analyzer"], jaxrl.load(run.path, stage="bc").greedy()
    )
