"""A network with its optimiser."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, ArrayLike, Float, PyTree

from eqxrl.blocks.apply import (
    HAS_STATISTICS,
    is_frozen,
    is_index,
    is_untrained,
    module_of,
    self_contained,
    split_weights,
    statistics_of,
    unfrozen,
    with_statistics,
)
from eqxrl.blocks.collectives import device_count, mean_over_devices
from eqxrl.blocks.derivatives import optimizer_step, safe_sqrt
from eqxrl.blocks.loops import Metrics
from eqxrl.blocks.restricted import Asymmetric
from eqxrl.errors import InputError
from eqxrl.trees import Packed, cast_like, leaves_by_path, shape_mismatch

Network = TypeVar("Network")

# Beyond this many weights, joining the gradients costs more than the kernels that it saves.
_LARGEST_FLATTENED = 2**15


class Learner(eqx.Module):
    """A network and the state of its optimiser.

    Every float array in the network is trained, except for statistics and `Frozen` parts.

    Attributes:
        network: For `apply`, `forward` and `Policy`. `network.unpack()` is the module itself.
        rate_multiple: Where the rate adapts, what `update` multiplies its `lr` by.
    """

    network: Packed
    optimizer_state: PyTree
    _optimizer: Callable[[Any], optax.GradientTransformation] = eqx.field(static=True)
    _flat: bool = eqx.field(static=True)
    rate_multiple: Float[Array, ""] | None = None

    @staticmethod
    def init(
        network: PyTree,
        optimizer: Callable[[Any], optax.GradientTransformation],
        *,
        elementwise: bool = False,
    ) -> "Learner":
        """Pair a network with a fresh optimiser.

        Args:
            network: Any module, or a tuple of them that is trained by one loss.
            optimizer: Builds an optax optimiser from a traced learning rate.
            elementwise: Promises that the optimiser treats every number alike, as Adam does. For
                a small network it then runs on one flat vector, in a few kernels instead of many.
        """
        transformation = _build(optimizer)
        network = self_contained(network)
        weights, _ = split_weights(network)
        flat = elementwise and optax.tree.size(weights) <= _LARGEST_FLATTENED
        state = transformation.init(ravel_pytree(weights)[0] if flat else weights)
        # An optimiser with no state, such as plain SGD, fuses into the gradients as they are.
        has_state = bool(jax.tree.leaves(state))
        return Learner(Packed(network), state, optimizer, flat and has_state)

    def weights(self) -> PyTree:
        """The network as the optimiser sees it: `None` in place of all that is not trained."""
        return split_weights(self.network.unpack())[0]

    def with_network(self, network: PyTree) -> "Learner":
        """This learner with the weights and statistics of `network`, such as a policy's.

        The optimiser's state is kept, and so are all parts of the network that are not arrays.
        """
        own, given = self.network.unpack(), self_contained(module_of(network))
        arrays, places = (leaves_by_path(unfrozen(Packed(each).arrays)) for each in (given, own))
        if isinstance(own, Asymmetric):  # a policy's network has only the actor's statistics
            arrays = leaves_by_path({"critic_statistics": own.critic_statistics}) | arrays
        if mismatch := shape_mismatch(arrays, places):
            raise InputError(f"The network does not fit the learner's: {mismatch}.")
        packed = jax.tree.unflatten(jax.tree.structure(self.network), [arrays[x] for x in places])
        return dataclasses.replace(self, network=cast_like(packed, self.network))

    def optimizer_state_by_layer(self) -> PyTree:
        """The optimiser's state, with each of its moments shaped as the network.

        `optimizer_state` itself may hold each moment as one flat vector, which is faster.

        ```python
        first_moments = optax.tree.get(learner.optimizer_state_by_layer(), "mu")
        ```
        """
        if not self._flat:
            return self.optimizer_state
        if any(leaf.ndim > 1 for leaf in jax.tree.leaves(self.optimizer_state)):
            raise InputError("This is a batch of learners. Read its optimisers under jax.vmap.")

        def unravel(flat: Array, like: PyTree) -> PyTree:
            return ravel_pytree(like)[1](flat.ravel())

        return jax.tree.map(unravel, self.optimizer_state, self._initial_optimizer_state())

    def with_optimizer_state(self, state: PyTree) -> "Learner":
        """This learner with a `state` that is laid out as `optimizer_state_by_layer` gives it."""

        def ravel(flat: Array, by_layer: PyTree) -> Array:
            return ravel_pytree(by_layer)[0].reshape(flat.shape)

        if self._flat:
            state = jax.tree.map(ravel, self.optimizer_state, state)
        return dataclasses.replace(self, optimizer_state=cast_like(state, self.optimizer_state))

    def reset_optimizer(self, where: Callable[[Any], Any]) -> "Learner":
        """This learner with fresh moments for the part of the network that `where` picks.

        `where` is as in `eqx.tree_at`. What all layers share, such as Adam's count, stays.
        """
        structure = jax.tree.structure(self.weights())

        def is_like_network(node: Any) -> bool:
            # `optax.masked` leaves an empty node in place of each weight that it skips.
            return jax.tree.structure(node, lambda x: isinstance(x, optax.MaskedNode)) == structure

        def reset(node: Any, fresh: Any) -> Any:
            return eqx.tree_at(where, node, where(fresh)) if is_like_network(node) else node

        states = (self.optimizer_state_by_layer(), self._initial_optimizer_state())
        return self.with_optimizer_state(jax.tree.map(reset, *states, is_leaf=is_like_network))

    def _initial_optimizer_state(self) -> PyTree:
        return _build(self._optimizer).init(self.weights())

    def target_network(self) -> Packed:
        """A copy of the network in buffers of its own, since donated ones must not alias."""
        return jax.tree.map(jnp.copy, self.network)

    def update(
        self,
        loss: Callable[[Any], tuple[Float[Array, ""], Metrics]],
        lr: Float[ArrayLike, ""],
        max_grad_norm: Float[ArrayLike, ""] = jnp.inf,
    ) -> tuple["Learner", Metrics]:
        """Take one gradient step on `loss(network) -> (loss, metrics)`.

        The metrics come back with `loss` and `grad_norm`, the norm before clipping, added. The
        statistics from `apply_in_training` are taken out of them, and go into the network.
        On several devices, the gradients and all scalars are averaged over them.
        """
        network = self.network.unpack()
        weights, rest = split_weights(network)
        (value, metrics), grads = eqx.filter_value_and_grad(
            lambda weights: loss(eqx.combine(weights, rest)), has_aux=True
        )(weights)
        network, metrics = _take_statistics(network, metrics)
        if device_count() > 1:
            grads, value, metrics = _pooled(grads, value, metrics)
        restore: Callable[[PyTree], PyTree] = _unchanged
        if self._flat:
            (weights, restore), (grads, _) = ravel_pytree(weights), ravel_pytree(grads)

        grads, grad_norm = _with_norm(grads)
        if max_grad_norm is not jnp.inf:  # with the default, an unread norm is never computed
            too_long = grad_norm > max_grad_norm  # `inf / norm` would make an outer gradient NaN
            shrink = jnp.where(too_long, max_grad_norm, 1.0) / jnp.where(too_long, grad_norm, 1.0)
            grads = jax.tree.map(lambda grad: grad * shrink.astype(grad.dtype), grads)
        lr = lr if self.rate_multiple is None else lr * self.rate_multiple
        state = _with_rate(self.optimizer_state, self._optimizer, lr, weights)
        step: Any = optimizer_step
        updates, state = step(self._optimizer, lr, grads, state, weights)

        network = cast_like(Packed(eqx.apply_updates(network, restore(updates))), self.network)
        learner = Learner(network, state, self._optimizer, self._flat, self.rate_multiple)
        return learner, {"loss": value, **metrics, "grad_norm": grad_norm}


def name_metrics(**by_learner: Metrics) -> Metrics:
    """The metrics of several updates as one dict: `critic=` gives `critic_loss`, and so on.

    A loss's own metrics keep their names, unless two losses share one.
    """
    names = [name for metrics in by_learner.values() for name in metrics]
    joined = {}
    for learner, metrics in by_learner.items():
        for name, value in metrics.items():
            joined[f"{learner}_{name}" if names.count(name) > 1 else name] = value
    return joined


def move_towards(target: Network, online: Network, tau: Float[ArrayLike, ""]) -> Network:
    """Sync a target network: `τ·online + (1 − τ)·target` for its weights and statistics.

    Other arrays, such as a layer's count of batches, are copied.
    """

    def move(old: Any, new: Any) -> Any:
        if not eqx.is_inexact_array(old):  # a `Frozen` part too, which the sum might round
            return new
        return jnp.asarray(tau * new + (1 - tau) * old, old.dtype)

    return jax.tree.map(move, target, online, is_leaf=is_frozen)


def _take_statistics(network: Network, metrics: Metrics) -> tuple[Network, Metrics]:
    changing = [x.marker for x in jax.tree.leaves(network, is_untrained) if is_index(x)]
    given = {name: metrics[name] for name in changing if name in metrics}
    if changing and not given and HAS_STATISTICS not in metrics:
        raise InputError(
            "The network has stateful layers, and its loss gave no statistics for them. Add those "
            "from blocks.apply_in_training to the loss's metrics."
        )
    names = {HAS_STATISTICS, *statistics_of(network)}
    return with_statistics(network, given), {x: y for x, y in metrics.items() if x not in names}


def _pooled(grads: PyTree, loss: Array, metrics: Metrics) -> tuple[PyTree, Array, Metrics]:
    """Those of the whole batch. Metrics that have an entry for each sample stay on their device."""
    means = {name: jnp.float32(x) for name, x in metrics.items() if jnp.ndim(x) == 0}
    grads, loss, means = mean_over_devices((grads, loss, means))
    return grads, loss, metrics | means


def _build(optimizer: Any) -> optax.GradientTransformation:
    """Call the factory as `update` will, and explain how it falls short."""
    try:
        inspect.signature(optimizer).bind("lr")
    except TypeError as error:
        raise InputError(f"optimizer must be callable as optimizer(lr), but: {error}.") from None
    try:
        transformation = optimizer(jnp.ones((), jnp.float32))
    except jax.errors.ConcretizationTypeError:
        raise InputError(
            "optimizer(lr) is given a traced lr, which Python cannot test. Put a schedule beside "
            "it: lambda lr: optax.chain(optax.adam(lr), optax.scale_by_schedule(peaking_at_1))."
        ) from None
    if not (hasattr(transformation, "init") and hasattr(transformation, "update")):
        raise InputError(
            f"optimizer(lr) must return an optax optimiser, not a {type(transformation).__name__}."
        )
    return transformation


def _with_norm(grads: PyTree[Array]) -> tuple[PyTree[Array], Float[Array, ""]]:
    """The same gradients, and their global norm."""
    if jax.default_backend() == "cpu" or eqx.is_array(grads):
        return grads, safe_sqrt(optax.tree.norm(grads, squared=True))
    # Left apart, each takes a GPU a kernel for its norm, and several more to copy its weight and
    # optimiser state into the layout that its product happened to have.
    joined, part = ravel_pytree(grads)
    joined = jax.lax.optimization_barrier(joined)
    return part(joined), safe_sqrt(optax.tree.norm(joined, squared=True))


def _unchanged(tree: PyTree) -> PyTree:
    return tree


def _with_rate(state: Any, optimizer: Any, lr: Float[ArrayLike, ""], weights: PyTree) -> Any:
    """`optax.inject_hyperparams` reads its rate from the state, so put the current one there."""

    def injected(node: Any) -> bool:
        return hasattr(node, "hyperparams")

    if not any(map(injected, jax.tree.leaves(state, injected))):
        return state

    def refresh(old: Any, new: Any) -> Any:
        return old._replace(hyperparams=new.hyperparams) if injected(old) else old

    return jax.tree.map(refresh, state, optimizer(lr).init(weights), is_leaf=injected)
