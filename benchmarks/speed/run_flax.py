"""Behaviour cloning as a JAX user would write it: one jitted scan over Flax and Optax."""

import time
from typing import Any

import flax.linen as nn
import jax
import optax

from . import examples
from .job import Job, Timing, serve


def run(job: Job) -> Timing:
    rows, test, epochs = examples.for_job(job)
    size, activation = job.settings["batch_size"], getattr(nn, job.network["activation"])
    batches = len(rows.action) // size
    hidden = [part for width in job.network["hidden"] for part in (nn.Dense(width), activation)]
    network = nn.Sequential([*hidden, nn.Dense(examples.ACTIONS)])
    optimiser = optax.chain(
        optax.clip_by_global_norm(job.settings["max_grad_norm"]),
        optax.adam(job.settings["learning_rate"], eps=1e-5),
    )

    def loss(params: Any, obs: jax.Array, action: jax.Array) -> jax.Array:
        logits = network.apply(params, obs)
        return optax.softmax_cross_entropy_with_integer_labels(logits, action).mean()

    def fit(rows: examples.Rows, key: jax.Array) -> Any:
        def step(state: Any, batch: jax.Array) -> tuple[Any, None]:
            params, moments = state
            gradient = jax.grad(loss)(params, rows.obs[batch], rows.action[batch])
            updates, moments = optimiser.update(gradient, moments)
            return (optax.apply_updates(params, updates), moments), None

        def epoch(state: Any, key: jax.Array) -> tuple[Any, None]:
            order = jax.random.permutation(key, len(rows.action))
            return jax.lax.scan(step, state, order[: batches * size].reshape(batches, size))

        init_key, key = jax.random.split(key)
        params = network.init(init_key, rows.obs[0])
        start = params, optimiser.init(params)
        return jax.lax.scan(epoch, start, jax.random.split(key, epochs))[0][0]

    rows = jax.block_until_ready(jax.device_put(rows))
    keys = [jax.random.key(job.seed + index) for index in range(job.seeds)]
    began = time.perf_counter()
    program = jax.jit(fit).lower(rows, keys[0]).compile()
    compiled = time.perf_counter()
    fitted = jax.block_until_ready([program(rows, key) for key in keys])
    seconds = time.perf_counter() - compiled
    choose = jax.jit(lambda params, obs: network.apply(params, obs).argmax(axis=1))
    scores = [float((choose(params, test.obs) == test.action).mean()) for params in fitted]
    return Timing(batches * size * epochs * job.seeds, seconds, compiled - began, scores)


if __name__ == "__main__":
    serve(run)
