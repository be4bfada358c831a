"""Dense layers and norms, with their activations and initial weights."""

import functools
import itertools
import math
import operator
import typing
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap, sequential_vmap
from jax.nn.initializers import Initializer
from jaxtyping import Array, Float, PRNGKeyArray, Shaped

from eqxrl.blocks.collectives import mean_over_devices
from eqxrl.blocks.derivatives import held_constant
from eqxrl.errors import match_name

Activation = Literal["tanh", "relu", "leaky_relu", "elu", "gelu", "silu"]
"""The name of a nonlinearity."""

LECUN_NORMAL = jax.nn.initializers.lecun_normal()

_NARROW = 8
# Up to here, transposing a layer's input costs less than the faster kernel saves.
_WIDEST_TRANSPOSED = 64


class Dense(eqx.Module):
    """`x @ weight + bias`, with a zero bias at first.

    The weight is stored as (in, out). With the (out, in) of `eqx.nn.Linear`, XLA transposes it
    at every use under `vmap`, which is most of why Equinox ports run slower than Linen.
    """

    weight: Float[Array, "*seed in_size out_size"]
    bias: Float[Array, "*seed out_size"]
    uses_key: ClassVar[bool] = False  # it takes one only to fit `eqx.nn.Sequential`

    def __init__(
        self, in_size: int, out_size: int, *, key: PRNGKeyArray, init: Initializer = LECUN_NORMAL
    ) -> None:
        self.weight = init(key, (in_size, out_size), jnp.float32)
        self.bias = jnp.zeros(out_size, jnp.float32)

    def __call__(
        self, x: Shaped[Array, "*batch in_size"], *, key: PRNGKeyArray | None = None
    ) -> Float[Array, "*batch out_size"]:
        return matmul(x, self.weight) + self.bias


class NoisyDense(eqx.Module):
    """A dense layer whose weights are `μ + σ·f(ε_in)·f(ε_out)`, with `f(x) = sign(x)·√|x|`.

    Without a key, or `muted`, they are `μ`. Each `σ` is learned, from `spread / √inputs`
    (Fortunato et al. 2018).

    It has no `inference` field, because agents explore in inference mode. Your own noisy layer
    should likewise add its noise whenever it has a key.
    """

    weight: Float[Array, "*seed in_size out_size"]
    bias: Float[Array, "*seed out_size"]
    weight_spread: Float[Array, "*seed in_size out_size"]
    bias_spread: Float[Array, "*seed out_size"]
    muted: bool
    uses_key: ClassVar[bool] = True

    def __init__(
        self, in_size: int, out_size: int, *, key: PRNGKeyArray, spread: float = 0.5
    ) -> None:
        self.muted = False
        bound = 1 / math.sqrt(in_size)
        means = jax.random.uniform(key, ((in_size + 1) * out_size,), jnp.float32, -bound, bound)
        self.weight, self.bias = means[out_size:].reshape(in_size, out_size), means[:out_size]
        self.weight_spread = jnp.full_like(self.weight, spread * bound)
        self.bias_spread = jnp.full_like(self.bias, spread * bound)

    def __call__(
        self, x: Float[Array, " in_size"], *, key: PRNGKeyArray | None = None
    ) -> Float[Array, " out_size"]:
        if key is None or self.muted:
            return matmul(x, self.weight) + self.bias
        noise = jax.random.truncated_normal(key, -2, 2, (sum(self.weight.shape),), jnp.float32)
        of_input, of_output = jnp.split(jnp.sign(noise) * jnp.sqrt(jnp.abs(noise)), [len(x)])
        # Factored so, samples with noise of their own need no weights of their own.
        spread = matmul(x * of_input, self.weight_spread) + self.bias_spread
        return matmul(x, self.weight) + self.bias + spread * of_output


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
    def uses_key(self) -> bool:
        return isinstance(self.layers[0], NoisyDense)

    def __call__(
        self, x: Shaped[Array, " in_size"], *, key: PRNGKeyArray | None = None
    ) -> Float[Array, " out_size"]:
        layers: Any = self.layers
        if key is not None and self.uses_key:
            keys = jax.random.split(key, len(layers))
            layers = [functools.partial(one, key=k) for one, k in zip(layers, keys, strict=True)]
        for layer, norm in zip(layers[:-1], self.norms, strict=True):
            x = activation_function(self.activation)(norm(layer(x)) if norm else layer(x))
        return layers[-1](x)


