"""The one record of experience, shared by rollouts, replay and datasets."""

from typing import Any

import chex
from flax import struct


class Transitions(struct.PyTreeNode):
    """Steps of experience. Every leaf starts with the same batch axes `B`; absent fields are None.

    A rollout has `B = [steps, lanes]`, and a dataset `B = [rows]` with its episodes end to end.

    Attributes:
        obs: Any pytree, `[*B, ...]`.
        action: int32 `[*B]`, or float32 `[*B, size]` in the environment's units before clipping.
        reward: float32 `[*B]`.
        terminated: bool `[*B]`. The episode ended and has no future.
        truncated: bool `[*B]`. The episode was cut off, so its future is bootstrapped.
        next_obs: The true successor of `obs`, never the first observation of the next episode.
        mask: bool `[*B, actions]`, true where an action was legal at `obs`.
        next_mask: The same for `next_obs`.
        log_prob: float32 `[*B]`, of `action` as it was really chosen.
        counts: The environment's named costs and tallies, each float32 `[*B, ...]`.
    """

    obs: Any
    action: Any
    reward: Any
    terminated: Any
    truncated: Any
    next_obs: Any
    mask: Any = None
    next_mask: Any = None
    log_prob: Any = None
    counts: dict[str, chex.Array] | None = None

    @property
    def done(self) -> Any:
        """bool `[*B]`: this is an episode's last step, for either reason."""
        return self.terminated | self.truncated
