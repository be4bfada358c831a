"""What an agent's settings say of its network, and which of them cannot be meant."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
from jaxtyping import PRNGKeyArray

from eqxrl.blocks.apply import self_contained
from eqxrl.blocks.frames import stacked_space
from eqxrl.envs.base import AbstractEnv
from eqxrl.envs.spaces import Box, resolve
from eqxrl.errors import InputError
from eqxrl.nn.actor_critic import ActorCritic, RecurrentActorCritic, SharedActorCritic
from eqxrl.nn.continuous import QActorCritic
from eqxrl.nn.outputs import Task, check_actor_and_critic, check_actor_critic, check_q_network
from eqxrl.nn.q_networks import ImplicitQuantileNetwork, LayerNormQNetwork, QNetwork
from eqxrl.nn.restricted import RestrictedPair, asymmetric, restricted
from eqxrl.nn.torsos import has_channels_first, images_in
from eqxrl.settings import settings_of, show
from eqxrl.trees import is_key

READERS = ("actor_obs", "critic_obs")
_FLAT = ("mlp", "simba")
PIXEL_SIZES = {
    "nature": {"hidden_sizes": (512,), "activation": "relu"},
    "impala": {"hidden_sizes": (256,), "activation": "relu"},
}


def refuse_instance(network: Any) -> None:
    if jax.tree.leaves(eqx.filter(network, eqx.is_array)):
        raise InputError(
            f"network={show(network)}: an instance would give every seed the same weights. Pass a "
            "factory: network=lambda observation_space, action_space, *, key: "
            "MyNetwork(..., key=key)."
        )


def check_factory(agent: eqx.Module, *names: str) -> None:
    """Refuse an `agent.network` that is no factory, or one beside the settings of these `names`."""
    if not callable(network := _network_of(agent)):
        return
    try:
        inspect.signature(network).bind("observation_space", "action_space", key="key")
    except TypeError as error:
        raise InputError(
            f"network={show(network)}: must be callable as network(observation_space, "
            f"action_space, *, key), but: {error}."
        ) from None
    for name in names:
        value, setting = getattr(agent, name), settings_of(agent).get(name)
        is_usual = isinstance(value, bool | str) and setting and value == setting.default
        is_off = value is None or (value is False and not (setting and setting.default is True))
        if not is_off and not is_usual:
            raise InputError(
                f"{name}={show(value)}: would have no effect beside network={show(network)}. "
                "Set it in your factory, and leave it at its default here."
            )


def given(agent: eqx.Module, *names: str) -> dict[str, Any]:
    """Those of the agent's settings that are neither `None` nor `False`."""
    values = {name: getattr(agent, name) for name in names}
    return {name: x for name, x in values.items() if x is not None and x is not False}


def check_continuous(agent: Any, *names: str) -> None:
    """Refuse these settings where actions are discrete, and `squash` where they have no bounds."""
    env = agent.env
    for name, value in given(agent, *names).items():
        if not isinstance(env.action_space, Box):
            raise InputError(
                f"{name}={show(value)}: would have no effect, as {env.name} has discrete actions."
            )
        if name == "squash" and not env.action_space.is_bounded:
            raise InputError(f"squash=true: needs bounds, and the actions of {env.name} have none.")


def architecture(agent: eqx.Module, **usual: Any) -> dict[str, Any]:
    """The agent's values of these settings, or the `usual` ones where it has `None`.

    Beside a factory in `agent.network` there are none. In either case, the agent's `actor_obs` and
    `critic_obs` are added where they leave out some of the observation, and its `frame_stack`
    where that is above 1. Networks for screens have usual sizes of their own.
    """
    network, depth = _network_of(agent), getattr(agent, "frame_stack", 1)
    seen = entries_read(agent) | ({"frame_stack": depth} if depth > 1 else {})
    if callable(network):
        return seen
    if network in PIXEL_SIZES and "memory" not in usual:
        usual |= {name: x for name, x in PIXEL_SIZES[network].items() if name in usual}
    sizes = {x: usual[x] if getattr(agent, x) is None else getattr(agent, x) for x in usual}
    return sizes | seen | (_layout(agent, depth) if network not in _FLAT else {})


def _layout(agent: Any, depth: int) -> dict[str, bool]:
    """`channels_first`, where it is given or holds. A stack of grey frames is its channels."""
    if "channels_first" not in settings_of(agent):
        return {}
    if agent.channels_first is not None:
        return {"channels_first": agent.channels_first}
    shapes = images_in(agent.env.observation_space, None).values()
    first = any(has_channels_first(x) or (len(x) == 2 and depth > 1) for x in shapes)
    return {"channels_first": True} if first else {}


def check_pixels(agent: Any) -> None:
    """Refuse a `frame_stack` or `channels_first` that cannot be meant."""
    given, env = settings_of(agent), agent.env
    if "frame_stack" in given and agent.frame_stack > 1 and env.stacked_frames > 1:
        raise InputError(
            f"frame_stack={agent.frame_stack}: {env.name} already shows its latest "
            f"{env.stacked_frames} frames."
        )
    layout = agent.channels_first if {"channels_first", "network"} <= given.keys() else None
    if layout is not None and (callable(agent.network) or agent.network in _FLAT):
        raise InputError(
            f"channels_first={show(layout)}: would have no effect beside "
            f"network={show(agent.network)}."
        )
    if layout is False and getattr(agent, "frame_stack", 1) > 1:
        shapes = images_in(env.observation_space, None).values()
        if any(len(shape) == 2 for shape in shapes):
            raise InputError("channels_first=false: a stack of grey frames has its channels first.")


def _network_of(agent: Any) -> str | Callable[..., Any]:
    return agent.network


def entries_read(agent: Any) -> dict[str, tuple[str, ...]]:
    names = [name for name in READERS if name in settings_of(agent)]
    space = agent.env.observation_space if names else None
    resolved = {name: resolve(name, getattr(agent, name), space) for name in names}
    return {name: entries for name, entries in resolved.items() if entries is not None}


def check_actor_and_critic_settings(agent: Any) -> None:
    """Refuse the settings of a `QActorCritic` that would have no effect."""
    check_factory(
        agent, "hidden_sizes", "critic_hidden_sizes", "activation", "dropout", "layer_norm"
    )
    for name in ("dropout", "layer_norm"):
        if (value := getattr(agent, name)) is None or value is False:
            continue
        if _network_of(agent) == "simba":
            raise InputError(f"{name}={show(value)}: would have no effect beside network=simba.")
        sizes = agent.implied_settings
        widths = sizes["critic_hidden_sizes"]
        if not (sizes["hidden_sizes"] if widths is None else widths):
            raise InputError(
                f"{name}={show(value)}: would have no effect on critics with no hidden layer."
            )


def actor_and_critic_architecture(agent: eqx.Module, **usual: Any) -> dict[str, Any]:
    """`architecture`, with all the settings of a `QActorCritic`."""
    if _network_of(agent) == "simba":
        usual = {"hidden_sizes": (128,), "critic_hidden_sizes": (512, 512)}
    others = {
        "critic_hidden_sizes": None,
        "activation": "relu",
        "dropout": None,
        "layer_norm": False,
    }
    return architecture(agent, **others | usual)


# MERGED
# Build the network that an agent's settings ask for, and check a user's own.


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
