"""Build the network that an agent's settings ask for, and check a user's own."""

import inspect
from collections.abc import Callable
from typing import Any

import distrax
import equinox as eqx
import jax
from jaxtyping import PRNGKeyArray

from eqxrl.envs.interface import AbstractEnv
from eqxrl.envs.spaces import Box, Discrete, zeros_of
from eqxrl.errors import InputError
from eqxrl.nn.networks import ActorCritic, QNetwork, logits_shape
from eqxrl.settings import show
from eqxrl.trees import is_key


def check_factory(network: Any, **settings: Any) -> None:
    """Refuse a `network` setting that is no factory, or one beside architecture `settings`."""
    if not callable(network):
        return
    if jax.tree.leaves(eqx.filter(network, eqx.is_array)):
        raise InputError(
            f"network={show(network)}: an instance would give every seed the same weights. Pass a "
            "factory: network=lambda obs_space, action_space, *, key: MyNetwork(..., key=key)."
        )
    try:
        inspect.signature(network).bind("obs_space", "action_space", key="key")
    except TypeError as error:
        raise InputError(
            f"network={show(network)}: must be callable as network(obs_space, action_space, *, "
            f"key), but: {error}."
        ) from None
    for name, value in settings.items():
        if value is not None:
            raise InputError(
                f"{name}={show(value)}: would have no effect beside network={show(network)}. "
                "Set it in your factory, and leave it as None here."
            )


def architecture(agent: Any, **usual: Any) -> dict[str, Any]:
    """The agent's values of these settings, or the `usual` ones where it has `None`.

    Beside a factory in `agent.network` there are none.
    """
    if callable(agent.network):
        return {}
    return {x: usual[x] if getattr(agent, x) is None else getattr(agent, x) for x in usual}


def build_network(
    network: str | Callable[..., Any],
    default: Any,
    env: AbstractEnv,
    key: PRNGKeyArray,
    **settings: Any,
) -> Any:
    """Call the factory `network`, or `default` with the torso that `network` names.

    A factory's network must give outputs like those of `default`.
    """
    spaces = (env.observation_space, env.action_space)
    if isinstance(network, str):
        return default(*spaces, key=key, torso=network, **settings)
    module = network(*spaces, key=key)
    if not isinstance(module, eqx.Module) or not callable(module):
        raise InputError(
            f"network={show(network)}: must return a callable eqx.Module, not {show(module)}."
        )
    if any(map(is_key, jax.tree.leaves(module))):
        raise InputError(f"network={show(network)}: must be deterministic, but holds a PRNG key.")
    if check := {ActorCritic: _check_policy_output, QNetwork: _check_q_output}.get(default):
        check(module, env)
    return module


def _check_policy_output(network: Any, env: AbstractEnv) -> None:
    """Refuse a network that does not give a distribution over `env`'s actions and a value."""
    space = env.action_space

    def check() -> None:
        match network(zeros_of(env.observation_space)):
            case (distrax.Distribution() as distribution, jax.Array() as value) if value.size == 1:
                pass
            case _:
                raise InputError("The network must return (distrax distribution, scalar value).")
        shapes = (tuple(distribution.batch_shape), tuple(distribution.event_shape))
        if shapes != ((), space.shape):
            raise InputError(
                f"The network's distribution has batch and event shapes {shapes}, but the actions "
                f"of {env.name} need {((), space.shape)}. distrax.Independent joins a batch."
            )
        base = getattr(distribution, "distribution", distribution)
        if isinstance(base, distrax.Categorical):
            needed = "a continuous distribution" if isinstance(space, Box) else logits_shape(space)
            if base.logits.shape != needed:
                raise InputError(
                    f"The network gives logits of shape {base.logits.shape}, but the actions of "
                    f"{env.name} need {needed}."
                )
        if isinstance(base, distrax.Beta):
            raise InputError(
                "Continuous actions are offsets from the box's midpoint, and a Beta has no "
                "negative ones. Use a distribution centred on 0."
            )
        try:
            distribution.entropy()
            mode = jax.numpy.asarray(distribution.mode())
        except NotImplementedError:
            raise InputError(
                f"The network's {type(distribution).__name__} must have an entropy and a mode."
            ) from None
        if mode.dtype.kind == "f" and not isinstance(space, Box):
            raise InputError(f"The network's distribution is continuous; {env.name} is discrete.")

    jax.eval_shape(check)


def _check_q_output(network: Any, env: AbstractEnv) -> None:
    """Refuse a network that does not give one value for each of `env`'s actions."""
    output = eqx.filter_eval_shape(lambda: network(zeros_of(env.observation_space)))
    space, shape = env.action_space, getattr(output, "shape", show(type(output)))
    if not isinstance(space, Discrete) or shape != (space.n,):
        raise InputError(f"The network must return a Q-value per action of {space}, not {shape}.")
