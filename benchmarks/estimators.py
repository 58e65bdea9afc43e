"""How often the off-policy intervals and verdicts are right, and how long a large log takes.

python benchmarks/estimators.py study [--logs 200]
python benchmarks/estimators.py speed [--rows 1000000] [--length 1]
"""

import argparse
import dataclasses
import time
import tracemalloc
from typing import Any

import numpy as np
from scipy import optimize, special

from jaxrl.core.actions import Discrete
from jaxrl.core.transitions import Transitions
from jaxrl.evaluation.off_policy import estimate_steps
from jaxrl.evaluation.off_policy_targets import Target

STATES, ACTIONS, FEATURES = 30, 4, 3


@dataclasses.dataclass(frozen=True)
class World:
    """A random finite decision process, so that any policy's value is known exactly.

    The log shows each state only as a few features, in which nothing is linear. Episodes end by
    chance, with odds that depend on the action, or are cut off at `horizon`.
    """

    horizon: int
    clicks: bool
    features: np.ndarray  # [states, features]
    reward: np.ndarray  # [states, actions]
    moves: np.ndarray  # [states, actions, states]
    stops: np.ndarray  # [states, actions]
    logits: np.ndarray  # [states, actions], the logging policy's
    detour: np.ndarray  # [states, actions], a change of logits unrelated to reward

    @classmethod
    def create(cls, horizon: int, clicks: bool = False) -> "World":
        rng = np.random.default_rng(0)
        features = rng.normal(size=(STATES, FEATURES))
        reward = np.sin(features @ rng.normal(size=(FEATURES, ACTIONS))) + features[:, :1]
        return cls(
            horizon,
            clicks,
            features,
            special.expit(reward - 3) if clicks else reward,
            rng.dirichlet(np.full(STATES, 0.2), (STATES, ACTIONS)),
            rng.uniform(0.05, 0.25, (STATES, ACTIONS)),
            0.7 * rng.normal(size=(STATES, ACTIONS)),
            rng.normal(size=(STATES, ACTIONS)) / np.sqrt(horizon),
        )

    @property
    def logging(self) -> np.ndarray:
        return special.softmax(self.logits, axis=1)

    def value(self, policy: np.ndarray) -> float:
        value = np.zeros(STATES)
        for _ in range(self.horizon):
            value = (policy * (self.reward + (1 - self.stops) * (self.moves @ value))).sum(axis=1)
        return float(value.mean())

    def policy_gaining(self, gain: float) -> np.ndarray:
        """A policy well away from the logging one, whose value exceeds it by exactly `gain`."""

        def policy(greed: float) -> np.ndarray:
            pull = greed * self.reward / self.reward.std()
            return special.softmax(self.logits + self.detour + pull, axis=1)

        goal = self.value(self.logging) + gain
        return policy(optimize.brentq(lambda greed: self.value(policy(greed)) - goal, -20, 20))

    def log(self, episodes: int, rng: np.random.Generator) -> tuple[Transitions, np.ndarray]:
        """Logged steps, and the state behind each."""

        def draw(chances: np.ndarray) -> np.ndarray:
            return (chances.cumsum(axis=1)[:, :-1] < rng.random((len(chances), 1))).sum(axis=1)

        episode, state, columns = np.arange(episodes), rng.integers(STATES, size=episodes), []
        for step in range(self.horizon):
            action = draw(self.logging[state])
            ends = rng.random(len(state)) < self.stops[state, action]
            columns.append((episode, state, action, ends, ~ends & (step == self.horizon - 1)))
            episode, state = episode[~ends], draw(self.moves[state, action])[~ends]
        episode, *rest = (np.concatenate(column) for column in zip(*columns, strict=True))
        state, action, ends, cut = (column[np.argsort(episode, kind="stable")] for column in rest)
        mean = self.reward[state, action]
        reward = rng.binomial(1, mean).astype(float) if self.clicks else rng.normal(mean)
        log_prob = np.log(self.logging[state, action])
        steps = Transitions(
            self.features[state], action, reward, ends, cut, None, log_prob=log_prob
        )
        return steps, state


def reports(
    world: World, policy: np.ndarray, episodes: int, seeds: range, models: bool
) -> list[dict[str, Any]]:
    def report(seed: int) -> dict[str, Any]:
        steps, state = world.log(episodes, np.random.default_rng(seed))
        target = Target(lambda rows: policy[state[rows]])
        return estimate_steps(steps, Discrete(ACTIONS), target, models=models, seed=seed)

    return [report(seed) for seed in seeds]


def study(world: World, episodes: int, logs: int, models: bool = True) -> dict[str, float]:
    """The shares of logs with the truth covered, a real gain found, and no gain called better.

    The standard error is the spread of the estimated gain over the logs with no true gain. The
    real gain is four of those, and is judged on fresh logs.
    """
    level = world.policy_gaining(0.0)
    on_level = reports(world, level, episodes, range(logs), models)
    error = float(np.std([report["gain"]["mean"] for report in on_level], ddof=1))
    ahead = world.policy_gaining(4 * error)
    on_ahead = reports(world, ahead, episodes, range(logs, 2 * logs), models)

    def coverage(policy: np.ndarray, found: list[dict[str, Any]]) -> float:
        intervals = [report["estimates"][report["recommended"]] for report in found]
        truth = world.value(policy)
        return float(np.mean([i["low"] <= truth <= i["high"] for i in intervals]))

    def better(found: list[dict[str, Any]]) -> float:
        return float(np.mean([report["verdict"] == "better" for report in found]))

    return {
        "coverage": min(coverage(level, on_level), coverage(ahead, on_ahead)),
        "power": better(on_ahead),
        "false better": better(on_level),
    }


def speed(rows: int, length: int) -> str:
    """Without models, on episodes of `length` rows on average."""
    rng = np.random.default_rng(0)
    steps = Transitions(
        obs=np.zeros((rows, 0), np.float32),
        action=rng.integers(ACTIONS, size=rows, dtype=np.int32),
        reward=rng.random(rows, np.float32),
        terminated=rng.random(rows) < 1 / length,
        truncated=np.zeros(rows, bool),
        next_obs=None,
        log_prob=np.full(rows, -np.log(ACTIONS), np.float32),
    )
    chances = special.softmax(np.arange(ACTIONS) / length)
    target = Target(lambda rows: np.tile(chances, (len(steps.action[rows]), 1)))
    size = sum(array.nbytes for array in vars(steps).values() if array is not None)
    tracemalloc.start()
    start = time.perf_counter()
    estimate_steps(steps, Discrete(ACTIONS), target, models=False)
    seconds, extra = time.perf_counter() - start, tracemalloc.get_traced_memory()[1]
    return f"{seconds:.2f} s, {extra / 1e6:.0f} MB beside {size / 1e6:.0f} MB of featureless arrays"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("what", choices=["study", "speed"])
    parser.add_argument("--logs", type=int, default=200)
    parser.add_argument("--no-models", action="store_true")
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--length", type=int, default=1)
    options = parser.parse_args()
    if options.what == "speed":
        print(speed(options.rows, options.length))
        return
    for name, world, episodes in [
        ("one-step", World.create(1), 1000),
        ("one-step clicks", World.create(1, clicks=True), 2000),
        ("sequential", World.create(8), 400),
    ]:
        shares = study(world, episodes, options.logs, not options.no_models)
        print(f"{name}:", ", ".join(f"{what} {share:.1%}" for what, share in shares.items()))


if __name__ == "__main__":
    main()
