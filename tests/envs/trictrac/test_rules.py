"""Positions worked out from the rule book. They read "field:count", the mover's first."""

import jax
import numpy as np
import pytest

from jaxrl_envs.trictrac import jans, notation, plays, refusals, turns
from jaxrl_envs.trictrac.board import START, Dice


def board_of(text):
    board = np.zeros(24, np.int8)
    for sign, side in zip((1, -1), text.split("/"), strict=True):
        for pile in side.split():
            field, count = map(int, pile.split(":"))
            board[field - 1] = sign * count
    return board


@jax.jit
def judge(board, dice):
    legal = plays.legal_plays(board, dice)
    return plays.as_mask(legal.legal, False), jans.ways(board, dice, 3, legal)


def legal(board, dice):
    return np.flatnonzero(judge(board_of(board), Dice(*dice))[0]).tolist()


@pytest.mark.parametrize(
    ("board", "dice", "expected"),
    [
        ("1:15 / 24:15", (4, 2), {"1-3 1-5", "1-7"}),
        ("1:15 / 24:15", (6, 5), {"1-6 1-7"}),
        ("7:1 / 14:15", (5, 5), {"7-17"}),
        ("6:1 7:2 / 24:15", (6, 6), {"7-12 7-12"}),
        ("1:11 7:2 8:2 / 6:1 24:14", (6, 5), {"7-12 8-12"}),
        ("20:2 22:2 23:8 / 24:1", (4, 2), {"20-22", "23-off"}),
        ("23:1 24:1 / 1:1", (3, 1), {"23-off 24-off"}),
        ("1:15 / 7:1 24:14", (6, 6), {"pass"}),
    ],
)
def test_legal_plays(board, dice, expected):
    assert {notation.write(action, Dice(*dice)) for action in legal(board, dice)} == expected


@pytest.mark.parametrize(
    ("board", "dice", "expected"),
    [
        ("1:13 3:2 / 5:1 24:14", (4, 2), {"hit_small": 2}),
        ("1:13 3:2 / 9:1 24:14", (4, 2), {"hit_big": 1}),
        ("1:13 3:2 / 5:2 7:2 9:1 24:10", (4, 2), {"false_hit_big": 1, "helpless": 1}),
        ("1:9 8:2 9:2 12:2 / 24:15", (5, 4), {"hit_corner": 1}),
        ("1:7 2:1 3:2 4:2 5:1 6:2 / 24:15", (4, 1), {"fill": 1}),
        ("16:1 19:2 20:3 21:2 22:3 23:3 24:1 / 18:1", (2, 2), {"fill": 2, "hit_big": 1}),
        (
            "7:4 8:2 9:2 10:3 11:2 12:2 / 13:2 14:2 15:2 16:2 17:2 18:5",
            (6, 6),
            {"conserve": 1, "helpless": 2},
        ),
        ("20:1 / 1:1", (3, 3), {"exit": 1}),
        ("23:2 / 1:1", (2, 1), {}),
        ("1:11 2:1 3:1 4:1 5:1 / 24:15", (6, 5), {"six_tables": 1}),
        ("1:13 7:1 9:1 / 24:15", (5, 4), {"two_tables": 1}),
        ("1:13 7:1 9:1 / 13:2 24:13", (5, 4), {"contre_two_tables": 1}),
        ("1:13 12:2 / 24:15", (3, 1), {"mezeas": 1}),
        ("1:13 12:2 / 13:2 24:13", (3, 1), {"contre_mezeas": 1}),
    ],
)
def test_jans(board, dice, expected):
    ways = judge(board_of(board), Dice(*dice))[1]
    assert {name: count for name, count in ways.items() if count} == expected


@pytest.mark.parametrize(
    ("marks", "holes", "points"),
    [
        ([(0, 8), (0, 6)], [2, 0], [2, 0]),
        ([(0, 4), (1, 12)], [0, 2], [0, 0]),
        ([(0, 4), (1, 2), (0, 8)], [1, 0], [0, 0]),
        ([(0, 4), (1, 2), (0, 22)], [3, 0], [2, 0]),
        ([(0, 4), (1, 0), (0, 8)], [2, 0], [0, 0]),
    ],
)
def test_a_hole_counts_double_unless_the_run_was_interrupted(marks, holes, points):
    tallies, mark = [turns.Tally.fresh()] * 2, jax.jit(turns.mark)
    for seat, scored in marks:
        tallies[seat], tallies[1 - seat] = mark(tallies[seat], tallies[1 - seat], scored)
    assert [[t.holes for t in tallies], [t.points for t in tallies]] == [holes, points]


def test_going_keeps_only_the_holes_and_holding_pays_the_opponent():
    start = turns.Position.start()
    board, mover = (
        board_of("7:4 8:2 9:2 10:3 11:2 12:2 / 13:2 14:2 15:2 16:2 17:2 18:5"),
        start.mover,
    )
    position = start.replace(board=board, mover=mover.replace(points=np.int32(8)))
    turn = jax.jit(turns.begin)(position, Dice(6, 6))
    assert (turn.may_go, turn.scored, turn.owed) == (True, 6, 4)
    gone, held = (jax.jit(turns.finish)(turn, action) for action in (plays.GO, 0))
    assert (gone.player, gone.mover.holes, gone.mover.points, gone.opponent.points) == (0, 2, 0, 0)
    assert (held.player, held.opponent.holes, held.opponent.points, held.mover.points) == (
        1,
        2,
        2,
        4,
    )
    assert (gone.board == START).all()


@pytest.mark.parametrize(
    ("board", "dice", "text", "reason"),
    [
        ("1:15 / 24:15", (4, 2), "2-6 1-3", "no checker on 2"),
        ("1:14 2:1 / 24:15", (4, 2), "2-6 2-4", "no checker left on 2"),
        ("1:15 / 24:15", (4, 2), "1-4 1-3", "does not fit your roll of 4-2"),
        ("1:15 / 24:15", (4, 2), "1-5", "every die"),
        ("1:15 / 24:15", (4, 2), "pass", "both dice"),
        ("1:15 / 5:1 24:14", (4, 2), "1-5-7", "opponent is on 5"),
        ("1:15 / 24:15", (6, 5), "1-12", "two checkers at once"),
        ("1:15 / 24:15", (6, 6), "1-13", "never stop on 13"),
        ("1:11 6:1 7:2 8:1 / 24:15", (6, 5), "7-12 8-12", "no direct way"),
        ("1:14 10:1 / 24:15", (5, 1), "10-15 1-2", "could still fill"),
        ("1:14 22:1 / 10:15", (3, 1), "22-off 1-2", "until all of yours"),
        ("22:1 23:5 24:7 / 1:1", (6, 1), "22-23 24-off", "rearmost"),
        ("18:1 22:1 24:7 / 1:1", (6, 1), "18-19 24-off", "rearmost"),
        ("1:7 2:1 3:2 4:2 5:1 6:2 / 24:15", (4, 1), "1-6", "must fill"),
        ("23:1 24:1 / 1:1", (3, 1), "23-24 24-off", "last checker"),
    ],
)
def test_an_illegal_play_is_explained(board, dice, text, reason):
    steps = notation.read(text)
    assert not set(notation.actions_for(steps, Dice(*dice))) & set(legal(board, dice))
    assert reason in refusals.why_not(board_of(board), Dice(*dice), steps)
