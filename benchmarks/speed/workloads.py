"""What is measured. A new row is one entry in `WORKLOADS`."""

import dataclasses
from typing import Any, Literal

from .contenders import CONTENDERS
from .job import Job

EPISODES = 100
SCORED_SEEDS = 8
# How much wider the workloads that can grow are on a GPU or TPU.
ACCELERATOR_GROWTH = 32

NETWORK = {"hidden": [64, 64], "activation": "tanh", "normalise_observations": False}
PPO = {
    "epochs": 4,
    "learning_rate": 1e-3,
    "anneal": False,
    "gamma": 0.99,
    "gae_lambda": 0.95,
    "clip": 0.2,
    "entropy_weight": 0.01,
    "max_grad_norm": 0.5,
}
REPLAY = {
    "num_envs": 16,
    "num_steps": 32,
    "buffer_size": 100_000,
    "batch_size": 128,
    "burn_in": 1_000,
    "train_every": 1,
    "learning_rate": 1e-3,
    "anneal": False,
    "gamma": 0.99,
    "target_rate": 0.01,
    "max_grad_norm": 10.0,
}
EXPLORATION = {"epsilon_start": 1.0, "epsilon_end": 0.05, "exploration_fraction": 0.2}
JAX = ("jaxrl", "rejax", "jaxrl-no-setup")


@dataclasses.dataclass(frozen=True)
class Workload:
    """One task and its settings, which every contender gets.

    Attributes:
        shape: The network's inputs and outputs, for counting FLOPs.
        steps: One seed's steps in a timed run. 0 stands for `jaxrl --help`.
        torch_steps: The same for the PyTorch peers, where they are given fewer.
        scored_steps: One seed's steps in the run of 8 seeds that gives the final score, if any.
        scored_by: Another workload whose seeds give the final score.
        goal: Makes it a race of whole processes to this return. Its steps are never scaled.
        tuned: Each library's changes to `settings` and `network`, by environment. For a race only.
        grows: What an accelerator multiplies.
        on_request: It runs only when `--only` names it.
    """

    env: dict[str, Any]
    shape: tuple[int, int]
    settings: dict[str, Any]
    steps: int
    contenders: tuple[str, ...] = JAX
    stage: str = "ppo"
    network: dict[str, Any] = dataclasses.field(default_factory=NETWORK.copy)
    recipe: str | None = None
    seeds: int = 1
    torch_steps: int | None = None
    scored_steps: int | None = None
    scored_by: str | None = None
    goal: float | None = None
    tuned: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    grows: Literal["num_envs", "batch_size", "seeds"] | None = None
    on_request: bool = False

    def but(self, **changes: Any) -> "Workload":
        return dataclasses.replace(self, **changes)

    def on_accelerator(self) -> "Workload":
        """Wider, with as many updates as before."""
        if self.grows is None:
            return self
        if self.grows == "seeds":
            return self.but(seeds=self.seeds * ACCELERATOR_GROWTH)
        return self.but(
            settings=self.settings | {self.grows: self.settings[self.grows] * ACCELERATOR_GROWTH},
            steps=self.steps * ACCELERATOR_GROWTH,
            scored_steps=self.scored_steps and self.scored_steps * ACCELERATOR_GROWTH,
        )

    def job(self, contender: str, *, scale: float = 1, seed: int = 0, scored: bool = False) -> Job:
        """A timed run or, if `scored`, the run of many seeds that gives the final score."""
        who = CONTENDERS[contender]
        tuned = self.tuned.get(who.environment, {})
        network = {key: tuned.get(key, value) for key, value in self.network.items()}
        settings = self.settings | {key: tuned[key] for key in tuned if key not in network}
        steps = self.steps
        if scored:
            steps = self.scored_steps or steps
        elif who.environment == "torch":
            steps = self.torch_steps or steps
        steps = settings.get("total_steps", steps) if self.goal else steps * scale
        # Libraries round a part of an update in different ways, so none is asked for.
        update = settings.get("num_envs", 1) * settings.get("num_steps", 1)
        fewest = settings.get("burn_in", 0) // update + 1
        return Job(
            env=self.env,
            network=network,
            stage=self.stage,
            settings=settings | {"total_steps": max(round(steps / update), fewest) * update},
            seed=seed,
            seeds=max(self.seeds, SCORED_SEEDS) if scored else self.seeds,
            episodes=EPISODES,
            recipe=self.recipe,
            # Sharding changes no seed's result and shortens the wait.
            options=who.options | {"shard": True} if scored else who.options,
        )


def ppo(num_envs: int, num_steps: int, num_minibatches: int, **changes: Any) -> dict[str, Any]:
    sizes = {"num_envs": num_envs, "num_steps": num_steps, "num_minibatches": num_minibatches}
    return PPO | sizes | changes


