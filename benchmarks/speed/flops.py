"""The matrix-product arithmetic that one step of a workload cannot do without."""

import itertools
from typing import NamedTuple

from .workloads import Workload


class Cost(NamedTuple):
    """FLOPs for one row through an MLP: forward alone, and forward with the weights' gradient."""

    forward: int
    training: int

    @classmethod
    def of(cls, *widths: int) -> "Cost":
        layers = [2 * a * b for a, b in itertools.pairwise(widths)]
        # Nothing needs the gradient of the inputs.
        return cls(sum(layers), 3 * sum(layers) - layers[0])


def per_step(workload: Workload) -> float:
    """FLOPs for one environment step, or one row of data, with its share of the updates."""
    (inputs, outputs), hidden = workload.shape, workload.network["hidden"]
    settings = workload.settings
    actor = Cost.of(inputs, *hidden, outputs)
    if workload.stage == "bc":
        return actor.training
    if workload.stage == "ppo":
        critic = Cost.of(inputs, *hidden, 1)
        fitting = settings["epochs"] * (actor.training + critic.training)
        return actor.forward + critic.forward + fitting
    replays = settings["gradient_steps"] * settings["batch_size"] / settings["num_envs"]
    if workload.stage == "dqn":
        return actor.forward + replays * (actor.training + 2 * actor.forward)
    # Each of SAC's twins is fitted, gives a target, and takes the actor's action there and back.
    actor, twin = Cost.of(inputs, *hidden, 2 * outputs), Cost.of(inputs + outputs, *hidden, 1)
    twins = 2 * (twin.training + 3 * twin.forward)
    return actor.forward + replays * (actor.forward + actor.training + twins)
