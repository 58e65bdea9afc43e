"""Two recipes that train in moments. Tests share them, and so their compiled programs."""

import collections
from typing import ClassVar

import jax
import jax.numpy as jnp
import probes  # noqa: F401 - registers the environments

import jaxrl
from jaxrl.core.errors import UserError
from jaxrl.core.settings import Duration, LearnerSettings
from jaxrl.learners.base import Learner

CUE = {
    "stages": ["bc", "ppo"],
    "env": {"name": "ProbeCue", "offset": 100.0},
    "network": {"hidden": [16]},
    "bc": {"teacher_steps": 512, "epochs": 2, "batch_size": 64, "learning_rate": 0.02},
    "ppo": {
        "total_steps": 40 * 160,
        "num_envs": 16,
        "num_steps": 10,
        "num_minibatches": 2,
        "learning_rate": 0.02,
        "warmup_updates": 4,
    },
    "evaluation": {"episodes": 50, "validations": 4, "validation_episodes": 20},
    "run": {"reports": 10},
}


class GlideSettings(LearnerSettings):
    updates: Duration = 8
    target: float = 24.0
    risk: float = 0.0
    room: int = 1000


class Glide(Learner):
    """On ProbeAim, moves its action evenly to `target`. Each seed has a luck in [0, 1), and turns
    non-finite in its fifth update if that is below `risk`. `room` seeds fit in its memory."""

    settings: GlideSettings
    traces: ClassVar = collections.Counter()

    @classmethod
    def create(cls, env, params, settings):
        return cls(settings)

    @property
    def num_updates(self):
        return self.settings.updates

    @property
    def steps_per_update(self):
        return 10

    def check_memory(self, seeds):
        if seeds > self.settings.room:
            raise UserError("There is no room.")

    def init(self, key, policy):
        return {"policy": policy, "update": jnp.int32(0), "luck": jax.random.uniform(key)}

    def update(self, state):
        self.traces["update"] += 1
        settings, update = self.settings, state["update"] + 1
        bias = (settings.target - 20) / 10 * jnp.minimum(update / 8, 1)
        bias = jnp.where((state["luck"] < settings.risk) & (update >= 5), jnp.nan, bias)
        params = jax.tree.map(
            lambda x: jnp.full_like(x, bias * (x.shape == (1,))), state["policy"].params
        )
        state = state | {"policy": state["policy"].replace(params=params), "update": update}
        return state, {"bias": bias, "luck": state["luck"]}

    def policy(self, state):
        return state["policy"]


GLIDE = {
    "stages": ["glide"],
    "env": {"name": "ProbeAim"},
    "network": {"hidden": [2]},
    "glide": {"learner": "tiny_runs:Glide"},
    "evaluation": {"episodes": 50, "validations": 2, "validation_episodes": 2},
}


def dotted(keys):
    return {key.replace("__", "."): value for key, value in keys.items()}


def train(out, seeds=1, recipe=CUE, sweep=None, trackers=(), **overrides):
    options = {"seeds": seeds, "sweep": sweep, "trackers": trackers, "progress": False}
    return jaxrl.train(recipe, out=out, overrides=dotted(overrides), **options)


def glide(out, seeds=1, **options):
    return train(out, seeds, GLIDE, **options)


def resume(path, out=None, **overrides):
    return jaxrl.resume(path, out=out, overrides=dotted(overrides), progress=False)
