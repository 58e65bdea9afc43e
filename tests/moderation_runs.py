"""Chat logs and untrained moderation runs, shared by the tests of live use and of audits."""

import warnings

import numpy as np
import pandas as pd
from untrained import random_policy, save_run

import jaxrl
from jaxrl.core import trees
from jaxrl.policies.networks import NetworkSettings
from jaxrl.runs.problem import Problem
from jaxrl_envs.moderation import generate


def chat_frame(threads=120):
    """Generated threads in which toxic messages say 'idiot' more often than benign ones."""
    log = generate.conversations(threads)
    rng = np.random.default_rng(0)
    rude = rng.random(len(log)) < np.where(log.label, 0.8, 0.05)
    words = ["".join(word) for word in rng.choice(list("abcdefghij"), (len(log), 6))]
    return pd.DataFrame(
        {
            "thread": [f"t{thread:04}" for thread in log.thread],
            "user": log.user,
            "text": np.char.add(np.where(rude, "you idiot ", "good game "), words),
            "toxic": log.label,
            "score": log.score.astype(float),
            "language": np.array(log.groups)[log.group],
        }
    )


def untrained_run(path, name, network=None, **options):
    """The folder, and the environment, params and policy in it."""
    with warnings.catch_warnings(action="ignore"):
        env, params = jaxrl.make(name, **options)
    settings = NetworkSettings(hidden=(16,), **(network or {}))
    policy = random_policy(Problem(env, params).policy_spec(settings), seed=1)
    policy.params["mlp"]["Dense_1"]["bias"] += np.float32([0, 0, 0, 2, 2])  # so that it escalates
    digests = {"env.data": trees.digest(params)} if "data" in options else {}
    return save_run(path, policy, digests, env={"name": name, **options}), env, params, policy
