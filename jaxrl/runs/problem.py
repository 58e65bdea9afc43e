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
from jaxrl.env.episodes import play
from jaxrl.evaluation import simulated
from jaxrl.policies.actor import Actor, Uniform
from jaxrl.policies.networks import NetworkSettings
from jaxrl.policies.observations import ObservationSpec
from jaxrl.policies.policy import PolicySpec

if TYPE_CHECKING:
    from jaxrl.data.dataset import Splits
    from jaxrl.env.host import HostEnvironment


@dataclasses.dataclass
class Problem:
    """An environment with its training params, a dataset, or both.

    Attributes:
        host: Where episodes are played for scores, if that is Gymnasium and not `simulator`.
        played_steps: How many environment steps `score` has used.
    """

    simulator: Environment | None
    params: Any
    dataset: "Splits | None" = None
    host: "HostEnvironment | None" = None
    played_steps: int = 0

    @property
    def env(self) -> Environment:
        if self.simulator is None and self.host is not None:
            raise UserError(
                f"{self.host.name} runs on the host, so it can score a policy but not train one. "
                "Set env.name to an environment from `jaxrl list`, or learn from a dataset alone."
            )
        if self.simulator is None:
            raise UserError(
                'Only "bc", "critics", "bppo" and "iql" learn from a dataset alone. '
                "Name an env.name to play in."
            )
        return self.simulator

    @property
    def playable(self) -> bool:
        return self.simulator is not None or self.host is not None

    @property
    def env_name(self) -> str:
        return (self.host or self.env).name

    def limits(self, split: Any) -> dict[str, float]:
        if self.simulator is None:
            return {}
        return self.env.limits(self.env.split(self.params, split))

    def score(self, split: Any, actor: Actor, key: jax.Array, episodes: int) -> simulated.Scores:
        """Play the greedy actor on the "validation" or the "test" side of the environment."""
        if self.host is None:
            totals = play(
                self.env, self.env.split(self.params, split), actor.greedy(), key, episodes
            )
        else:
            from jaxrl.env import host

            totals = host.play(self.host, actor.greedy(), key, episodes)
        self.played_steps += int(totals["length"].sum())
        if self.simulator is None:
            return {"return": totals["return"]}
        return simulated.scores_of(self.env, totals)

    @functools.cached_property
    def baselines(self) -> dict[str, Actor]:
        if self.simulator is None and self.host is not None:
            return self.host.baselines
        random = Uniform(self.env.action_spec(self.params))
        return {"random": random, **self.env.baselines(self.params)}

    @functools.cached_property
    def metric_names(self) -> list[str]:
        if self.simulator is None:
            return ["return"]
        shapes = jax.eval_shape(lambda: tally.empty(self.env, self.params, 1))
        totals = {name: np.ones(count.shape[1:]) for name, count in shapes.items()}
        return list({"return": None, **self.env.metrics(totals)})

    def episode_metrics(self, totals: Any) -> dict[str, Any]:
        return self.env.metrics(totals)

    def policy_spec(self, network: NetworkSettings) -> PolicySpec:
        if self.dataset is None:
            return self._spec_of_env(network)
        data = self.dataset.train
        if not self.playable:
            return PolicySpec(
                observations=data.observations,
                actions=data.actions,
                network=network,
                masked=data.transitions.mask is not None,
                columns=data.columns,
                from_dataset=True,
            )
        spec = self._spec_of_env(network)
        data.check_fits(spec.observations, spec.actions)
        for feature in data.columns.features if data.columns else ():
            if feature.categories is not None or feature.marks_blanks:
                raise UserError(
                    f"Column '{feature.name}' of {data.source.path} has categories or blanks, "
                    f"which {self.env_name}'s observations do not. Give it plain numbers."
                )
        return spec.model_copy(update={"columns": data.columns, "from_dataset": True})

    def _spec_of_env(self, network: NetworkSettings) -> PolicySpec:
        """Read off the shapes that the environment really produces, compiling nothing."""
        if self.simulator is None and (host := self.host) is not None:
            return PolicySpec(
                observations=host.observation_spec,
                actions=host.action_spec,
                network=network,
                masked=host.masked,
            )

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
