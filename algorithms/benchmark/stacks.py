"""The same MLP and optimiser, written three ways."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import flax.linen
import jax
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from eqxrl import blocks, nn

Forward = Callable[[Float[Array, "batch in_size"]], Float[Array, "batch out_size"]]


class Stack(NamedTuple):
    init: Callable[[PRNGKeyArray], Any]
    forward: Callable[[Any], Forward]
    descend: Callable[[Any, Callable[[Forward], Float[Array, ""]]], Any]
    jit: Callable[..., Any]


class _LinenMLP(flax.linen.Module):
    sizes: Sequence[int]

    @flax.linen.compact
    def __call__(self, x: Float[Array, "batch in_size"]) -> Float[Array, "batch out_size"]:
        for width in self.sizes[1:-1]:
            x = flax.linen.tanh(flax.linen.Dense(width)(x))
        return flax.linen.Dense(self.sizes[-1])(x)


def linen(sizes: Sequence[int], optimizer: Any, lr: float) -> Stack:
    model: Any = _LinenMLP(sizes)

    def init(key: PRNGKeyArray) -> Any:
        params = model.init(key, jax.numpy.zeros((1, sizes[0])))
        return params, optimizer(lr).init(params)

    def descend(state: Any, loss: Any) -> Any:
        grads = jax.grad(lambda params: loss(lambda x: model.apply(params, x)))(state[0])
        updates, optimizer_state = optimizer(lr).update(grads, state[1])
        return optax.apply_updates(state[0], updates), optimizer_state

    return Stack(init, lambda state: lambda x: model.apply(state[0], x), descend, jax.jit)


def direct_port(sizes: Sequence[int], optimizer: Any, lr: float) -> Stack:
    """`eqx.nn.MLP` and the filtered transformations, as Equinox's own examples use them."""

    def build(key: PRNGKeyArray) -> eqx.nn.MLP:
        return eqx.nn.MLP(sizes[0], sizes[-1], sizes[1], len(sizes) - 2, jax.nn.tanh, key=key)

    functions = eqx.filter(build(jax.random.key(0)), eqx.is_array, inverse=True)

    def init(key: PRNGKeyArray) -> Any:
        weights = eqx.filter(build(key), eqx.is_array)
        return weights, optimizer(lr).init(weights)

    def forward(state: Any) -> Forward:
        return jax.vmap(eqx.combine(state[0], functions))

    def descend(state: Any, loss: Any) -> Any:
        grads = eqx.filter_grad(lambda weights: loss(forward([weights])))(state[0])
        updates, optimizer_state = optimizer(lr).update(grads, state[1])
        return eqx.apply_updates(state[0], updates), optimizer_state

    return Stack(init, forward, descend, eqx.filter_jit)


def ours(sizes: Sequence[int], optimizer: Any, lr: float) -> Stack:
    def init(key: PRNGKeyArray) -> blocks.Learner:
        return blocks.Learner.init(nn.MLP(sizes, "tanh", key=key), optimizer, elementwise=True)

    def descend(learner: blocks.Learner, loss: Any) -> blocks.Learner:
        return learner.update(lambda network: (loss(jax.vmap(network)), {}), lr)[0]

    return Stack(init, lambda learner: jax.vmap(learner.network), descend, jax.jit)


STACKS = {"Linen": linen, "eqx.nn": direct_port, "eqxrl": ours}