CARTPOLE, PENDULUM = {"name": "CartPole-v1"}, {"name": "Pendulum-v1"}
NARROW = Workload(CARTPOLE, (4, 2), ppo(4, 128, 4), 1_048_576)
WIDE = Workload(CARTPOLE, (4, 2), ppo(256, 32, 8), 1_310_720, grows="num_envs")
MODERATION = Workload(
    {"name": "moderation-classic", "embedding_size": 384},
    (403, 5),
    ppo(4, 4096, 64, epochs=10, learning_rate=3e-4, gamma=0.95),
    131_072,
    ("jaxrl", "sb3", "jaxrl-no-setup", "sb3-threads"),
    recipe="moderation-original",
    torch_steps=16_384,
)
DQN = Workload(
    CARTPOLE,
    (4, 2),
    REPLAY | EXPLORATION | {"gradient_steps": 4},
    81_920,
    ("jaxrl", "rejax"),
    stage="dqn",
    network=NETWORK | {"activation": "relu"},
)
SAC = DQN.but(
    env=PENDULUM, shape=(3, 1), settings=REPLAY | {"gradient_steps": 8}, steps=20_480, stage="sac"
)


def with_small_buffer(workload: Workload) -> Workload:
    steps = workload.steps
    return workload.but(
        settings=workload.settings | {"buffer_size": 2048}, steps=2 * steps, scored_steps=steps
    )


WORKLOADS = {
    "narrow": NARROW.but(
        contenders=(*JAX, "sb3", "jaxrl-warm", "rejax-warm"), torch_steps=12_288, scored_by="seeds"
    ),
    "wide": WIDE.but(contenders=(*JAX, "sb3"), torch_steps=65_536, scored_steps=327_680),
    "seeds": NARROW.but(contenders=(*JAX, "rejax-sharded"), steps=102_400, seeds=16, grows="seeds"),
    "narrow-odd": NARROW.but(settings=ppo(5, 100, 4), steps=1_000_000, scored_steps=60_000),
    "wide-odd": WIDE.but(settings=ppo(250, 30, 6), steps=1_320_000, scored_steps=330_000),
    "pendulum": Workload(
        PENDULUM,
        (3, 1),
        ppo(64, 64, 16, learning_rate=2e-3, gamma=0.95, entropy_weight=0.0),
        1_310_720,
        network=NETWORK | {"normalise_observations": True},
        scored_steps=409_600,
        grows="num_envs",
    ),
    "breakout": Workload(
        {"name": "Breakout-MinAtar"},
        (400, 3),
        ppo(64, 64, 8),
        491_520,
        scored_steps=122_880,
        grows="num_envs",
    ),
    "masked": Workload(
        {"name": "Matching"},
        (17, 300),
        ppo(64, 32, 8, learning_rate=3e-3, gamma=0.5),
        307_200,
        (*JAX, "sb3"),
        torch_steps=20_480,
        scored_steps=102_400,
        grows="num_envs",
    ),
    "bc": Workload(
        {},
        (32, 10),
        {"batch_size": 256, "learning_rate": 1e-3, "anneal": False, "max_grad_norm": 0.5},
        6_000_000,
        ("jaxrl", "flax", "jaxrl-no-setup", "torch"),
        stage="bc",
        torch_steps=1_000_000,
        scored_steps=1_000_000,
        grows="batch_size",
    ),
    "moderation": MODERATION,
    "moderation-full": MODERATION.but(
        steps=1_015_808, torch_steps=None, contenders=("jaxrl", "sb3"), on_request=True
    ),
    "dqn": DQN,
    "sac": SAC,
    # Rejax slows down as its buffer grows, so it is also measured where it is fastest.
    "dqn-small-buffer": with_small_buffer(DQN),
    "sac-small-buffer": with_small_buffer(SAC),
    # README.md records the search behind these settings.
    "solve": Workload(
        CARTPOLE,
        (4, 2),
        ppo(16, 64, 4, learning_rate=3e-3, entropy_weight=0.0),
        51_200,
        ("command", "rejax", "command-warm", "sb3", "rejax-warm"),
        network=NETWORK | {"normalise_observations": True},
        recipe="cartpole",
        goal=475,
        tuned={
            "torch": ppo(8, 32, 1, epochs=20, gamma=0.98, gae_lambda=0.8)
            | {"entropy_weight": 0.0, "normalise_observations": False, "total_steps": 25_600},
        },
    ),
    "memory-1x": WIDE.but(contenders=("jaxrl",), steps=327_680),
    "memory-10x": WIDE.but(contenders=("jaxrl",), steps=3_276_800),
    "help": Workload({}, (0, 0), {}, 0, ("command",)),
}
