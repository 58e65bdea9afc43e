import io

import jax
import numpy as np
import pytest
from untrained import random_policy, save_run

import jaxrl
from jaxrl.cli.main import main
from jaxrl.core import trees
from jaxrl.policies.networks import NetworkSettings
from jaxrl.runs.problem import Problem
from jaxrl.runs.recipe import resolve
from jaxrl_envs.trictrac import observations, plays, turns
from jaxrl_envs.trictrac.board import Dice


def spec_of(recipe, **changes):
    network = resolve(recipe).network.model_copy(update=changes)
    return Problem.of(*jaxrl.make("trictrac")).policy_spec(network)


def test_plays_that_lead_to_one_board_are_equally_likely():
    start = turns.Position.start()
    board = np.int8([9, 2, 1, 0, 2, 1, *[0] * 17, -15])
    turn = jax.jit(turns.begin)(start.replace(board=board), Dice(np.int32(3), np.int32(1)))
    policy = random_policy(spec_of("trictrac"))

    @jax.jit
    def judge(turn):
        finals = jax.vmap(plays.after_play, (None, None, 0))(board, turn.dice, np.arange(626))
        return finals, turn.mask, policy.distribution(observations.observe(turn), turn.mask).logits

    finals, mask, logits = jax.device_get(judge(turn))
    finals, logits = trees.take((finals, logits), mask)
    same_board = (finals[:, None] == finals).all(axis=-1)
    assert same_board.sum() > len(finals)
    np.testing.assert_array_equal(abs(logits[:, None] - logits) < 1e-4, same_board)


@pytest.mark.parametrize("changes", [{"normalise_observations": True}, {"memory": 8}])
def test_the_head_refuses_an_altered_observation(changes):
    with pytest.raises(jaxrl.UserError, match="normalise_observations = false"):
        random_policy(spec_of("trictrac", **changes))


@pytest.mark.parametrize(("recipe", "memory"), [("trictrac", 0), ("trictrac-classic", 8)])
def test_a_saved_policy_plays_in_the_terminal(recipe, memory, tmp_path, monkeypatch, capsys):
    run = save_run(tmp_path / "run", random_policy(spec_of(recipe, memory=memory)))
    monkeypatch.setattr(jaxrl, "setup", lambda: None)
    monkeypatch.setattr("sys.stdin", io.StringIO("quit\n"))
    assert main(["trictrac", "play", str(run), "--second"]) == 0
    assert "Your opponent played 24-" in capsys.readouterr().out


def test_a_policy_for_another_environment_is_refused(tmp_path, monkeypatch, capsys):
    spec = Problem.of(*jaxrl.make("CartPole-v1")).policy_spec(NetworkSettings())
    monkeypatch.setattr(jaxrl, "setup", lambda: None)
    assert main(["trictrac", "play", str(save_run(tmp_path / "run", random_policy(spec)))]) == 2
    assert "was not trained on trictrac" in capsys.readouterr().err
