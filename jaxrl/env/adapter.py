"""Any gymnax environment under our contract."""

import dataclasses
from typing import Any

from jaxrl.env.base import Environment

_GYMNAX = ("step_env", "reset_env", "observe", "is_truncated", "is_terminated")
_SPACES = ("action_space", "observation_space", "state_space")
_EXTRAS = ("action_mask", "baselines", "metrics", "limits", "split", "carry_over")
_INSTANCES = ("num_instances", "reset_instance")


@dataclasses.dataclass(frozen=True)
class Forwarding(Environment):
    """An environment that is `inner` in all that a subclass does not write anew.

    A plain gymnax class keeps whichever of our optional methods it has.
    """

    inner: Any

    @property
    def name(self) -> str:
        return self.inner.name

    @property
    def default_params(self) -> Any:
        return self.inner.default_params

    @property
    def num_actions(self) -> int:
        return self.inner.num_actions


def _forward(name: str) -> None:
    def method(self: Forwarding, *arguments: Any, **keywords: Any) -> Any:
        if hasattr(self.inner, name):
            return getattr(self.inner, name)(*arguments, **keywords)
        return getattr(Environment, name)(self, *arguments, **keywords)

    setattr(Forwarding, name, method)


for _name in (*_GYMNAX, *_SPACES, *_EXTRAS, *_INSTANCES):
    _forward(_name)


@dataclasses.dataclass(frozen=True)
class WithoutInstances(Forwarding):
    """It draws every episode as training does."""

    def num_instances(self, params: Any) -> None:
        return None

    def reset_instance(self, key: Any, index: Any, params: Any) -> Any:
        return self.reset_env(key, params)


def adapt(env: Any) -> Environment:
    return env if isinstance(env, Environment) else Forwarding(env)
