import io
import re

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.cli.main import main
from jaxrl_envs.trictrac import notation, picture, terminal, turns
from jaxrl_envs.trictrac.baselines import GREEDY
from jaxrl_envs.trictrac.board import START, Dice


@pytest.mark.parametrize("text", ["1-7 1-6", "1 6 1 7", " 1/6, 1/7 ", "1->7;1–6"])
def test_plays_are_read_with_any_punctuation(text):
    assert notation.actions_for(notation.read(text), Dice(6, 5)) == [25 * 1 + 1]


@pytest.mark.parametrize("text", ["", "1", "0-5", "1-26", "off-3", "1-2 3-4 5-6", "one-two", "²-³"])
def test_other_text_is_no_play(text):
    assert notation.read(text) is None


def test_the_opponent_s_plays_are_written_in_the_human_s_numbers():
    assert notation.write(25 * 20 + 1, Dice(5, 2), mirrored=True) == "24-22 5-off"


def test_the_board_shows_each_pile_on_its_field():
    board = START.copy()
    board[[0, 6, 12, 23]] = 13, 2, -2, -13
    lines = terminal.board_text(board).splitlines()
    columns = ["".join(line[at : at + 2] for line in lines).split() for at in (2, 27, 47)]
    assert columns[0] == ["24--", "O", "O", "O13", "13", "X", "X", "X--", "1"]
    assert "".join(columns[1]) == "18--.XX--7" and "".join(columns[2]) == "13--OO.--12"


@pytest.mark.parametrize("seat", [0, 1])
def test_a_whole_game_can_be_played_on_hints(seat):
    said, asked = [], []

    def ask(prompt):
        asked.append(prompt)
        return "hint" if len(asked) % 2 else said[-1]

    winner = terminal.play(GREEDY, seat=seat, seed=3, ask=ask, say=said.append)
    text = "\n".join(said)
    assert text.endswith("You win." if winner == seat else "Your opponent wins.")
    assert "You can play" not in text and re.search(r"conserving a jan: [46] points to you", text)
    for told, shown in (("You win", r"You \(X\)"), ("Your opponent wins", r"Opponent \(O\)")):
        won = sum(map(int, re.findall(rf"{told} (\d+) hole", text)))
        assert won == int(re.findall(rf"{shown}: (\d+) hole", text)[-1])


def test_the_command_answers_mistakes_and_stops_at_the_end_of_input(monkeypatch, capsys):
    monkeypatch.setattr(jaxrl, "setup", lambda: None)
    monkeypatch.setattr("sys.stdin", io.StringIO("2-3\ngo\nwhat\nmoves\n"))
    assert main(["trictrac", "play", "--seed", "3"]) == 0
    out = capsys.readouterr().out
    for answer in ("no checker on 2.\nYou can play: 1-", "only when your own roll", "such as '1-"):
        assert answer in out


@pytest.mark.parametrize("arguments", [["--seed", "-1"], ["no-such-run"]])
def test_the_command_refuses_bad_arguments(arguments, monkeypatch, capsys):
    monkeypatch.setattr(jaxrl, "setup", lambda: None)
    assert main(["trictrac", "play", *arguments]) == 2
    assert arguments[-1] in capsys.readouterr().err


def test_the_picture_shows_the_checkers_and_the_play():
    turn = jax.jit(turns.first_turn)(Dice(np.int32(4), np.int32(2)))
    figure = picture.draw(turn, 25 * 1 + 1)
    kinds = [type(patch).__name__ for patch in figure.axes[0].patches]
    assert (kinds.count("Circle"), kinds.count("FancyArrowPatch")) == (10, 2)
    assert figure.axes[0].get_title() == "White rolled 4-2: 1-3 1-5"
