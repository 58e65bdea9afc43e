"""What the runner asks of every learner."""

from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import numpy as np
from flax import struct

from jaxrl.core.descent import Metrics
from jaxrl.core.settings import Count, Duration, LearnerSettings
from jaxrl.policies.policy import Policy


class RolloutSettings(LearnerSettings):
    """For a learner whose update takes `num_steps` steps in each of `num_envs` lanes."""

    total_steps: Duration
    num_envs: Count
    num_steps: Count

    @property
    def rollout_size(self) -> int:
        return self.num_envs * self.num_steps

    @property
    def num_updates(self) -> Any:
        return -(-self.total_steps // self.rollout_size)

    @property
    def steps_per_update(self) -> int:
        return self.rollout_size


class FitSettings(LearnerSettings):
    """For a learner whose update is `gradient_steps` minibatches of logged rows."""

    updates: Duration
    gradient_steps: Count
    batch_size: Count

    @property
    def num_updates(self) -> Any:
        return self.updates

    @property
    def steps_per_update(self) -> int:
        return self.gradient_steps * self.batch_size


class Learner(struct.PyTreeNode):
    """A pure `init` and `update` for one seed; `jax.vmap` them for many.

    A learner is a pytree. Its rates and data are leaves, so they are arguments of the compiled
    program, and its sizes are static. Its state holds all that a resume needs.
    """

    # It calls `side_by_side`, so a second core speeds up a single seed.
    uses_pairs: ClassVar[bool] = False
    # The head of the new policy that it starts from when no stage comes before it.
    head: ClassVar[str | None] = None

    @property
    def num_updates(self) -> int:
        """Like `steps_per_update`, it comes from `settings`, if they are of a kind above."""
        return self.settings.num_updates  # type: ignore[attr-defined]

    @property
    def steps_per_update(self) -> int:
        """The environment steps, or rows of data, that one update takes in."""
        return self.settings.steps_per_update  # type: ignore[attr-defined]

    @property
    def idle_updates(self) -> int:
        """How many updates go by before the policy starts to change."""
        return 0

    @property
    def follows_best(self) -> bool:
        """Whether the runner must validate after every update, and then call `with_best`."""
        return False

    def check_memory(self, seeds: int) -> None:
        """Refuse, before anything is compiled, a state too large to hold for so many seeds."""

    def check_metrics(self, named: Mapping[str, np.ndarray]) -> None:
        """Stop the run for a user's mistake that shows in the metrics `[seeds, updates]`."""

    def init(self, key: jax.Array, policy: Policy) -> Any:
        """The state that starts from `policy`, be it new or an earlier stage's result."""
        raise NotImplementedError

    def update(self, state: Any) -> tuple[Any, Metrics]:
        """The next state and scalar metrics, with those of `tally.add` if episodes were played."""
        raise NotImplementedError

    def policy(self, state: Any) -> Policy:
        """The result so far. It only rearranges the state, so it serves a stack of seeds too."""
        raise NotImplementedError

    def with_best(self, state: Any, best: Policy) -> Any:
        """The state, told of the best policy on validation. It only rearranges, like `policy`."""
        return state

    def extras(self, state: Any) -> dict[str, Any]:
        """Further arrays to save and to hand to the next stage. It only rearranges, too.

        The runner scores parameters under "last" beside the selected policy, and puts the scalars
        under "report" into the summary. Policies under "players", by "ROLE" or "ROLE@PERCENT", can
        be loaded and take part in cross-play.
        """
        return {}

    def start(self, key: jax.Array, policy: Policy, extras: dict[str, Any]) -> Any:
        """`init`, given also the `extras` of the stage before, named as by `trees.by_path`."""
        return self.init(key, policy)
