"""What a run's stages learn from and are judged on."""

import dataclasses
import functools
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxrl.core.actions import Discrete
from jaxrl.core.errors import UserError
from jaxrl.env import tally
from jaxrl.env.base import Environment
from jaxrl.policies.actor import Actor, Uniform
from jaxrl.policies.networks import NetworkSettings
from jaxrl.policies.observations import ObservationSpec
from jaxrl.policies.policy import PolicySpec

if TYPE_CHECKING:
    from jaxrl.data.dataset import Splits


@dataclasses.dataclass
class Problem:
    """An environment with its training params, a dataset, or both."""

    simulator: Environment | None
    params: Any
    dataset: "Splits | None" = None

    @property
    def env(self) -> Environment:
        if self.simulator is None:
            raise UserError('Only "bc" learns from a dataset alone. Name an env.name to play in.')
        return self.simulator

    @functools.cached_property
    def baselines(self) -> dict[str, Actor]:
        random = Uniform(self.env.action_spec(self.params))
        return {"random": random, **self.env.baselines(self.params)}

    @functools.cached_property
    def metric_names(self) -> list[str]:
        shapes = jax.eval_shape(lambda: tally.empty(self.env, self.params, 1))
        totals = {name: np.ones(count.shape[1:]) for name, count in shapes.items()}
        return list({"return": None, **self.env.metrics(totals)})

    def episode_metrics(self, totals: Any) -> dict[str, Any]:
        return self.env.metrics(totals)

    def policy_spec(self, network: NetworkSettings) -> PolicySpec:
        if self.dataset is None:
            return self._spec_of_env(network)
        data = self.dataset.train
        if self.simulator is None:
            return PolicySpec(
                observations=data.observations,
                actions=data.actions,
                network=network,
                masked=data.transitions.mask is not None,
                columns=data.columns,
            )
        spec = self._spec_of_env(network)
        data.check_fits(spec.observations, spec.actions)
        for feature in data.columns.features if data.columns else ():
            if feature.categories is not None or feature.marks_blanks:
                raise UserError(
                    f"Column '{feature.name}' of {data.source.path} has categories or blanks, "
                    f"which {self.env.name}'s observations do not. Give it plain numbers."
                )
        return spec.model_copy(update={"columns": data.columns})

    def _spec_of_env(self, network: NetworkSettings) -> PolicySpec:
        """Read off the shapes that the environment really produces, compiling nothing."""

        def first_view(params: Any) -> tuple[Any, Any]:
            obs, state = self.env.reset(jax.random.key(0), params)
            return obs, self.env.action_mask(state, params)

        obs, mask = jax.eval_shape(first_view, self.params)
        actions = self.env.action_spec(self.params)
        fits = isinstance(actions, Discrete) and (actions.size,)
        if mask is not None and (mask.shape != fits or mask.dtype != bool):
            raise UserError(
                f"{self.env.name}.action_mask gives {mask.dtype} of shape {mask.shape}. "
                f"It must give one bool for each of {actions.size} discrete actions."
            )
        return PolicySpec(
            observations=ObservationSpec.of(obs),
            actions=actions,
            network=network,
            masked=mask is not None,
        )
