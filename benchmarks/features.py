"""Memory, DAgger, self-play against a perfect player, and the time that `act` takes.

python benchmarks/features.py [memory] [dagger] [tic-tac-toe] [act]

tic-tac-toe needs the extra pgx, and act needs stable-baselines3.
"""

import argparse
import functools
import statistics
import tempfile
import time
import timeit
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import jaxrl

SEEDS = 8
LINES = [[0, 1, 2], [3, 4, 5], [6, 7, 8], [0, 3, 6], [1, 4, 7], [2, 5, 8], [0, 4, 8], [2, 4, 6]]


def train(recipe: Any, folder: str, **options: Any) -> jaxrl.Run:
    return jaxrl.train(recipe, out=tempfile.mkdtemp(dir=folder), progress=False, **options)


def report(label: str, run: jaxrl.Run, policy: str) -> None:
    figure = run.results[policy]["return"]
    print(f"{label}: {figure['mean']:.3f} [{figure['low']:.3f}, {figure['high']:.3f}]")


def memory(folder: str) -> None:
    for size in (0, 32):
        recipe = {"stages": ["ppo"], "network": {"memory": size}, "ppo": {"total_steps": 200_000}}
        report(f"memory {size}", train(recipe, folder, env="tasks:Recall", seeds=SEEDS), "ppo")


def dagger(folder: str) -> None:
    """Each gets 8,192 labels and 4,096 gradient steps. BC has 1,024 more labels to select on."""
    tables = {
        "bc": {"teacher_steps": 8192, "epochs": 128},
        "dagger": {"rounds": 16, "num_envs": 8, "num_steps": 64, "gradient_steps": 256},
    }
    common = {
        "env": {"name": "tasks:Ridge", "teacher": "tasks:walker"},
        "evaluation": {"validations": 0},
    }
    for stage, table in tables.items():
        report(
            stage, train({"stages": [stage], stage: table, **common}, folder, seeds=SEEDS), stage
        )


def losing_lines(policy: jaxrl.Policy, starts: bool) -> int:
    """How many games the policy loses, out of all that any opponent could play against it."""

    @functools.cache
    def losses(board: tuple[int, ...], own_turn: bool) -> int:
        cells = np.array(board)
        totals = cells[LINES].sum(axis=1)
        if abs(totals).max() == 3 or cells.all():
            return int(totals.min() == -3)
        if own_turn:
            obs = np.stack([cells == 1, cells == -1], axis=-1).reshape(3, 3, 2)
            moves = [int(policy.act(obs, cells == 0))]
        else:
            moves = np.flatnonzero(cells == 0).tolist()
        mark = 1 if own_turn else -1
        return sum(losses((*board[:at], mark, *board[at + 1 :]), not own_turn) for at in moves)

    return losses((0,) * 9, starts)


def tic_tac_toe(folder: str) -> None:
    began = time.perf_counter()
    run = train("tic-tac-toe", folder, seeds=SEEDS)
    print(f"{SEEDS} seeds in {time.perf_counter() - began:.0f} s")
    for seed in range(SEEDS):
        policy = jaxrl.load(run.path, seed=seed)
        first, second = (losing_lines(policy, starts) for starts in (True, False))
        print(f"seed {seed}: loses {first} lines of play moving first, {second} moving second")


def act(folder: str) -> None:
    """One CartPole observation through two layers of 64, until the action is a Python int."""
    from stable_baselines3 import PPO

    policy = jaxrl.load(train("cartpole", folder, overrides={"ppo.total_steps": 4096}).path)
    peer, obs = PPO("MlpPolicy", "CartPole-v1", device="cpu"), np.float32([0, 0.1, 0, -0.1])
    key = jax.random.key(0)
    calls: dict[str, Callable[[], int]] = {
        "jaxrl": lambda: int(policy.act(obs)),
        "Stable-Baselines3": lambda: int(peer.predict(obs, deterministic=True)[0]),
        "jaxrl, sampling": lambda: int(policy.act(obs, key=key)),
        "Stable-Baselines3, sampling": lambda: int(peer.predict(obs)[0]),
    }
    rounds = [[timeit.timeit(call, number=1000) for call in calls.values()] for _ in range(7)]
    for name, seconds in zip(calls, zip(*rounds, strict=True), strict=True):
        print(f"{name}: {statistics.median(seconds) * 1000:.1f} µs")


CASES = {"memory": memory, "dagger": dagger, "tic-tac-toe": tic_tac_toe, "act": act}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="+", choices=CASES)
    cases = parser.parse_args().cases
    jaxrl.setup()
    with tempfile.TemporaryDirectory() as folder:
        for case in cases:
            CASES[case](folder)


if __name__ == "__main__":
    main()
