"""Build the network that an agent's settings ask for, and check a user's own."""

from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
from jaxtyping import PRNGKeyArray

from eqxrl.blocks.frames import stacked_space
from eqxrl.blocks.statistics import self_contained
from eqxrl.envs.interface import AbstractEnv
from eqxrl.errors import InputError
from eqxrl.nn.actor_critics import ActorCritic, RecurrentActorCritic, SharedActorCritic
from eqxrl.nn.continuous import QActorCritic
from eqxrl.nn.normalised_q import LayerNormQNetwork
from eqxrl.nn.outputs import Task, check_actor_and_critic, check_actor_critic, check_q_network
from eqxrl.nn.q_networks import ImplicitQuantileNetwork, QNetwork
from eqxrl.nn.restricted import RestrictedPair, asymmetric, restricted
from eqxrl.nn.settings import PIXEL_SIZES, READERS
from eqxrl.settings import show
from eqxrl.trees import is_key


def build_network(
    network: str | Callable[..., Any],
    default: Callable[..., eqx.Module],
    env: AbstractEnv,
    key: PRNGKeyArray,
    **settings: Any,
) -> Any:
    """Call the factory `network`, or `default` with the torso that `network` names.

    A factory's network must give outputs like those of `default`. It sees zeros in place of the
    entries that `actor_obs` or `critic_obs`, among the settings, leave out.
    """
    spaces = (
        stacked_space(env.observation_space, settings.pop("frame_stack", 1)),
        env.action_space,
    )
    task = Task(env.name, *spaces)
    actor_obs, critic_obs = (settings.get(name) for name in READERS)
    if isinstance(network, str) and default is RecurrentActorCritic:  # its heads share a memory
        sizes = {name: value for name, value in settings.items() if name not in READERS}
        sizes["torso"] = network
        return asymmetric(default(*spaces, key=key, **sizes), actor_obs, critic_obs)
    if isinstance(network, str):
        alike = actor_obs == critic_obs and "critic_hidden_sizes" not in settings
        if default is ActorCritic and network in PIXEL_SIZES and alike:
            default = SharedActorCritic
            settings.pop("critic_obs", None)
        arguments: Any = {"torso": network, **settings}
        return default(*spaces, key=key, **arguments)
    module = self_contained(network(*spaces, key=key))
    if not isinstance(module, eqx.Module) or not (callable(module) or default is QActorCritic):
        raise InputError(
            f"network={show(network)}: must return a callable eqx.Module, not {show(module)}."
        )
    if any(map(is_key, jax.tree.leaves(module))):
        raise InputError(
            f"network={show(network)}: holds a PRNG key, which would give the same noise at every "
            "call. Let __call__ take key= instead."
        )
    if default in (ActorCritic, RecurrentActorCritic):
        check_actor_critic(module, task)
        return asymmetric(module, actor_obs, critic_obs)
    if default is QActorCritic:
        check_actor_and_critic(
            module, task, settings.get("outputs"), gaussian=settings.get("gaussian", False)
        )
        if actor_obs is None and critic_obs is None:
            return module
        parts: Any = module
        return RestrictedPair(
            restricted(parts.actor, actor_obs), restricted(parts.critic, critic_obs)
        )
    if default in (QNetwork, LayerNormQNetwork, ImplicitQuantileNetwork):
        implicit = default is ImplicitQuantileNetwork
        check_q_network(
            module,
            task,
            settings.get("outputs"),
            implicit=implicit,
            recurrent=default is LayerNormQNetwork,
        )
    return restricted(module, actor_obs)


def build_actor_and_critics(
    network: str | Callable[..., Any],
    env: AbstractEnv,
    keys: Sequence[PRNGKeyArray],
    **settings: Any,
) -> tuple[Any, tuple[Any, ...]]:
    """An actor and a critic for each key, from networks like `QActorCritic`."""
    pairs = [build_network(network, QActorCritic, env, key, **settings) for key in keys]
    return pairs[0].actor, tuple(pair.critic for pair in pairs)
