"""Positions and games recorded from another engine, with the rule book's answer where it errs."""

import gzip
import json

import jax
import numpy as np
import pytest

from jaxrl.core import trees
from jaxrl_envs.trictrac import jans, plays, turns
from jaxrl_envs.trictrac.board import CORNER, OFF, THEIR_CORNER, Dice, flip

pytestmark = pytest.mark.reference


def read(reference, name):
    with gzip.open(reference / "conformance" / "trictrac" / f"{name}.jsonl.gz") as lines:
        return [json.loads(line) for line in lines]


def dice_of(rows):
    dice = np.int32([row["dice"] for row in rows])
    return Dice(dice.max(axis=1), dice.min(axis=1))


@jax.jit
@jax.vmap
def judge(board, dice, roll):
    legal = plays.legal_plays(board, dice)
    ways = jans.ways(board, dice, roll, legal)
    return plays.as_mask(legal.legal, False), ways, jans.points(ways, dice)


def test_trictrac_positions_have_the_recorded_plays_jans_and_points(reference):
    rows = read(reference, "positions")
    boards, dice = np.int8([row["board"] for row in rows]), dice_of(rows)
    masks, ways, points = jax.device_get(judge(boards, dice, np.int32([r["roll"] for r in rows])))
    owners, actions = np.nonzero(masks)
    finals = jax.jit(jax.vmap(plays.after_play))(boards[owners], trees.take(dice, owners), actions)
    assert (np.minimum(finals, 0) == np.minimum(boards[owners], 0)).all()
    digits = np.frombuffer(b"0123456789abcdef", "S1")[np.maximum(finals, 0)]
    results = [set() for _ in rows]
    for owner, final in zip(owners, digits.view("S24").ravel(), strict=True):
        results[owner].add(final.decode())

    for number, row in enumerate(rows):
        found = {
            "results": sorted(results[number]),
            "jans": {name: count[number] for name, count in ways.items() if count[number]},
            "points": [side[number] for side in points],
        }
        right = row["book"] if row["dev"] else row
        assert found == {key: right[key] for key in found}, (number, row)


START = {
    "board": [15, *[0] * 22, -15],
    "score": [0, 0],
    "holes": [0, 0],
    "bred": [1, 1],
    "rolls": [0, 0],
    "next": 0,
}


def positions_of(records):
    """Recorded states, which are in the first seat's view, as a batch in the mover's."""
    columns = {key: np.int32([record[key] for record in records]) for key in START}
    player, rows = columns["next"], np.arange(len(records))

    def tally(seat):
        points, holes, bred, rolls = (
            columns[key][rows, seat] for key in ("score", "holes", "bred", "rolls")
        )
        return turns.Tally(points, holes, bred > 0, rolls)

    board = np.where(player[:, None], flip(columns["board"]), columns["board"]).astype(np.int8)
    return turns.Position(board, player, tally(player), tally(1 - player))


def record_of(position):
    player = int(position.player)
    seats = (position.mover, position.opponent)[:: 1 - 2 * player]
    return {
        "board": (flip(position.board) if player else position.board).tolist(),
        "score": [seat.points for seat in seats],
        "holes": [seat.holes for seat in seats],
        "bred": [seat.bredouille for seat in seats],
        "rolls": [seat.rolls for seat in seats],
        "next": player,
    }


def actions_of(turn):
    """The two actions that a recorded play could be. An exit does not say which die it used."""
    if turn["play"] is None:
        return [plays.GO] * 2
    low, high = sorted(turn["dice"])
    steps = turn["play"][:2], turn["play"][2:]

    def fits(step, die):
        landing = min(step[0] + die, OFF)
        return step[0] == 0 or step[1] == (CORNER if by_puissance else landing)

    by_puissance = sorted(THEIR_CORNER - step[0] for step in steps) == [low, high] and all(
        step[1] == CORNER for step in steps
    )
    orders = [(a, b) for a, b in (steps, steps[::-1]) if fits(a, high) and fits(b, low)]
    if by_puissance:
        orders = [sorted(steps)]
    found = [25 * a[0] + b[0] for a, b in orders] or [-1]
    return [found[0], found[-1]]


@jax.jit
@jax.vmap
def replay(position, dice, actions):
    turn = turns.begin(position, dice)
    allowed = jax.vmap(turn.allows)(actions)
    after = turns.finish(turn, actions[allowed.argmax()])
    return turn, allowed.any(), trees.select(turn.position.over, turn.position, after)


def replay_all(befores, recorded):
    actions = np.int32([actions_of(turn) for turn in recorded])
    return jax.device_get(replay(positions_of(befores), dice_of(recorded), actions))


@pytest.fixture(scope="module")
def games(reference):
    return read(reference, "games")


def test_trictrac_turns_lead_to_the_recorded_states(games):
    recorded = [turn for game in games for turn in game["turns"]]
    befores = [s for game in games for s in (START, *(t["after"] for t in game["turns"][:-1]))]
    begun, allowed, after = replay_all(befores, recorded)
    over = np.maximum(begun.position.mover.holes, begun.position.opponent.holes) >= 12
    for number, turn in enumerate(recorded):
        if turn["dev"] and "book" not in turn:
            continue
        assert record_of(trees.take(after, number)) == turn.get("book", turn["after"]), turn
        if not turn["dev"]:
            assert [begun.scored[number], begun.owed[number]] == turn["points"], turn
            assert begun.may_go[number] == (turn["choice"] != "move"), turn
            assert over[number] == (turn["choice"] == "end"), turn
            assert allowed[number] or over[number], turn


def test_trictrac_clean_games_replay_from_the_start(games):
    clean = [game for game in games if game["clean"]]
    states = [START] * len(clean)
    for time in range(max(len(game["turns"]) for game in clean)):
        recorded = [game["turns"][min(time, len(game["turns"]) - 1)] for game in clean]
        after = replay_all(states, recorded)[2]
        for number, game in enumerate(clean):
            if time < len(game["turns"]):
                position = trees.take(after, number)
                states[number] = record_of(position)
                assert states[number] | {"bred": 0} == recorded[number]["after"] | {"bred": 0}
                if time == len(game["turns"]) - 1:
                    assert position.over and position.leader == game["winner"]
