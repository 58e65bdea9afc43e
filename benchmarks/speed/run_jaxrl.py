"""The jaxrl worker: `jaxrl.train`, with its metrics, checkpoints and closing evaluation."""

import time
from typing import Any

import gymnax
import jax

import jaxrl

from . import examples
from .job import Job, Timing, serve
from .matching_jax import Matching


class MatchingEnv(Matching, jaxrl.Environment):
    pass


def train(job: Job) -> Timing:
    gymnax.register(Matching.name, MatchingEnv)
    recipe = job.recipe or {"stages": [job.stage]}
    run = jaxrl.train(recipe, out="run", overrides=job.overrides())
    return Timing.of_summary(run.summary, job.stage)


def clone(job: Job) -> Timing:
    """The BC learner on rows in memory, as the peers have them."""
    from jaxrl.core.actions import Discrete
    from jaxrl.learners.bc import BC, BCSettings, Examples
    from jaxrl.policies.networks import NetworkSettings
    from jaxrl.policies.observations import ObservationSpec
    from jaxrl.policies.policy import PolicySpec

    rows, test, epochs = examples.for_job(job)
    held_out = examples.rows(examples.HELD_OUT, seed=3)
    settings = {key: value for key, value in job.settings.items() if key != "total_steps"}
    data = (Examples(part.obs, None, part.action) for part in (rows, held_out))
    learner = jax.block_until_ready(
        jax.device_put(BC(BCSettings(epochs=epochs, **settings), *data))
    )
    spec = PolicySpec(
        observations=ObservationSpec.of(rows.obs[0]),
        actions=Discrete(examples.ACTIONS),
        network=NetworkSettings(**job.network),
        masked=False,
    )

    def fit(learner: BC, key: jax.Array) -> Any:
        policy_key, key = jax.random.split(key)
        state = learner.init(key, jaxrl.Policy.create(policy_key, spec))
        state, metrics = jax.lax.scan(lambda state, _: learner.update(state), state, length=epochs)
        return learner.policy(state), metrics

    keys = [jax.random.key(job.seed + index) for index in range(job.seeds)]
    began = time.perf_counter()
    program = jax.jit(fit).lower(learner, keys[0]).compile()
    compiled = time.perf_counter()
    policies = jax.block_until_ready([program(learner, key) for key in keys])
    seconds = time.perf_counter() - compiled
    scores = [float((policy.act(test.obs) == test.action).mean()) for policy, _ in policies]
    steps = learner.steps_per_update * epochs * job.seeds
    return Timing(steps, seconds, compiled - began, scores)


def run(job: Job) -> Timing:
    if job.options["setup"]:
        jaxrl.setup()
    return clone(job) if job.stage == "bc" else train(job)


if __name__ == "__main__":
    serve(run)
