"""Makes the tiny runs that every later jaxrl must be able to open.

    python tests/stored_runs.py

A new format gets an archive of its own. One that has been released is never made again.
"""

import io
import json
import sys
import tarfile
import tempfile
from pathlib import Path

import jax
import numpy as np
from interruptions import broken_off

import jaxrl
from jaxrl.core.actions import Discrete
from jaxrl.runs.folder import FORMAT, RunFolder
from jaxrl.runs.saved import StageResult, finished_stages

ARCHIVES = Path(__file__).parent / "stored"

_PPO = {"total_steps": 64, "num_envs": 4, "num_steps": 4, "num_minibatches": 1, "epochs": 1}
_REPLAY = {"total_steps": 32, "num_envs": 2, "num_steps": 4, "buffer_size": 16, "batch_size": 4}
_REPLAY |= {"burn_in": 4, "warmup_steps": 4}
_FIT = {"updates": 2, "gradient_steps": 2, "batch_size": 8}
_CRITICS = _FIT | {"value_hidden": [4], "q_hidden": [4]}
_BC = {"teacher_steps": 64, "epochs": 2, "batch_size": 16}
_DAGGER = {"rounds": 2, "num_envs": 2, "num_steps": 4, "gradient_steps": 2, "batch_size": 4}
_OFFLINE = {"collect": {"ppo_steps": 8192, "steps": 256}, "bc": _BC, "critics": _CRITICS}


def _recipe(env, collect=None, **stages):
    evaluation = {"episodes": 2, "validations": 2, "validation_episodes": 2}
    tables = {"env": {"name": env}, "network": {"hidden": [4]}, "evaluation": evaluation}
    return {"stages": list(stages), **tables, **stages} | ({"collect": collect} if collect else {})


RUNS = {
    "online": _recipe("probes:Rationed", bc=_BC, dagger=_DAGGER, ppo=_PPO),
    "recurrent": _recipe("probes:Cue", ppo=_PPO) | {"network": {"hidden": [4], "memory": 2}},
    "dqn": _recipe("CartPole-v1", dqn=_REPLAY),
    "sac": _recipe("Pendulum-v1", sac=_REPLAY),
    "bppo": _recipe("probes:Aim", **_OFFLINE, bppo=_FIT),
    "iql": _recipe("probes:Aim", **_OFFLINE, iql=_FIT),
    "self_play": _recipe("toy_games:Signal", self_play=_PPO | {"pool_size": 1}),
}


def decisions(path):
    """What each of a run's policies computes for fixed observations."""
    folder, found = RunFolder.open(path), {}
    for stage in finished_stages(folder):
        result = StageResult.load(folder.policies(stage))
        for player in (None, *result.players):
            policy = result.policy(result.best_seed, player)
            found[f"{stage} {player}"] = np.ravel(_decide(policy)).tolist()
    return found


@jax.jit
def _decide(policy):
    spec = policy.spec
    obs = spec.observations.unflatten(np.linspace(-1, 1, spec.observations.size, dtype="f4")[None])
    mask = np.ones((1, spec.actions.size), bool) if spec.masked else None
    features = policy.encode(obs)
    if spec.network.memory:
        return policy.greedy().step(policy.initial_carry(1), obs, mask, jax.random.key(0))[0]
    distribution = policy.score(policy.params, features, mask)
    return distribution.probs if isinstance(spec.actions, Discrete) else distribution.mode()


def make(root):
    for name, recipe in RUNS.items():
        jaxrl.train(recipe, out=root / name, progress=False)
    small = _recipe("CartPole-v1", ppo=_PPO)
    sweep = {"ppo.learning_rate": [0.01, 0.1]}
    jaxrl.train(small, out=root / "sweep", seeds=2, sweep=sweep, progress=False)
    with broken_off("ppo", 2):
        jaxrl.train(small, out=root / "interrupted", progress=False)
    unbroken = jaxrl.train(small, out=root / "unbroken", progress=False)
    expected = {name: decisions(root / name) for name in [*RUNS, "sweep", unbroken.path.name]}
    (root / "expected.json").write_text(json.dumps(expected, indent=1))


if __name__ == "__main__":
    archive = ARCHIVES / f"format-{FORMAT}.tar.xz"
    if archive.exists():
        sys.exit(f"{archive} exists. Remove it first, and only if that format was never released.")
    with tempfile.TemporaryDirectory() as scratch:
        make(Path(scratch))
        ARCHIVES.mkdir(exist_ok=True)
        with tarfile.open(archive, "x:xz") as file:
            for path in sorted(Path(scratch).rglob("*")):
                if path.is_file() and path.name not in ("curves.png", ".lock"):
                    # Orbax's mark of a finished save names the scratch folder.
                    data = path.read_bytes().replace(scratch.encode(), b".")
                    entry = tarfile.TarInfo(str(path.relative_to(scratch)))
                    entry.size = len(data)
                    file.addfile(entry, io.BytesIO(data))
