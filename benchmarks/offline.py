"""Gradient steps a second of the offline stages, at the sizes of the recipe `bppo-full`.

python benchmarks/offline.py jaxrl|torch|d3rlpy [--seconds 3]

Run each contender with the Python of an environment that holds it. All use float32, every core,
and random data with Hopper's dimensions. Compilation and a first call are not timed.
"""

import argparse
import copy
import itertools
import json
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

ROWS, FEATURES, ACTIONS, EPISODE = 10_240, 11, 3, 256
BATCH, RATE, GAMMA = 512, 1e-4, 0.99
WIDE, DEEP = (1024, 1024), (512, 512, 512)
STEPS = ROWS // BATCH

# A stage's name, and a function that takes STEPS steps of it.
Contender = Iterator[tuple[str, Callable[[], Any]]]


def random_log() -> tuple[np.ndarray, ...]:
    """Observations, actions, rewards and terminations."""
    rng = np.random.default_rng(0)
    obs = rng.standard_normal((ROWS, FEATURES), np.float32)
    action = np.tanh(obs[:, :ACTIONS] + 0.2 * rng.standard_normal((ROWS, ACTIONS), np.float32))
    return obs, action, rng.random(ROWS, np.float32), np.arange(1, ROWS + 1) % EPISODE == 0


def jaxrl_stages() -> Contender:
    """The runner's own programs. BPPO selects nothing, and nor does the PyTorch loop."""
    import jaxrl

    jaxrl.setup()
    from jaxrl.core import trees
    from jaxrl.core.actions import Continuous
    from jaxrl.learners.bc import BC, Examples
    from jaxrl.learners.bppo import BPPO
    from jaxrl.learners.critics import SarsaCritics
    from jaxrl.learners.experience import Experience
    from jaxrl.policies.observations import ObservationSpec
    from jaxrl.policies.policy import PolicySpec
    from jaxrl.runs.placement import Placement
    from jaxrl.runs.programs import Origin, Programs
    from jaxrl.runs.recipe import resolve

    overrides = {
        "dataset.path": "unused",
        "critics.gradient_steps": STEPS,
        "bppo.selection": "none",
    }
    recipe = resolve("bppo-full", overrides)
    bc, critics, bppo = recipe.stages.values()
    obs, action, reward, ended = random_log()
    successor = np.arange(ROWS, dtype=np.int32) + ~ended
    log = Experience(obs, None, action, reward, ended, np.zeros(ROWS, bool), successor)
    logs = log, trees.take(log, slice(EPISODE))
    spec = PolicySpec(
        observations=ObservationSpec.of(obs[0]),
        actions=Continuous((-1.0,) * ACTIONS, (1.0,) * ACTIONS),
        network=recipe.network,
    )
    origin = Origin(np.zeros(1, np.int32), np.zeros(1, np.int32), None, spec)
    for name, learner, updates in [
        ("bc", BC(bc, *(Examples(part.obs, None, part.action) for part in logs)), 1),
        ("critics", SarsaCritics(critics, *logs), 1),
        ("bppo", BPPO(critics, *logs, bppo), STEPS),
    ]:
        programs = Programs(learner, origin, Placement.of_members(1, paired=learner.uses_pairs))
        stored = [programs.start()]

        def run(programs: Programs = programs, stored: Any = stored, count: int = updates) -> None:
            stored[0] = programs.run(stored[0], count)[0]

        yield name, run
        state = programs.fetch(lambda whole: whole, stored[0])
        extras = trees.by_path(learner.extras(state))
        origin = origin.replace(policy=learner.policy(state), extras=extras)


