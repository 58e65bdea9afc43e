"""Run with four devices: one PPO update with its lanes split among them, and on just one."""

import json
import sys

import jax
import numpy as np
from interruptions import broken_off
from tiny_runs import glide

import jaxrl
from jaxrl.learners.ppo import PPO, PPOSettings
from jaxrl.policies.networks import NetworkSettings
from jaxrl.runs.placement import Placement
from jaxrl.runs.problem import Problem
from jaxrl.runs.programs import Origin, Programs

assert jax.device_count() == 4
env, params = jaxrl.make("CartPole-v1")
# After a single step with no clipping, Adam's first moment is a tenth of the gradient.
one_step = {"epochs": 1, "num_minibatches": 1, "max_grad_norm": 1e9}
learner = PPO.create(env, params, PPOSettings(num_envs=16, num_steps=10, **one_step))
zero = np.zeros(1, np.int32)
origin = Origin(zero, zero, None, Problem(env, params).policy_spec(NetworkSettings()))
gradients = []
for placement in (Placement.of_members(1, paired=False), Placement.of_lanes(1)):
    programs = Programs(learner, origin, placement)
    state = programs.fetch(lambda whole: whole, programs.run(programs.start(), 1)[0])
    moments = [x for name, x in jaxrl.core.trees.by_path(state).items() if name.endswith(".mu")]
    assert len(moments) == 2  # the actor's and the critic's
    gradients.append(10 * np.concatenate(moments, axis=1))
code = programs._chunk.as_text()
with broken_off("glide", 3):
    glide(sys.argv[1], 5)
found = {
    "largest_gradient": float(np.abs(gradients[0]).max()),
    "difference": float(np.abs(gradients[0] - gradients[1]).max()),
    "lanes_on_a_device": next(n for n in (4, 8, 16) if f"pred[10,{n}]" in code),
    "rows_on_a_device": next(n for n in (40, 80, 160) if f"f32[{n},64]" in code),
    "gradients_are_summed_over_devices": any(
        "all-reduce(" in line and "f32[64,64]" in line for line in code.splitlines()
    ),
}
print(json.dumps(found))
