"""Tell one network's code from another's, by what it makes of a few fixed observations.

A file holds no code, and names would not do: a class may be renamed, or changed under its name.
"""

import math
from typing import Any

import distrax
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from eqxrl.blocks.memory import forward, initial_memory
from eqxrl.envs.spaces import Box, Discrete, Space, start_of
from eqxrl.policy import Policy, nest, network_spaces

_STEPS, _MOST_OUTPUTS = 4, 64


def probe(policy: Policy) -> Float[Array, " output"] | None:
    """`None` for a network that needs its env's own class of observation, which a file lacks."""
    try:
        return _probe(policy) if policy.exploration.ndim == 0 else _probe_batch(policy)
    except (AttributeError, LookupError, TypeError, ValueError):
        return None


def agrees(policy: Policy, stored: Float[np.ndarray, " output"]) -> bool:
    """Whether this policy gives the stored outputs, but for another device's rounding."""
    found = probe(policy)
    if found is None or found.shape != stored.shape:
        return False
    tolerance = 0.05 if "f16[" in str(_probe.trace(policy).jaxpr) else 1e-3
    scale = np.abs(stored[np.isfinite(stored)]).max(initial=0)
    return np.allclose(found, stored, tolerance, 0.01 * tolerance * (scale + 1), equal_nan=True)


@jax.jit
def _probe(policy: Policy) -> Float[Array, " output"]:
    def step(memory: PyTree[Array], obs: PyTree[Array]) -> Any:
        output, memory = forward(policy._network, obs, memory)
        parts = output if isinstance(output, tuple) else (output,)
        numbers = [jnp.ravel(x) for part in parts for x in _numbers(part)]
        return memory, jnp.concatenate(numbers, dtype=jnp.float32)[:_MOST_OUTPUTS]

    observations = nest(policy._observation_keys, map(_samples, network_spaces(policy).values()))
    with jax.default_matmul_precision("highest"):
        return jax.lax.scan(step, initial_memory(policy.network), observations)[1].ravel()


_probe_batch = jax.jit(jax.vmap(_probe))


def _samples(space: Space) -> Array:
    """These values are part of the policy file format."""
    counts = np.arange(_STEPS * math.prod(space.shape)).reshape(_STEPS, *space.shape)
    if not isinstance(space, Box):
        sizes = np.asarray(space.n if isinstance(space, Discrete) else space.nvec)
        return jnp.asarray(start_of(space) + counts % sizes, space.dtype)
    waves = 2 * np.sin(1 + 2.4 * counts)
    is_float = jnp.issubdtype(space.dtype, jnp.floating)
    return jnp.asarray(waves if is_float else waves > 0).astype(jnp.result_type(space.dtype))


def _numbers(output: Any) -> list[Any]:
    """Of a distribution, only what is continuous in its parameters: rounding may flip a choice."""
    if not isinstance(output, distrax.Distribution):
        return jax.tree.leaves(output)
    mode = jnp.asarray(output.mode())
    densities = [output.log_prob(mode), output.log_prob(jnp.zeros_like(mode))]
    return [*densities, mode] if jnp.issubdtype(mode.dtype, jnp.floating) else densities
