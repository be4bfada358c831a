"""What an agent's settings say of its network, and which of them cannot be meant."""

import inspect
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax

from eqxrl.envs.entries import resolve
from eqxrl.envs.spaces import Box
from eqxrl.errors import InputError
from eqxrl.nn.images import has_channels_first, images_in
from eqxrl.settings import settings_of, show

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
