"""Keep entries of an observation from a network that was built for all of them.

Such a network sees zeros in their place, so its code needs no change.
"""

import dataclasses
from typing import Any

import equinox as eqx
from jaxtyping import Array, Bool, PyTree

from eqxrl.blocks.apply import (
    AbstractWrapper,
    after_action,
    forward,
    initial_memory,
    statistics_of,
    with_statistics,
)
from eqxrl.envs.spaces import blanked

Names = tuple[str, ...] | None


class Restricted(AbstractWrapper):
    """A network that reads only `entries`."""

    network: Any
    entries: Names = eqx.field(static=True)

    def initial_memory(self) -> PyTree[Array]:
        return initial_memory(self.network)

    def _after_action(self, memory: PyTree[Array], action: Array) -> PyTree[Array]:
        return after_action(self.network, memory, action)

    def run(self, bind: Any, obs: PyTree[Array], *others: Any) -> tuple[Any, Any]:
        bound = bind(self.network)
        output = bound(blanked(obs, self.entries), *others)
        return output, dataclasses.replace(self, network=bound.network)


class Asymmetric(AbstractWrapper):
    """An actor-critic that runs once for its actor and once for its critic.

    The two runs see other inputs, so each has a memory and statistics of its own.
    """

    network: Any
    critic_statistics: tuple[eqx.nn.StateIndex, ...]
    actor_obs: Names = eqx.field(static=True)
    critic_obs: Names = eqx.field(static=True)

    def initial_memory(self) -> PyTree[Array]:
        memory = initial_memory(self.network)
        return None if memory is None else (memory, memory)

    def run(self, bind: Any, obs: PyTree[Array], *others: Any) -> tuple[Any, Any]:
        memory = others[0] if others else None
        # Each of the network's indices has its twin among `critic_statistics`.
        twins = dict(zip(statistics_of(self.network), self.critic_statistics, strict=True))
        critic = with_statistics(self.network, {name: x.init for name, x in twins.items()})
        actor, critic = bind(self.network), bind(critic)

        of_actor, of_critic = memory or (None, None)
        acting, of_actor = forward(actor, blanked(obs, self.actor_obs), of_actor)
        judging, of_critic = forward(critic, blanked(obs, self.critic_obs), of_critic)
        outputs = (acting[0], judging[1])

        left: Any = {twins[name].marker: x for name, x in statistics_of(critic.network).items()}
        after = with_statistics(dataclasses.replace(self, network=actor.network), left)
        return outputs if memory is None else (*outputs, (of_actor, of_critic)), after


class _SplitAsymmetric(Asymmetric):
    """For a network that `blocks.unroll` can run in two parts."""

    def unroll(self, obs: PyTree[Array], memory: Any, ended: Bool[Array, " step"]) -> Any:
        return (
            self.network.unroll(blanked(obs, self.actor_obs), memory[0], ended),
            self.network.unroll(blanked(obs, self.critic_obs), memory[1], ended),
        )

    def head(self, features: Any) -> Any:
        return self.network.head(features[0])[0], self.network.head(features[1])[1]


class RestrictedPair(eqx.Module):
    """What SAC and TD3 take a network's `actor` and `critic` from."""

    actor: Any
    critic: Any


def restricted(network: Any, entries: Names) -> Any:
    return network if entries is None else Restricted(network, entries)


def asymmetric(network: Any, actor_obs: Names, critic_obs: Names) -> Any:
    if actor_obs is None and critic_obs is None:
        return network
    splits = hasattr(network, "unroll") and hasattr(network, "head")
    statistics = tuple(map(eqx.nn.StateIndex, statistics_of(network).values()))
    return (_SplitAsymmetric if splits else Asymmetric)(network, statistics, actor_obs, critic_obs)


def acting_part(network: Any) -> tuple[Any, Names]:
    """The network that a policy holds, and the entries that it acts on."""
    if isinstance(network, Restricted):
        return network.network, network.entries
    if isinstance(network, Asymmetric):
        return network.network, network.actor_obs
    is_default = type(network).__module__.startswith("eqxrl.nn.")
    architecture = getattr(network, "architecture", ()) if is_default else ()
    return network, dict(architecture).get("actor_obs")
