"""A greedy policy as one pure function from named arrays to named arrays."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core.actions import Continuous
from jaxrl.policies.columns import Feature
from jaxrl.policies.policy import Policy, act

Arrays = dict[str, Any]


def _input_name(path: str) -> str:
    return f"obs.{path}" if path else "obs"


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """Every array has a leading batch axis. A category is given as its index, or -1."""

    policy: Policy

    @functools.cached_property
    def features(self) -> dict[str, Feature]:
        """The raw columns that the policy was trained on, if any, by their inputs' names."""
        columns = self.policy.spec.columns
        return {_input_name(column.name): column for column in columns.features} if columns else {}

    @functools.cached_property
    def categories(self) -> dict[str, tuple[str, ...]]:
        return {n: own.categories for n, own in self.features.items() if own.categories is not None}

    @functools.cached_property
    def inputs(self) -> dict[str, jax.ShapeDtypeStruct]:
        spec, (batch,) = self.policy.spec, jax.export.symbolic_shape("batch")
        shapes = {_input_name(path): shape for path, shape in spec.observations.leaves}
        if self.features:
            widths = {name: len(feature.fill) for name, feature in self.features.items()}
            shapes = {name: (width,) if width > 1 else () for name, width in widths.items()}
        if spec.masked:
            shapes["mask"] = (spec.actions.size,)
        if spec.network.memory:
            shapes["memory"] = (spec.network.memory,)
        dtypes = {"mask": bool, **dict.fromkeys(self.categories, np.int32)}
        return {
            name: jax.ShapeDtypeStruct((batch, *shape), dtypes.get(name, np.float32))
            for name, shape in shapes.items()
        }

    def __call__(self, inputs: Arrays) -> Arrays:
        policy, obs = self.policy, self.observation(inputs)
        # A GPU's default precision would change close decisions.
        with jax.default_matmul_precision("highest"):
            memory, action = act(policy, inputs.get("memory"), obs, inputs.get("mask"), None)
        return {"action": action} | ({} if memory is None else {"next_memory": memory})

    def observation(self, inputs: Arrays) -> Any:
        observations = self.policy.spec.observations
        if not self.features:
            return {path: inputs[_input_name(path)] for path, _ in observations.leaves}
        columns = [_encoded(feature, inputs[name]) for name, feature in self.features.items()]
        return observations.unflatten(jnp.concatenate(columns, axis=1, dtype=jnp.float32))

    def examples(self, rng: np.random.Generator, rows: int) -> Arrays:
        """Made-up inputs, of about the sizes that the policy met in training."""
        policy, spec = self.policy, self.policy.spec
        values = rng.standard_normal((rows, spec.observations.size), np.float32)
        if (moments := policy.normaliser) is not None:
            values = np.asarray(moments.mean) + np.sqrt(np.asarray(moments.variance)) * values
        inputs, start = {}, 0
        for name, array in self.inputs.items():
            shape = (rows, *array.shape[1:])
            if name == "mask":
                inputs[name] = _some_legal(rng, rows, spec.actions)
            elif name == "memory":
                inputs[name] = rng.uniform(-1, 1, shape)
            elif name in self.categories:
                inputs[name] = rng.integers(-1, len(self.categories[name]), shape)
            else:
                inputs[name] = values[:, start : start + int(np.prod(shape[1:]))].reshape(shape)
                if name in self.features:
                    inputs[name][rng.random(shape) < 0.1] = np.nan
            start += self.features[name].size if name in self.features else inputs[name][0].size
            inputs[name] = inputs[name].astype(array.dtype)
        return inputs


def _encoded(feature: Feature, cells: jax.Array) -> jax.Array:
    """`Feature.write` for arrays, `[B, size]`. `export` checks each file against that."""
    if feature.categories is not None:
        return cells[:, None] == np.arange(len(feature.categories))
    values = cells.reshape(cells.shape[0], len(feature.fill))
    blank = jnp.isnan(values)
    filled = jnp.where(blank, np.array(feature.fill, np.float32), values)
    return jnp.hstack([filled, blank.any(1, keepdims=True)]) if feature.marks_blanks else filled


def _some_legal(rng: np.random.Generator, rows: int, actions: Any) -> np.ndarray:
    assert not isinstance(actions, Continuous)
    draws = [rng.random((rows, size)) for size in getattr(actions, "sizes", [actions.size])]
    return np.hstack([(part > 0.5) | (part == part.max(1, keepdims=True)) for part in draws])
