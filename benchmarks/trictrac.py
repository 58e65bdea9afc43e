"""Time trictrac against Pgx's backgammon, or play matches of its baselines or of a run.

python benchmarks/trictrac.py speed    # needs the pgx extra
python benchmarks/trictrac.py matches [RUN]
"""

import argparse
import itertools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxrl
from jaxrl.core.distributions import Categorical
from jaxrl.env.against import against
from jaxrl.env.episodes import play
from jaxrl.policies.actor import Actor, Decision
from jaxrl_envs.trictrac.plays import ACTIONS, GO

STEPS = 128


class Engine(NamedTuple):
    """One game as `(observation, mask, state)` from a key, and from a key, state and action."""

    reset: Callable[..., Any]
    step: Callable[..., Any]


def trictrac() -> Engine:
    env, params = jaxrl.make("trictrac")

    def seen(obs: Any, state: Any, *_: Any) -> Any:
        return obs, env.action_mask(state, params), state

    return Engine(
        lambda key: seen(*env.reset(key, params)),
        lambda key, state, action: seen(*env.step(key, state, action, params)),
    )


def backgammon() -> Engine:
    import pgx
    from pgx.experimental import auto_reset

    env = pgx.make("backgammon")
    step = auto_reset(env.step, env.init)

    def seen(state: Any) -> Any:
        return state.observation, state.legal_action_mask, state

    return Engine(
        lambda key: seen(env.init(key)), lambda key, state, action: seen(step(state, action, key))
    )


def random_play(engine: Engine, lanes: Any, key: jax.Array) -> tuple[Any, jax.Array]:
    """STEPS uniform legal decisions in each lane. Every observation goes into the result."""

    def decide(carry: Any, key: jax.Array) -> tuple[Any, None]:
        (obs, mask, state), seen = carry
        choice_key, step_key = jax.random.split(key)
        choices = Categorical.from_logits(jnp.zeros(mask.shape), mask)
        action = choices.sample(Categorical.noise(choice_key, mask.shape[:1], mask.shape[1]))
        lanes = jax.vmap(engine.step)(jax.random.split(step_key, len(mask)), state, action)
        return (lanes, seen + obs), None

    return jax.lax.scan(decide, (lanes, jnp.zeros_like(lanes[0])), jax.random.split(key, STEPS))[0]


def measure(engine: Engine, lanes: int, seconds: float) -> tuple[float, float]:
    """Decisions a second over all devices, and the seconds to trace and compile the loop."""
    devices = jax.local_device_count()
    keys = jax.random.split(jax.random.key(0), (devices, lanes // devices))
    carry = jax.pmap(jax.vmap(engine.reset))(keys)
    loop = jax.pmap(lambda carry, key: random_play(engine, carry, key))
    batches = (jax.random.split(jax.random.key(n), devices) for n in itertools.count(1))

    began = time.perf_counter()
    loop = loop.lower(carry, next(batches)).compile()
    compiling = time.perf_counter() - began

    carry, _ = jax.block_until_ready(loop(carry, next(batches)))
    began, decisions = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - began) < seconds:
        carry, _ = jax.block_until_ready(loop(carry, next(batches)))
        decisions += keys.size * STEPS
    return decisions / elapsed, compiling


def speed(options: argparse.Namespace) -> None:
    jaxrl.setup()
    jax.config.update("jax_enable_compilation_cache", False)
    rates = []
    for make in (trictrac, backgammon):
        rate, compiling = measure(make(), options.lanes, options.seconds)
        print(f"{make.__name__:<11}{rate:>11,.0f} steps/s, compiled in {compiling:.1f} s")
        rates.append(rate)
    print(f"ratio {rates[0] / rates[-1]:.1f}")


class Stubborn(Actor):
    """Another actor, made to go whenever it may, or never."""

    actor: Actor
    goes: Any

    def noise(self, key: jax.Array, shape: tuple[int, ...]) -> Any:
        return self.actor.noise(key, shape)

    def decide(self, carry: Any, obs: Any, mask: Any, noise: Any) -> Decision:
        kept = ~mask[:, GO:] | ((np.arange(ACTIONS) == GO) == self.goes)
        return self.actor.decide(carry, obs, mask & kept, noise)


def matches(options: argparse.Namespace) -> None:
    jaxrl.setup()
    game, params = jaxrl.make("trictrac")
    actors = game.actors("player", params)
    actors["random, always going"] = Stubborn(actors["random"], True)
    pairs = [*itertools.product(("greedy", "first"), ("random", "random, always going"))]
    if options.folder:
        actors["policy"] = policy = jaxrl.load(options.folder).greedy()
        actors["policy, always holding"] = Stubborn(policy, False)
        pairs = [("policy", "greedy"), ("policy, always holding", "greedy")]
    for name, rival in pairs:
        env = against(game, params, actors[rival])
        wins = play(*env, actors[name], jax.random.key(0), options.games)["wins"]
        print(f"{name} against {rival}: {wins.mean():.2%} ({wins.sum():.0f} of {len(wins)})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    commands = parser.add_subparsers(required=True)
    timing = commands.add_parser("speed")
    timing.add_argument("--lanes", type=int, default=1024)
    timing.add_argument("--seconds", type=float, default=3.0)
    timing.set_defaults(run=speed)
    games = commands.add_parser("matches")
    games.add_argument("folder", metavar="RUN", nargs="?")
    games.add_argument("--games", type=int, default=10_000)
    games.set_defaults(run=matches)
    options = parser.parse_args()
    options.run(options)


if __name__ == "__main__":
    main()