def torch_stages() -> Contender:
    """Eager, with fused Adam and with no gradient through anything that is not being fitted."""
    import torch

    def network(*sizes: int) -> tuple[Any, Any]:
        pairs = itertools.pairwise(sizes)
        layers = [part for pair in pairs for part in (torch.nn.Linear(*pair), torch.nn.ReLU())]
        module = torch.nn.Sequential(*layers[:-1])
        return module, torch.optim.Adam(module.parameters(), RATE, fused=True)

    def gaussian(module: Any, states: Any) -> Any:
        mean, spread = module(states).tanh().chunk(2, dim=-1)
        return torch.distributions.Normal(mean, (2.5 * (spread - 1)).exp(), validate_args=False)

    def descend(optimiser: Any, loss: Any, max_norm: float | None = None) -> None:
        optimiser.zero_grad()
        loss.backward()
        if max_norm:
            torch.nn.utils.clip_grad_norm_(optimiser.param_groups[0]["params"], max_norm)
        optimiser.step()

    obs, action, reward, ended = map(torch.as_tensor, random_log())
    pairs, returns = torch.cat([obs, action], dim=1), torch.randn(ROWS)
    policy, policy_adam = network(FEATURES, *WIDE, 2 * ACTIONS)
    v, v_adam = network(FEATURES, *DEEP, 1)
    q, q_adam = network(FEATURES + ACTIONS, *WIDE, 1)
    target, old = copy.deepcopy(q), copy.deepcopy(policy)

    def bc() -> None:
        for rows in torch.randint(ROWS, (STEPS, BATCH)):
            descend(policy_adam, -gaussian(policy, obs[rows]).log_prob(action[rows]).sum(1).mean())

    def critics() -> None:
        for step, rows in enumerate(torch.randint(ROWS - 1, (STEPS, BATCH))):
            descend(v_adam, (v(obs[rows])[:, 0] - returns[rows]).square().mean())
            with torch.no_grad():
                backup = reward[rows] + GAMMA * ~ended[rows] * target(pairs[rows + 1])[:, 0]
            descend(q_adam, (q(pairs[rows])[:, 0] - backup).square().mean())
            if step % 2:
                for trailing, leading in zip(target.parameters(), q.parameters(), strict=True):
                    trailing.data.lerp_(leading.data, 0.005)

    def bppo() -> None:
        for rows in torch.randint(ROWS, (STEPS, BATCH)):
            states = obs[rows]
            with torch.no_grad():
                before = gaussian(old, states)
                drawn = before.sample()
                gain = (q(torch.cat([states, drawn.clamp(-1, 1)], dim=1)) - v(states))[:, 0]
                gain = (gain - gain.mean()) / (gain.std() + 1e-10)
                gain *= torch.where(gain > 0, 0.9, 0.1)
            ratio = (gaussian(policy, states).log_prob(drawn) - before.log_prob(drawn)).sum(1).exp()
            loss = -torch.minimum(ratio * gain, ratio.clamp(0.75, 1.25) * gain).mean()
            descend(policy_adam, loss, 0.5)
            old.load_state_dict(policy.state_dict())

    yield from {"bc": bc, "critics": critics, "bppo": bppo}.items()


def d3rlpy_stages() -> Contender:
    """Its stochastic BC, without the logging and saving that `fit` adds."""
    import d3rlpy

    obs, action, reward, ended = random_log()
    log = d3rlpy.dataset.MDPDataset(obs, action, reward, ended)
    encoder = d3rlpy.models.VectorEncoderFactory(list(WIDE))
    learner = d3rlpy.algos.BCConfig(
        batch_size=BATCH, learning_rate=RATE, policy_type="stochastic", encoder_factory=encoder
    ).create()
    learner.build_with_dataset(log)
    yield "bc", lambda: [learner.update(log.sample_transition_batch(BATCH)) for _ in range(STEPS)]


def measure(run: Callable[[], Any], seconds: float) -> dict[str, float]:
    """Medians over at least three calls. The second figure holds up better on a busy machine."""
    run()
    taken: list[np.ndarray] = []
    while len(taken) < 3 or sum(wall for wall, _ in taken) < seconds:
        began = time.perf_counter(), time.process_time()
        run()
        taken.append(np.subtract((time.perf_counter(), time.process_time()), began))
    wall, processor = (STEPS / np.median(taken, axis=0)).round(1)
    return {"steps_per_second": wall, "steps_per_core_second": processor}


def main() -> None:
    contenders = {"jaxrl": jaxrl_stages, "torch": torch_stages, "d3rlpy": d3rlpy_stages}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contender", choices=contenders)
    parser.add_argument("--seconds", type=float, default=3.0, help="for each stage")
    options = parser.parse_args()
    for name, run in contenders[options.contender]():
        print(json.dumps({"stage": name, **measure(run, options.seconds)}), flush=True)


if __name__ == "__main__":
    main()
