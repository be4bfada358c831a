"""Dense layers."""

import functools
import itertools
import typing
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.nn.initializers import Initializer
from jaxtyping import Array, Float, PRNGKeyArray, Shaped

from eqxrl.errors import match_name
from eqxrl.nn.matmul import matmul
from eqxrl.nn.noisy import NoisyDense

Activation = Literal["tanh", "relu", "leaky_relu", "elu", "gelu", "silu"]
"""The name of a nonlinearity."""

LECUN_NORMAL = jax.nn.initializers.lecun_normal()


Architecture = tuple[tuple[str, Any], ...]


def record(**arguments: Any) -> Architecture:
    """The arguments that rebuild a default network when a policy is loaded, made hashable."""
    given = {name: value for name, value in arguments.items() if value is not None}
    for name in given.keys() & {"hidden_sizes", "critic_hidden_sizes", "actor_obs", "critic_obs"}:
        given[name] = tuple(given[name])
    return tuple(given.items())


def activation_function(name: str) -> Callable[[Array], Array]:
    matched = match_name("activation", name, typing.get_args(Activation))
    if matched == "relu" and jax.default_backend() != "cpu":
        return _lean_relu
    return getattr(jax.nn, matched)


@jax.custom_jvp
def _lean_relu(x: Array) -> Array:
    """A relu that keeps a byte per unit for its gradient, where XLA would keep its input."""
    return jax.nn.relu(x)


@_lean_relu.defjvp
def _lean_relu_tangent(primals: Any, tangents: Any) -> tuple[Array, Array]:
    x, active = jax.lax.optimization_barrier((primals[0], primals[0] > 0))
    return jax.nn.relu(x), jnp.where(active, tangents[0], 0)


class Dense(eqx.Module):
    """`x @ weight + bias`, with a zero bias at first.

    The weight is stored as (in, out). With the (out, in) of `eqx.nn.Linear`, XLA transposes it
    at every use under `vmap`, which is most of why Equinox ports run slower than Linen.
    """

    weight: Float[Array, "*seed in_size out_size"]
    bias: Float[Array, "*seed out_size"]
    _uses_key: ClassVar[bool] = False  # it takes one only to fit `eqx.nn.Sequential`

    def __init__(
        self, in_size: int, out_size: int, *, key: PRNGKeyArray, init: Initializer = LECUN_NORMAL
    ) -> None:
        self.weight = init(key, (in_size, out_size), jnp.float32)
        self.bias = jnp.zeros(out_size, jnp.float32)

    def __call__(
        self, x: Shaped[Array, "*batch in_size"], *, key: PRNGKeyArray | None = None
    ) -> Float[Array, "*batch out_size"]:
        return matmul(x, self.weight) + self.bias


class LayerNorm(eqx.Module):
    """Standardises the last axis. Unlike `eqx.nn.LayerNorm`, it takes any axes before that."""

    scale: Float[Array, "*seed size"]
    shift: Float[Array, "*seed size"]

    def __init__(self, size: int) -> None:
        self.scale, self.shift = jnp.ones(size, jnp.float32), jnp.zeros(size, jnp.float32)

    def __call__(self, x: Float[Array, "*batch size"]) -> Float[Array, "*batch size"]:
        # Otherwise XLA computes a narrow layer anew in each of the kernels that read its output.
        x = jax.lax.optimization_barrier(x)
        return jax.nn.standardize(x, epsilon=1e-6) * self.scale + self.shift


class MLP(eqx.Module):
    """Dense layers of the given sizes, input first, with an activation between them.

    With `layer_norm`, one comes before each activation. `noisy` layers have initial weights of
    their own, and add noise when the call is given a key.
    """

    layers: tuple[Dense | NoisyDense, ...]
    norms: tuple[LayerNorm | None, ...]
    activation: Activation = eqx.field(static=True)

    def __init__(
        self,
        sizes: Sequence[int],
        activation: Activation,
        *,
        key: PRNGKeyArray,
        hidden_init: Initializer = LECUN_NORMAL,
        final_init: Initializer = LECUN_NORMAL,
        layer_norm: bool = False,
        noisy: bool = False,
    ) -> None:
        self.norms = tuple(LayerNorm(size) if layer_norm else None for size in sizes[1:-1])
        shapes = list(itertools.pairwise(sizes))
        inits = [hidden_init] * (len(shapes) - 1) + [final_init]
        keys = jax.random.split(key, len(shapes))
        self.layers = tuple(
            NoisyDense(*shape, key=key) if noisy else Dense(*shape, key=key, init=init)
            for shape, key, init in zip(shapes, keys, inits, strict=True)
        )
        self.activation = activation

    @property
    def _uses_key(self) -> bool:
        return isinstance(self.layers[0], NoisyDense)

    def __call__(
        self, x: Shaped[Array, " in_size"], *, key: PRNGKeyArray | None = None
    ) -> Float[Array, " out_size"]:
        layers: Any = self.layers
        if key is not None and self._uses_key:
            keys = jax.random.split(key, len(layers))
            layers = [functools.partial(one, key=k) for one, k in zip(layers, keys, strict=True)]
        for layer, norm in zip(layers[:-1], self.norms, strict=True):
            x = activation_function(self.activation)(norm(layer(x)) if norm else layer(x))
        return layers[-1](x)
