"""The Rejax worker: one compiled call that trains and does nothing else, then a greedy test."""

import math
import os
import time
from collections.abc import Callable
from typing import Any

import distrax
import flax.linen as nn
import jax
import jax.numpy as jnp
import rejax
from gymnax.environments import environment, spaces
from rejax.evaluate import evaluate
from rejax.networks import DiscretePolicy

from . import matching
from .job import Job, Timing, serve
from .matching_jax import Matching
from .processes import cores

SAME_NAMES = ("num_envs", "learning_rate", "gamma", "max_grad_norm")


class MatchingEnv(Matching, environment.Environment):
    """Rejax knows no masks, so the mask follows the features in the observation."""

    def observation_space(self, params: Any) -> spaces.Box:
        return spaces.Box(-jnp.inf, jnp.inf, (matching.FEATURES + matching.ACTIONS,))

    def get_obs(self, state: Any, params: Any) -> jax.Array:
        return jnp.append(super().get_obs(state, params), self.action_mask(state, params))


class MaskedActor(DiscretePolicy):
    def _action_dist(self, obs: jax.Array) -> distrax.Categorical:
        logits = self.action_logits(self.features(obs[:, : matching.FEATURES]))
        return distrax.Categorical(logits=jnp.where(obs[:, matching.FEATURES :] > 0, logits, -1e8))


class CriticWithoutMask(nn.Module):
    critic: nn.Module

    def __call__(self, obs: jax.Array) -> jax.Array:
        return self.critic(obs[:, : matching.FEATURES])


def shared_config(job: Job) -> dict[str, Any]:
    masked = job.env["name"] == Matching.name
    return {
        "env": MatchingEnv() if masked else job.env["name"],
        "total_timesteps": job.settings["total_steps"],
        "eval_freq": job.settings["total_steps"],
        "skip_initial_evaluation": True,
        "normalize_observations": job.network["normalise_observations"],
        **{key: job.settings[key] for key in SAME_NAMES},
    }


def ppo(job: Job) -> Any:
    settings, network = job.settings, job.network
    algorithm = rejax.PPO.create(
        **shared_config(job),
        agent_kwargs={"hidden_layer_sizes": network["hidden"], "activation": network["activation"]},
        num_steps=settings["num_steps"],
        num_minibatches=settings["num_minibatches"],
        num_epochs=settings["epochs"],
        gae_lambda=settings["gae_lambda"],
        clip_eps=settings["clip"],
        ent_coef=settings["entropy_weight"],
        # jaxrl's critic always standardises its targets. This is the nearest that Rejax has.
        normalize_rewards=network["normalise_observations"],
    )
    if job.env["name"] != Matching.name:
        return algorithm
    actor = algorithm.actor
    return algorithm.replace(
        actor=MaskedActor(actor.action_dim, actor.hidden_layer_sizes, actor.activation),
        critic=CriticWithoutMask(algorithm.critic),
    )


def replay_config(job: Job) -> dict[str, Any]:
    settings = job.settings
    if settings["train_every"] != 1:
        raise ValueError("Rejax trains after every step.")
    return shared_config(job) | {
        "agent_kwargs": {"activation": job.network["activation"]},
        "buffer_size": settings["buffer_size"],
        "batch_size": settings["batch_size"],
        "fill_buffer": settings["burn_in"],
        "num_epochs": settings["gradient_steps"],
        # Both libraries move the target once for each group of gradient steps, by this much.
        "polyak": (1 - settings["target_rate"]) ** settings["gradient_steps"],
    }


def dqn(job: Job) -> Any:
    if job.network["hidden"] != [64, 64]:
        raise ValueError("Rejax's DQN has two layers of 64.")
    return rejax.DQN.create(
        **replay_config(job),
        eps_start=job.settings["epsilon_start"],
        eps_end=job.settings["epsilon_end"],
        exploration_fraction=job.settings["exploration_fraction"],
    )


def sac(job: Job) -> Any:
    return rejax.SAC.create(**replay_config(job), hidden_layer_sizes=job.network["hidden"])


def greedy(algorithm: Any, state: Any) -> Callable[[jax.Array, jax.Array], jax.Array]:
    """Rejax's own `make_act` samples."""

    def act(obs: jax.Array, key: jax.Array) -> jax.Array:
        if algorithm.normalize_observations:
            obs = algorithm.normalize_obs(state.obs_rms_state, obs)
        if isinstance(algorithm, rejax.DQN):
            return algorithm.agent.apply(state.q_ts.params, obs[None])[0].argmax()
        actor = algorithm.actor
        mode = actor.apply(state.actor_ts.params, obs[None], method="_action_dist").mode()[0]
        if isinstance(algorithm, rejax.SAC):
            return actor.action_loc + actor.action_scale * jnp.tanh(mode)
        return mode if algorithm.discrete else jnp.clip(mode, *actor.action_range)

    return act


def over_seeds(function: Callable[..., Any], job: Job) -> Any:
    """Jit `function`, vmapped only if there are several seeds, and sharded only on request."""
    if job.seeds == 1:
        return jax.jit(function)
    if not job.options.get("shard"):
        return jax.jit(jax.vmap(function))
    mesh = jax.sharding.Mesh(jax.devices()[: math.gcd(job.seeds, jax.device_count())], "seeds")
    spec = jax.sharding.PartitionSpec("seeds")
    return jax.jit(
        jax.shard_map(jax.vmap(function), mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
    )


def run(job: Job) -> Timing:
    if job.options.get("shard"):
        jax.config.update("jax_num_cpu_devices", cores())
    if job.options.get("cache"):
        jax.config.update("jax_compilation_cache_dir", os.environ["XDG_CACHE_HOME"])
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    algorithm = ALGORITHMS[job.stage](job).replace(eval_callback=lambda *_: ())

    def test(state: Any) -> jax.Array:
        env, params = algorithm.env, algorithm.env_params
        return evaluate(greedy(algorithm, state), state.rng, env, params, job.episodes)[1].mean()

    key = jax.random.PRNGKey(job.seed)
    keys = key if job.seeds == 1 else jax.random.split(key, job.seeds)
    began = time.perf_counter()
    program = over_seeds(algorithm.train, job).lower(keys).compile()
    compiled = time.perf_counter()
    state, _ = jax.block_until_ready(program(keys))
    seconds = time.perf_counter() - compiled
    steps, scores = jax.device_get((state.global_step, over_seeds(test, job)(state)))
    return Timing(int(steps.sum()), seconds, compiled - began, scores.ravel().tolist())


ALGORITHMS = {"ppo": ppo, "dqn": dqn, "sac": sac}

if __name__ == "__main__":
    serve(run)