class BatchRenorm(eqx.nn.StatefulLayer):
    """Batch renormalisation of a vector (Ioffe 2017), and plain batch norm during its `warm_up`.

    In training it gives `r·(x − batch mean)/batch std + d`, then a learned scale and shift. `r` and
    `d` carry no gradient, and within their limits make that equal to what inference gives. Given
    the vectors of several steps at once, it counts them all in the batch.
    """

    scale: Float[Array, "*seed size"]
    shift: Float[Array, "*seed size"]
    running: eqx.nn.StateIndex
    inference: bool
    momentum: float = eqx.field(static=True)
    warm_up: int = eqx.field(static=True)

    def __init__(self, size: int, *, momentum: float = 0.99, warm_up: int = 100_000) -> None:
        self.scale, self.shift = jnp.ones(size, jnp.float32), jnp.zeros(size, jnp.float32)
        mean, variance = jnp.zeros(size, jnp.float32), jnp.ones(size, jnp.float32)
        self.running = eqx.nn.StateIndex((mean, variance, jnp.int32(0)))
        self.inference, self.momentum, self.warm_up = False, momentum, warm_up

    def __call__(
        self, x: Float[Array, "*step size"], state: eqx.nn.State, *, key: PRNGKeyArray | None = None
    ) -> tuple[Float[Array, "*step size"], eqx.nn.State]:
        mean, variance, updates = state.get(self.running)
        if self.inference:
            return (x - mean) / _std(variance) * self.scale + self.shift, state

        batch_mean = _batch_mean(x)
        batch_variance = _batch_mean((x - batch_mean) ** 2)
        is_warm = updates >= self.warm_up
        r = jnp.where(is_warm, jnp.clip(_std(batch_variance) / _std(variance), 1 / 3, 3), 1)
        d = jnp.where(is_warm, jnp.clip((batch_mean - mean) / _std(variance), -5, 5), 0)
        r, d, _ = held_constant((r, d, self.scale))  # on the input, the loss reaches only the scale
        x = r * (x - batch_mean) / _std(batch_variance) + d

        mean += (1 - self.momentum) * (batch_mean - mean)
        variance += (1 - self.momentum) * (batch_variance - variance)
        state = state.set(self.running, (mean, variance, jnp.minimum(updates + 1, self.warm_up)))
        return x * self.scale + self.shift, state


def _batch_mean(x: Float[Array, "*step size"]) -> Float[Array, " size"]:
    x = x.mean(axis=range(x.ndim - 1)) if x.ndim > 1 else x
    return mean_over_devices(jax.lax.pmean(x, "batch"))


def _std(variance: Float[Array, " size"]) -> Float[Array, " size"]:
    return jnp.sqrt(variance + 1e-3)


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


def orthogonal(gain: float = 1.0) -> Initializer:
    """JAX's, with one QR decomposition at a time where a batch of them could deadlock.

    On a CPU, the threads of jaxlib 0.10 wait for one another. Python 3.11 gets no later jax.
    """
    draw = jax.nn.initializers.orthogonal(gain)
    if jax.__version_info__ >= (0, 11, 2):
        return draw

    def one_at_a_time(key: PRNGKeyArray, *args: Any, **options: Any) -> Array:
        if jax.default_backend() != "cpu":
            return draw(key, *args, **options)
        return sequential_vmap(lambda key: draw(key, *args, **options))(key)

    return one_at_a_time  # pyright: ignore[reportReturnType]


def matmul(
    x: Shaped[Array, "*batch given_size"], weight: Float[Array, "in_size out_size"]
) -> Float[Array, "*batch out_size"]:
    """`x @ weight`, in a form that is cheap for narrow layers.

    The first and last layers of an RL network are often a few units wide. As matrix products on a
    CPU they cost nearly as much as a hidden layer, most of it in handing work from thread to
    thread. So each such product, forward and backward, is written in a form that XLA runs in
    place. On a GPU these forms only add kernels and copies.
    """
    chex.assert_axis_dimension(x, -1, len(weight))
    x = jnp.asarray(x, jnp.result_type(x, weight))
    return _product(x, weight) if jax.default_backend() == "cpu" else x @ weight


@jax.custom_jvp
def _product(x: Array, weight: Array) -> Array:
    if not 0 < len(weight) <= _NARROW:
        return x @ weight
    # A few multiply-adds fuse into the activation that follows.
    return functools.reduce(operator.add, [x[..., i, None] * row for i, row in enumerate(weight)])


def _tangent_of_input(tangent: Array, _: Array, x: Array, weight: Array) -> Array:
    if weight.shape[1] > _NARROW:
        return tangent @ weight
    # Reverse mode transposes these sums into multiply-adds, which fuse too.
    return jnp.stack([(tangent * column).sum(axis=-1) for column in weight.T], axis=-1)


def _tangent_of_weight(tangent: Array, _: Array, x: Array, weight: Array) -> Array:
    if weight.shape[1] <= _NARROW:
        # Column by column, because matrix-vector products are compiled inline.
        return jnp.stack([x @ column for column in tangent.T], axis=-1)
    return (_batch_last(x) if len(weight) <= _WIDEST_TRANSPOSED else x) @ tangent


_product.defjvps(_tangent_of_input, _tangent_of_weight)


@custom_vmap
def _laid_out(x: Array) -> Array:
    return x


@_laid_out.def_vmap
def _laid_out_batch(size: int, _batched: Any, x: Array) -> tuple[Array, bool]:
    if size == 1:
        return x, True
    # Without the barrier, XLA folds the transposition back into the product.
    return jnp.moveaxis(jax.lax.optimization_barrier(jnp.moveaxis(x, 0, -1)), -1, 0), True


@jax.custom_jvp
def _batch_last(x: Array) -> Array:
    """`x` with a vmapped axis stored last, as XLA's fastest kernels need for a gradient `xᵀ·g`."""
    return _laid_out(x)


# `custom_vmap` has no reverse mode of its own, and gradients of gradients need one.
_batch_last.defjvps(lambda tangent, *_: tangent)
