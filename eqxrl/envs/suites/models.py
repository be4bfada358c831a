"""The `randomization_fn` of Brax and Playground, called for each episode.

It is `fn(model, rng)` with a key per env, and gives a model whose randomised fields have an env
axis, with the `in_axes` that say which those are.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, UInt32

from eqxrl.envs.suites.base import RawKey
from eqxrl.trees import leaves_by_path

Randomizer = Callable[..., tuple[Any, Any]]
Fields = dict[str, Array]


def draw_fields(randomizer: Randomizer, model: Any, key: RawKey) -> Fields:
    """The fields that vary, for one episode. The rest of a model is too large to keep per env."""
    models, in_axes = randomizer(model, rng=key[None])
    leaves = leaves_by_path(models)
    return {path: jnp.squeeze(leaves[path], axis) for path, axis in _axes(models, in_axes).items()}


def with_fields(randomizer: Randomizer, model: Any, fields: Fields) -> Any:
    """An episode's model. The call only gives what it changes for all envs: its draws go unused."""
    models, _ = randomizer(model, rng=jax.random.key_data(jax.random.key(0))[None])
    return jax.tree.unflatten(
        jax.tree.structure(models), (leaves_by_path(models) | fields).values()
    )


def _axes(models: Any, in_axes: Any) -> dict[str, int]:
    return leaves_by_path(jax.tree.broadcast(in_axes, models, is_leaf=lambda axis: axis is None))


@dataclasses.dataclass(frozen=True, eq=False)
class OneOfBatch:
    """The randomiser of an env in the suite's own wrapper, which keeps only a batch of models."""

    models: Any
    in_axes: Any

    def __call__(self, model: Any, rng: UInt32[Array, "1 word"]) -> tuple[Any, Any]:
        leaves = leaves_by_path(self.models)
        for path, axis in _axes(self.models, self.in_axes).items():
            chosen = jax.random.randint(rng[0], (1,), 0, leaves[path].shape[axis])
            leaves[path] = jnp.take(leaves[path], chosen, axis)
        return jax.tree.unflatten(jax.tree.structure(self.models), leaves.values()), self.in_axes
