import random

import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct
from gymnax.environments import environment, spaces

import jaxrl


@struct.dataclass
class State(environment.EnvState):
    place: float


@struct.dataclass
class Params(environment.EnvParams):
    max_steps_in_episode: int = 10


@struct.dataclass
class Forgetful(environment.EnvParams):
    speed: float = 1.0


class Walk(environment.Environment):
    """A plain gymnax class with no fault."""

    default_params = Params()

    def action_space(self, params):
        return spaces.Discrete(2)

    def reset_env(self, key, params):
        return jnp.zeros(1), State(time=0, place=0.0)

    def moved(self, state, action):
        return State(state.time + 1, state.place + action)

    def step_env(self, key, state, action, params):
        state = self.moved(state, action)
        return jnp.reshape(state.place, -1)[:1], state, 1.0, False, {}


def with_(**methods):
    return type("Faulty", (Walk,), methods)


def counting(self, state, action):
    self.calls = getattr(self, "calls", 0) + 1
    return Walk.moved(self, state, action)


def branching(self, state, action):
    return state.replace(time=state.time + 1) if action else state


FAULTS = {
    r"state.place is int32\[\] after reset_env, but float32\[\] .* dtype=jnp.float32": with_(
        reset_env=lambda *_: (jnp.zeros(1), State(0, 0)),
        moved=lambda _, s, a: State(s.time + 1, s.place + 0.5),
    ),
    r"state.place is float32\[\] .* float32\[2\] .* Keep one shape": with_(
        moved=lambda _, s, a: State(s.time + 1, jnp.append(s.place, a))
    ),
    r"obs has the parts \['x'\]": with_(reset_env=lambda *_: ({"x": jnp.zeros(1)}, State(0, 0.0))),
    "no legal action on step 4": with_(action_mask=lambda _, s, p: jnp.full(2, s.time < 3)),
    r"action_mask gives float32\[2\]": with_(action_mask=lambda *_: jnp.ones(2)),
    "cut off after 1 step": with_(default_params=Forgetful()),
    "state.time does not grow": with_(moved=lambda _, s, a: s),
    "step_env is impure": with_(moved=lambda _, s, a: State(s.time + 1, np.random.rand())),
    "reset_env is impure": with_(
        reset_env=lambda *_: (jnp.zeros(1), State(0, 0.0 * random.random()))
    ),
    r"step_env sets self.calls": with_(moved=counting),
    r"test_check.py, line \d+: return state.replace.*\nUse jnp.where": with_(moved=branching),
    "obs was NaN or infinite on step 1": with_(moved=lambda _, s, a: State(s.time + 1, 1.0 / a)),
    r"must return \(obs, state, reward, terminated, info\)": with_(step_env=lambda *_: (0,) * 6),
    r"observation_space has shape \(3,\)": with_(
        observation_space=lambda *_: spaces.Box(0, 1, (3,))
    ),
    r"params.speed is no array": with_(default_params=Forgetful(speed="fast")),
    r"(?s)test_check.py, line .*Discrete.*pytree_node=False": with_(
        action_space=lambda _, params: spaces.Discrete(params.max_steps_in_episode)
    ),
    "has no reset_env": with_(reset_env=environment.Environment.reset_env),
}


@pytest.mark.parametrize("message", FAULTS)
def test_each_mistake_is_named(message):
    with pytest.raises(jaxrl.UserError, match=message):
        jaxrl.check_env(FAULTS[message])


def test_sound_environments_pass():
    assert jaxrl.check_env(Walk) is None
    assert jaxrl.check_env(Walk, Forgetful(5, np.ones(2))) is None
    bandit = with_(
        default_params=Forgetful(),
        step_env=lambda _, k, s, a, p: (jnp.zeros(1), s.replace(time=1), 1.0, True, {}),
    )
    assert jaxrl.check_env(bandit()) is None


def test_train_checks_before_it_writes_anything(tmp_path):
    with pytest.raises(jaxrl.UserError, match="cut off after 1 step"):
        jaxrl.train({"stages": ["ppo"]}, env=(Walk(), Forgetful()), out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
