import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.core import trees
from jaxrl.core.distributions import Categorical
from jaxrl.env.episodes import play
from jaxrl_envs.trictrac import baselines, jans, lookahead, observations, plays, turns
from jaxrl_envs.trictrac.board import START, Dice, flip
from jaxrl_envs.trictrac.environment import NOBODY, SHAPINGS

GAME, PARAMS = jaxrl.make("trictrac")
LANES, STEPS = 32, 500
ROLLS = Dice(*(np.int32(side + 1) for side in np.tril_indices(6)))

step = jax.jit(jax.vmap(GAME.step_env, (0, 0, 0, None)))


@jax.jit
def random_games(params, first_player):
    """States `[STEPS, LANES]` with no reset, and the actions and rewards that followed them."""

    def advance(state, key):
        mask = jax.vmap(GAME.action_mask)(state)
        choices = Categorical.from_logits(jnp.zeros(mask.shape), mask)
        action = choices.sample(Categorical.noise(key, (LANES,), plays.ACTIONS))
        _, after, reward, _, info = step(jax.random.split(key, LANES), state, action, params)
        return after, (state, action, reward, info["rewards"])

    state = jax.vmap(GAME.reset_env, (0, None))(jax.random.split(jax.random.key(0), LANES), params)
    turn = state[1].turn
    turn = turn.replace(position=turn.position.replace(player=jnp.full(LANES, first_player)))
    keys = jax.random.split(jax.random.key(1), STEPS)
    return jax.lax.scan(advance, state[1].replace(turn=turn), keys)[1]


@functools.cache
def games(shaping="none", first_player=0):
    params = PARAMS.replace(rewards=SHAPINGS[shaping])
    return jax.device_get(random_games(params, np.int32(first_player)))


@pytest.fixture(scope="module")
def live():
    """The turns of those games in which a decision was made."""
    states = games()[0]
    return jax.tree.map(lambda leaf: leaf[states.winner == NOBODY], states.turn)


def test_checkers_are_lost_only_by_exits_from_the_return_jan(live):
    for board in (live.position.board, flip(live.position.board)):
        own = np.maximum(board, 0)
        assert own.sum(axis=1).max() == 15 and own.sum(axis=1).min() > 0
        assert (own.sum(axis=1)[own[:, :18].any(axis=1)] == 15).all()
        assert (own[:, 11] != 1).all() and not own[:, 12].any()


def test_there_is_always_a_play(live):
    assert live.legal.any(axis=-1).all()


def test_every_game_ends_with_twelve_holes_for_the_winner():
    last = trees.take(games()[0], -1)
    assert set(last.winner) == {0, 1}
    mover_won, position = last.winner == last.turn.position.player, last.turn.position
    assert ((position.mover.holes >= 12) == mover_won).all()
    assert ((position.opponent.holes >= 12) == ~mover_won).all()


def test_the_seats_are_symmetric():
    (states, _, reward, rewards), (swapped, _, own, theirs) = games(), games(first_player=1)
    position = swapped.turn.position
    chex.assert_trees_all_equal(states.turn.position, position.replace(player=1 - position.player))
    np.testing.assert_array_equal(reward, own)
    np.testing.assert_array_equal(rewards, theirs[..., ::-1])


@pytest.mark.parametrize("shaping", SHAPINGS)
def test_rewards_sum_to_zero_and_favour_the_winner(shaping):
    states, _, reward, rewards = games(shaping)
    assert not rewards.sum(axis=-1).any()
    player = states.turn.position.player[..., None]
    np.testing.assert_array_equal(reward, np.take_along_axis(rewards, player, -1)[..., 0])
    won = rewards.sum(axis=0)[np.arange(LANES), states.winner[-1]]
    assert (won == 1).all() if shaping == "none" else (won > 1).all()


def test_the_original_shaping_pays_a_tenth_of_each_roll():
    states, _, _, rewards = games("points")
    after, going_on = trees.take(states.turn, slice(1, None)), states.winner[1:] == NOBODY
    to_roller = np.take_along_axis(rewards[:-1], after.position.player[..., None], -1)[..., 0]
    expected = 0.1 * (after.scored - after.owed)
    np.testing.assert_allclose(to_roller[going_on], expected[going_on], atol=1e-5)


