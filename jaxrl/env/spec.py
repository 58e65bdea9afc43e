"""The policy that an environment calls for, read off its shapes with nothing compiled."""

from typing import Any

import jax

from jaxrl.core.errors import UserError
from jaxrl.env.base import Environment
from jaxrl.env.check import mask_fault
from jaxrl.policies.networks import NetworkSettings
from jaxrl.policies.observations import ObservationSpec
from jaxrl.policies.policy import PolicySpec


def first_view(env: Environment, params: Any) -> tuple[Any, Any]:
    """The shapes of an observation and its mask."""

    def view(params: Any) -> tuple[Any, Any]:
        obs, state = env.reset(jax.random.key(0), params)
        return obs, env.action_mask(state, params)

    return jax.eval_shape(view, params)


def policy_spec(env: Environment, params: Any, network: NetworkSettings) -> PolicySpec:
    (obs, mask), actions = first_view(env, params), env.action_spec(params)
    if fault := mask_fault(mask, actions):
        raise UserError(f"{env.name}.{fault}")
    observations = ObservationSpec.of(obs)
    return PolicySpec(
        observations=observations, actions=actions, network=network, masked=mask is not None
    )
