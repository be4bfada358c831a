"""What stepping a batch of envs gives."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree, Shaped

from eqxrl.blocks.returns import td_target
from eqxrl.tuples import Extensible

PRIORITIES = "priorities"


class _TransitionItems(NamedTuple):
    obs: PyTree[Array]
    action: Shaped[Array, "..."]
    reward: Float[Array, "..."]
    next_obs: PyTree[Array]
    terminated: Bool[Array, "..."]
    truncated: Bool[Array, "..."]
    memory: PyTree[Array] = None


class Transition(Extensible, _TransitionItems):  # pyright: ignore[reportIncompatibleMethodOverride]
    """One step of each env, or with a leading axis a rollout of them.

    It unpacks as `obs, action, reward, next_obs, terminated, truncated, memory`.

    Attributes:
        next_obs: What the action led to. At an episode's end, its final observation.
        memory: What a recurrent network remembered before it saw `obs`.
        invalid: The env gave NaN or infinity, so nothing should be learned from this step. It is
            `truncated`, with zeros for its reward and for the floats of `next_obs`.
    """

    invalid: Any = None

    def _defaults(self) -> dict[str, Any]:
        return {"invalid": _none_of(self.terminated)}

    @property
    def ended(self) -> Bool[Array, "..."]:
        return self.terminated | self.truncated


class ReplayBatch(Transition):
    """Transitions as an off-policy loss takes them, with observations and rewards scaled.

    With `n_step`, each spans several steps, and its reward is their discounted sum.

    Attributes:
        terminated: No value follows `next_obs`.
        discount: What the value of `next_obs` is multiplied by.
        weight: With prioritised replay, what each sample's loss is multiplied by.
    """

    discount: Any = None
    weight: Any = None

    def target(self, next_value: Float[Array, " sample"]) -> Float[Array, " sample"]:
        """`r + γⁿ·V(s′)`, or `r` alone where `s′` is terminal."""
        return td_target(self.reward, next_value, self.terminated, self.discount)

    def targets(self, next_values: Float[Array, "sample atom"]) -> Float[Array, "sample atom"]:
        """`target`, for each of several values of every `s′`."""
        return jax.vmap(self.target, in_axes=1, out_axes=1)(next_values)

    def mean(self, losses: Float[Array, " sample"]) -> Float[Array, ""]:
        """The batch's loss, from that of each sample."""
        return jnp.mean(losses if self.weight is None else self.weight * losses)

    def priorities(self, errors: Float[Array, " sample"]) -> dict[str, Array]:
        """What a loss adds to its metrics for prioritised replay, which takes it out again."""
        return {} if self.weight is None else {PRIORITIES: errors}


class _EpisodesItems(NamedTuple):
    ended: Bool[Array, "..."]
    returns: Float[Array, "..."]
    lengths: Int[Array, "..."]
    info: PyTree[Array] = None


class Episodes(Extensible, _EpisodesItems):  # pyright: ignore[reportIncompatibleMethodOverride]
    """Where episodes `ended`, with their raw `returns`, `lengths` and `info`, in that order.

    Those three count only where one ended.

    Attributes:
        invalid: Where a step was invalid. It ended an episode, unless the start was at fault.
    """

    invalid: Any = None

    def _defaults(self) -> dict[str, Any]:
        return {"invalid": _none_of(self.ended)}


def _none_of(flags: Any) -> Any:
    """Flags that are all off, so that a tuple built by hand is the same pytree as any other.

    One that holds axes or shapes in place of arrays gets the like.
    """
    is_value = eqx.is_array(flags) or isinstance(flags, bool)
    return jnp.zeros_like(flags, bool) if is_value else flags