@pytest.mark.parametrize("shaping", SHAPINGS)
@pytest.mark.parametrize("action", [-1, 25 * 13 + 13, 626, 2**31 - 1])
def test_an_illegal_action_forfeits_and_changes_nothing_else(shaping, action):
    states, _, _, rewards = games(shaping)
    state, keys = trees.take(states, 20), jax.random.split(jax.random.key(0), LANES)
    params = PARAMS.replace(rewards=SHAPINGS[shaping])
    _, after, _, over, info = step(keys, state, np.full(LANES, action, np.int32), params)
    chex.assert_trees_all_equal(after.turn, state.turn)
    assert over.all() and (after.winner == 1 - state.turn.position.player).all()
    assert ((rewards[:20].sum(axis=0) + info["rewards"]).argmax(axis=1) == after.winner).all()


def test_the_opening_shortcut_agrees_with_the_rules():
    slow = jax.jit(jax.vmap(turns.begin, (None, 0)))(turns.Position.start(), ROLLS)
    chex.assert_trees_all_equal(jax.jit(jax.vmap(turns.first_turn))(ROLLS), slow)


def test_the_dice_are_fair():
    dice = jax.jit(jax.vmap(turns.throw))(jax.random.split(jax.random.key(0), 72_000))
    counts = [np.sum((dice.high == a) & (dice.low == b)) for a, b in zip(*ROLLS, strict=True)]
    np.testing.assert_allclose(counts, np.where(ROLLS.double, 2000, 4000), rtol=0.08)


@pytest.fixture(scope="module")
def seen(live):
    return jax.device_get(jax.jit(jax.vmap(lambda t: (observations.observe(t), t.mask)))(live))


def test_the_observation_holds_the_board_and_the_dice(live, seen):
    obs = seen[0]
    assert obs.shape[1:] == GAME.observation_space().shape and abs(obs).max() < observations.BOUND
    counts, dice = jax.jit(lambda o: (observations.own_counts(o), observations.dice_of(o)))(obs)
    np.testing.assert_array_equal(counts, np.maximum(live.position.board, 0))
    chex.assert_trees_all_equal(dice, live.dice)


def test_exposure_is_what_the_opponent_would_score_on_the_lone_checkers(live):
    @jax.jit
    @jax.vmap
    def both(board):
        def hit_points(dice):
            ways = jans.ways(flip(board), dice, 9, plays.legal_plays(flip(board), dice))
            hits = {k: v * k.endswith(("hit_small", "hit_big")) for k, v in ways.items()}
            return jnp.subtract(*jans.points(hits, dice))

        scored = (jax.vmap(hit_points)(ROLLS) * np.where(ROLLS.double, 1, 2)).sum()
        return scored, (observations.exposure(board) * (board == 1)).sum()

    scored, exposed = both(live.position.board)
    assert scored.any()
    np.testing.assert_array_equal(exposed, scored)


def test_gains_are_the_change_in_the_value_of_the_board(live, seen):
    worth = np.random.default_rng(0).integers(-99, 99, (4, 24), np.int32)
    totals = np.cumsum([np.zeros(24), *worth[np.minimum(np.arange(15), 3)]], axis=0)

    def value(boards):
        return totals[np.maximum(boards, 0), np.arange(24)].sum(axis=1)

    boards, (rows, actions) = live.position.board, np.nonzero(seen[1][:, : plays.GO])
    finals = jax.jit(jax.vmap(plays.after_play))(boards[rows], trees.take(live.dice, rows), actions)
    gains = jax.jit(lookahead.gains)(worth, np.maximum(boards, 0), live.dice)
    expected = value(np.asarray(finals)) - value(boards[rows])
    np.testing.assert_array_equal(np.reshape(gains, (len(boards), -1))[rows, actions], expected)


def test_first_always_goes_and_greedy_always_holds(live, seen):
    decide = jax.jit(lambda rule, obs, mask: rule.decide(None, obs, mask, None)[1])
    first, greedy = decide(baselines.FIRST, *seen), decide(baselines.GREEDY, *seen)
    for action in (first, greedy):
        assert seen[1][np.arange(len(action)), action].all()
    assert ((first == plays.GO) == live.may_go).all() and (greedy != plays.GO).all()
    opening = (live.position.board == START).all(axis=1)
    assert (first[opening] == 25 * 1 + 1).all()


@pytest.mark.slow
def test_greedy_beats_random_from_both_seats():
    env, params = jaxrl.make("trictrac", opponent="random")
    totals = play(env, params, baselines.GREEDY, jax.random.key(0), 256)
    assert totals["wins"].sum() >= 255 and (totals["return"] == 2 * totals["wins"] - 1).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"opponent": "gredy"}, "Did you mean 'greedy'"),
        ({"seat": 1}, "Name an env.opponent"),
        ({"opponent": "first", "seat": 2}, "seats 0 to 1"),
        ({"shaping": "holes"}, "env.shaping"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(jaxrl.UserError, match=message):
        jaxrl.make("trictrac", **options)
