"""Starts, observations, rewards and health, from positions and velocities `[joints]`.

Positions begin with the torso's x, its height and its angle.
"""

import jax
import jax.numpy as jnp

from .tasks import Task


def start(task: Task, key: jax.Array, rest: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The first positions and velocities, scattered about standing still in the pose `rest`."""
    position_key, velocity_key = jax.random.split(key)
    offset = jax.random.uniform(position_key, rest.shape, minval=-1.0)
    if task.normal_velocity_noise:
        velocity = jax.random.normal(velocity_key, rest.shape)
    else:
        velocity = jax.random.uniform(velocity_key, rest.shape, minval=-1.0)
    return rest + task.reset_noise * offset, task.reset_noise * velocity


def observe(task: Task, position: jax.Array, velocity: jax.Array) -> jax.Array:
    """`[2 * joints - 1]`: everything but x."""
    limit = task.observed_speed
    return jnp.concatenate([position[1:], jnp.clip(velocity, -limit, limit)])


def is_healthy(task: Task, position: jax.Array, velocity: jax.Array) -> jax.Array:
    """False ends the episode. It is false for numbers that are not finite, whatever the task."""
    height, angle = position[1], position[2]
    upright = (task.height[0] < height) & (height < task.height[1]) & (abs(angle) < task.tilt)
    return upright & (abs(jnp.concatenate([position[2:], velocity])) < task.magnitude).all()


def reward(task: Task, speed: jax.Array, action: jax.Array, healthy: jax.Array) -> jax.Array:
    """For a step whose mean velocity along x was `speed`."""
    return speed + task.healthy_reward * healthy - task.control_cost * jnp.square(action).sum()
