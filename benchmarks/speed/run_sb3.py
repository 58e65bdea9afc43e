"""The Stable-Baselines3 worker: PPO or MaskablePPO, on the CPU as its docs advise."""

import functools
import time
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
import stable_baselines3
import torch
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv

from . import matching, matching_numpy, moderation_numpy
from .job import Job, Timing, serve
from .processes import EXPORTED, cores

ACTIVATIONS = {"tanh": torch.nn.Tanh, "relu": torch.nn.ReLU}


def factory(name: str, *, test: bool = False) -> Callable[[], gymnasium.Env]:
    if name == "Matching":
        return functools.partial(matching_numpy.Matching, matching.tables())
    if name == "moderation-classic":
        return functools.partial(moderation_numpy.Moderation, dict(np.load(EXPORTED)), 2 * test)
    return functools.partial(gymnasium.make, name, disable_env_checker=True)


def algorithm_for(envs: DummyVecEnv) -> tuple[Any, Any]:
    """The class that trains on `envs`, and the function that evaluates it."""
    if not hasattr(envs.envs[0], "action_masks"):
        return stable_baselines3.PPO, evaluate_policy
    from sb3_contrib import MaskablePPO
    from sb3_contrib.common.maskable import evaluation

    return MaskablePPO, evaluation.evaluate_policy


def one_seed(job: Job, seed: int) -> tuple[int, float, float]:
    """Steps, seconds and the final return."""
    settings, network = job.settings, job.network
    if network["normalise_observations"]:
        raise NotImplementedError("This worker does not normalise observations.")
    envs = DummyVecEnv([factory(job.env["name"])] * settings["num_envs"])
    algorithm, evaluate = algorithm_for(envs)
    model = algorithm(
        "MlpPolicy",
        envs,
        policy_kwargs={
            "net_arch": {"pi": network["hidden"], "vf": network["hidden"]},
            "activation_fn": ACTIVATIONS[network["activation"]],
        },
        n_steps=settings["num_steps"],
        batch_size=settings["num_envs"] * settings["num_steps"] // settings["num_minibatches"],
        n_epochs=settings["epochs"],
        clip_range=settings["clip"],
        ent_coef=settings["entropy_weight"],
        seed=seed,
        device="cpu",
        **{key: settings[key] for key in ("learning_rate", "gamma", "gae_lambda", "max_grad_norm")},
    )
    began = time.perf_counter()
    model.learn(settings["total_steps"])
    seconds = time.perf_counter() - began
    tests = DummyVecEnv([factory(job.env["name"], test=True)] * job.episodes)
    tests.seed(1_000_000 + seed * job.episodes)
    score, _ = evaluate(model, tests, job.episodes, deterministic=True, warn=False)
    return model.num_timesteps, seconds, float(score)


def run(job: Job) -> Timing:
    torch.set_num_threads(job.options.get("threads", cores()))
    # Checking every distribution's arguments is a good part of a small network's time.
    torch.distributions.Distribution.set_default_validate_args(False)
    runs = [one_seed(job, job.seed + index) for index in range(job.seeds)]
    steps, seconds, scores = zip(*runs, strict=True)
    return Timing(sum(steps), sum(seconds), None, list(scores))


if __name__ == "__main__":
    serve(run)
