import jax
import jax.numpy as jnp
import numpy as np
import pytest
import rich.console
from toy_games import DoubleMove, Nim, Params, Signal

import jaxrl
from jaxrl.core import trees
from jaxrl.env import rollout
from jaxrl.env.against import against
from jaxrl.env.episodes import play
from jaxrl.env.table import Lineup
from jaxrl.evaluation import cross_play
from jaxrl.learners.self_play import SelfPlay, SelfPlaySettings
from jaxrl.policies.networks import NetworkSettings
from jaxrl.policies.policy import Policy
from jaxrl.runs import table
from jaxrl.runs.problem import Problem

KEY = jax.random.key(0)
SMALL = {"num_envs": 64, "num_steps": 12, "num_minibatches": 2, "learning_rate": 0.01}


def begin(game, **settings):
    learner = SelfPlay.create(game, Params(), SelfPlaySettings(**SMALL | settings))
    spec = Problem.of(game, Params()).policy_spec(NetworkSettings(hidden=(8,)))
    return learner, jax.jit(lambda: learner.init(KEY, Policy.create(KEY, spec)))()


def test_each_seat_s_return_is_its_own_through_a_double_move():
    learner, state = begin(DoubleMove(), gamma=0.5, gae_lambda=1.0)

    @jax.jit
    def targets(state):
        present = learner.policies(state)
        lineup = Lineup(present, present, jnp.zeros(0, int), Params(), learner.game)
        steps = rollout.rollout(learner.env, Params(), lineup, state.lanes, KEY, 3)[1]
        steps = steps.replace(reward=steps.counts["rewards"])
        return steps.obs.player[:, 0], sum(learner.advantages(state, steps))[:, 0]

    player, found = targets(state)
    assert player.tolist() == [0, 0, 1]
    np.testing.assert_allclose(found, [[1 + 0 + 1, 0 + 1 - 1], [2, 0], [4, -4]], atol=1e-5)


def test_the_one_player_form_gathers_the_rewards_between_its_moves():
    for seat, (total, length, wins) in enumerate([(5, 2, 1), (-2, 1, 0)]):
        env, params = against(DoubleMove(), Params(), "random", seat=seat)
        totals = play(env, params, params.opponents["player"], KEY, 2)
        assert [totals[name][0] for name in ("return", "length", "wins")] == [total, length, wins]


def test_the_opponent_does_not_move_past_the_time_limit():
    env, params = against(DoubleMove(), Params(max_steps_in_episode=2), "random", seat=0)
    totals = play(env, params, params.opponents["player"], KEY, 2)
    assert (totals["return"][0], totals["wins"][0]) == (1, 0)


def test_a_player_against_itself_scores_even_since_seats_alternate():
    env, params = against(Nim(), Params(), "perfect")
    totals = play(env, params, params.opponents["player"], KEY, 100)
    assert totals["wins"].tolist() == [1, 0] * 50


def test_roles_learn_in_turn_and_the_pool_keeps_the_past():
    learner, state = begin(Signal(), turn_updates=2, pool_size=2, total_steps=4 * 64 * 12)
    update, history = jax.jit(learner.update), [learner.policies(state)]
    for _ in range(4):
        state = update(state)[0]
        history.append(learner.policies(state))
    for role, changes in {"guesser": [1, 1, 0, 0], "sender": [0, 0, 1, 1]}.items():
        digests = np.array([trees.digest(policies[role]) for policies in history])
        assert (digests[1:] != digests[:-1]).tolist() == changes
        kept = [trees.digest(trees.take(state.pool[role], slot)) for slot in range(2)]
        assert kept == [digests[0], digests[2]]


def test_self_play_solves_nim_and_rates_its_players(tmp_path):
    recipe = {"stages": ["self_play"], "self_play": {**SMALL, "total_steps": 30_000}}
    run = jaxrl.train(recipe, env=Nim, out=tmp_path, progress=False)
    results, played = run.results["self_play"], run.summary["cross_play"]
    assert results["win_rate_vs_perfect"]["mean"] == 0.5
    assert results["win_rate_vs_random"]["mean"] > 0.85
    ratings = played["ratings"]["player"]
    assert list(ratings) == ["random", "perfect", "self_play@37%", "self_play@62%", "self_play"]
    assert ratings["random"] == 0
    assert ratings["self_play"] == pytest.approx(ratings["perfect"], abs=40)
    assert played["score"]["random"]["perfect"]["mean"] < 0.15
    assert jaxrl.evaluate(run.path)["cross_play"] == played
    console = rich.console.Console(record=True, width=100)
    console.print(table.render(run.summary))
    assert "5 self_play" in console.export_text()


@pytest.mark.slow
def test_two_unlike_roles_agree_on_a_code_and_ignore_the_scripted_step(tmp_path):
    settings = {**SMALL, "total_steps": 60_000, "entropy_weight": 0.1, "gamma": 1.0}
    recipe = {"stages": ["self_play"], "self_play": settings, "evaluation": {"validations": 0}}
    run = jaxrl.train(recipe, env=Signal, out=tmp_path, progress=False)
    words = jaxrl.load(run.path, role="sender").act(np.eye(3))
    assert sorted(words.tolist()) == [0, 1, 2]
    assert jaxrl.load(run.path).act({"word": np.eye(4)[words]}).tolist() == [0, 1, 2]
    returns = run.summary["cross_play"]["return"]
    assert returns["self_play"]["self_play"]["mean"] == 1
    assert returns["random"]["self_play"]["mean"] == pytest.approx(1 / 3, abs=0.1)
    with pytest.raises(jaxrl.UserError, match="Did you mean 'sender'"):
        jaxrl.load(run.path, role="sendr")


def test_ratings_recover_known_strengths():
    true = {"a": 0, "b": 400, "c": -200}
    matches = [
        (one, other, 1e6 / (1 + 10 ** ((true[other] - true[one]) / 400)), 10**6)
        for one, other in ["ab", "bc", "ca"]
    ]
    assert cross_play.ratings(matches) == pytest.approx(true, abs=0.01)
    assert cross_play.ratings([("a", "b", 0, 99)])["b"] == pytest.approx(400 * np.log10(199))


def test_only_a_game_has_self_play(tmp_path):
    with pytest.raises(jaxrl.UserError, match=r"CartPole-v1 is not a jaxrl\.Game"):
        jaxrl.train({"stages": ["self_play"]}, env="CartPole-v1", out=tmp_path)


@pytest.mark.slow
def test_a_pgx_game_keeps_the_contract_and_seats_alternate():
    pytest.importorskip("pgx")
    game, params = jaxrl.make("pgx:tic_tac_toe")
    jaxrl.check_env(game)
    env, params = against(game, params, "random")
    totals = play(env, params, params.opponents["player"], KEY, 4096)
    # Two random players draw 8 games in 63.
    assert 1 - totals["wins"].mean() - totals["losses"].mean() == pytest.approx(8 / 63, abs=0.02)
    assert totals["return"].mean() == pytest.approx(0, abs=0.05)
