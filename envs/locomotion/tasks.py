"""What sets the tasks apart: the defaults of Gymnasium's v5 environments."""

import dataclasses
from math import inf


@dataclasses.dataclass(frozen=True)
class Task:
    """A planar body that is paid for moving along x. Ranges exclude their ends.

    Attributes:
        twin: The Gymnasium environment that it reproduces.
        model_file: Among Gymnasium's assets.
        substeps: Physics steps for each action.
        control_cost: For each unit of squared action.
        reset_noise: Half the width of the uniform noise on the first positions and velocities.
        normal_velocity_noise: The velocities' noise is normal instead, with that deviation.
        observed_speed: Observed velocities are clipped to this.
        healthy_reward: For each step that ends healthy.
        height: The healthy range of the torso's height.
        tilt: The largest healthy size of the torso's angle.
        magnitude: The largest healthy size of any angle or velocity.
    """

    name: str
    twin: str
    model_file: str
    substeps: int
    control_cost: float
    reset_noise: float
    normal_velocity_noise: bool = False
    observed_speed: float = inf
    healthy_reward: float = 0.0
    height: tuple[float, float] = (-inf, inf)
    tilt: float = inf
    magnitude: float = inf


HOPPER = Task(
    name="hopper",
    twin="Hopper-v5",
    model_file="hopper.xml",
    substeps=4,
    control_cost=1e-3,
    reset_noise=5e-3,
    observed_speed=10.0,
    healthy_reward=1.0,
    height=(0.7, inf),
    tilt=0.2,
    magnitude=100.0,
)
HALFCHEETAH = Task(
    name="halfcheetah",
    twin="HalfCheetah-v5",
    model_file="half_cheetah.xml",
    substeps=5,
    control_cost=0.1,
    reset_noise=0.1,
    normal_velocity_noise=True,
)
WALKER2D = Task(
    name="walker2d",
    twin="Walker2d-v5",
    model_file="walker2d_v5.xml",
    substeps=4,
    control_cost=1e-3,
    reset_noise=5e-3,
    observed_speed=10.0,
    healthy_reward=1.0,
    height=(0.8, 2.0),
    tilt=1.0,
)
TIME_LIMIT = 1000

# D4RL's random and expert returns (Fu et al., 2020). They were measured on the older Gym tasks.
REFERENCE_RETURNS = {
    "Hopper": (-20.272305, 3234.3),
    "HalfCheetah": (-280.178953, 12135.0),
    "Walker2d": (1.629008, 4592.3),
}
