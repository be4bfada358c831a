"""From an agent's settings to its network, and which of those settings cannot be meant."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax
from jaxtyping import PRNGKeyArray

from eqxrl.blocks.apply import self_contained
from eqxrl.blocks.frames import stacked_space
from eqxrl.envs.base import AbstractEnv
from eqxrl.envs.spaces import is_among, resolve
from eqxrl.envs.teams import observed_space
from eqxrl.errors import InputError
from eqxrl.nn.base import AbstractDefaultNetwork, Task
from eqxrl.nn.torsos import PIXEL_SIZES, has_channels_first, images_in
from eqxrl.settings import settings_of, show
from eqxrl.trees import is_key

_FLAT_NETWORKS = ("mlp", "simba")


class Spec(NamedTuple):
    """Which network an agent builds, and which of its settings shape that.

    An agent gives one as its `network_spec`. From that come its `init_network`, its
    `implied_settings`, and the refusal of settings that a user's factory would ignore.

    ```python
    nn.Spec(nn.QNetwork, defaults={"hidden_sizes": (120, 84)}, settings=("dueling",))
    ```

    Attributes:
        network_class: The class to build. A factory's network must give outputs like this one's.
        defaults: Settings to pass to that class, each with the value to use when it is `None`.
        settings: Names of settings to pass unchanged, unless they are `None`.
        always_applied: Like `settings`, but these also have an effect with your own network.
        options: Further arguments, such as its number of `outputs`.
    """

    network_class: Callable[..., eqx.Module]
    defaults: Mapping[str, Any] = {}
    settings: tuple[str, ...] = ()
    always_applied: tuple[str, ...] = ()
    options: Mapping[str, Any] = {}

    def with_options(self, **options: Any) -> "Spec":
        return self._replace(options={**self.options, **options})

    def resolve(self, agent: Any) -> dict[str, Any]:
        """What the agent's settings come to."""
        names = (*self.settings, *self.always_applied)
        given = [name for name in names if getattr(agent, name) is not None]
        return architecture(agent, **dict.fromkeys(given) | dict(self.defaults))


def architecture(agent: Any, **usual: Any) -> dict[str, Any]:
    """The agent's values of the settings named in `usual`, with those defaults in place of `None`.

    They are left out if `agent.network` is a function. In either case, the result also has the
    agent's `actor_obs` and `critic_obs` if they hide part of the observation, and its `frame_stack`
    if that is above 1. `nature` and `impala` have default sizes of their own.
    """
    settings = _entries_read(agent)
    if (depth := getattr(agent, "frame_stack", 1)) > 1:
        settings["frame_stack"] = depth
    if callable(agent.network):
        return settings
    if agent.network in PIXEL_SIZES and "memory" not in usual:
        usual |= {name: x for name, x in PIXEL_SIZES[agent.network].items() if name in usual}
    sizes = {x: usual[x] if getattr(agent, x) is None else getattr(agent, x) for x in usual}
    return sizes | settings | _image_layout(agent, depth, settings)


def build_network(
    network: str | Callable[..., Any],
    default: Callable[..., eqx.Module],
    env: AbstractEnv,
    key: PRNGKeyArray,
    **settings: Any,
) -> Any:
    """Build a network: call `network` if it is a function, or else `default` with that torso.

    Your own network must return outputs like those of `default`. If `actor_obs` or `critic_obs`
    hides some entries of the observation, the result is an instance of a subclass of your class:

    - `network(obs)`, and `self(obs)` in your other methods, see zeros for the hidden entries. In
      PPO the call runs twice, and returns the actor's distribution with the critic's value.
    - Other methods and layers see what you pass them, and `batch.obs` has every entry.
    - `isinstance`, fields and `eqx.tree_at` work as on your own class.
    - PPO's memory is a pair: the actor's, then the critic's. The network's statistics are the
      actor's, and the critic's are in the added field `critic_statistics`.

    `policy.network` is always of your own class.
    """
    observation_space = stacked_space(observed_space(env), settings.pop("frame_stack", 1))
    spaces = (observation_space, env.action_space)
    kind: Any = default
    if not (isinstance(kind, type) and issubclass(kind, AbstractDefaultNetwork)):
        kind = AbstractDefaultNetwork  # of any other function or class, nothing is known

    if isinstance(network, str):
        settings = {"torso": network, **settings}
        if kind is default:
            return kind.build(Task(env.name, *spaces, settings), key)
        return default(*spaces, key=key, **settings)

    module = self_contained(network(*spaces, key=key))
    if not isinstance(module, eqx.Module) or (kind.is_called and not callable(module)):
        raise InputError(
            f"network={show(network)}: must return a callable eqx.Module, not {show(module)}."
        )
    if any(map(is_key, jax.tree.leaves(module))):
        raise InputError(
            f"network={show(network)}: holds a PRNG key, which would give the same noise at every "
            "call. Let __call__ take key= instead."
        )
    return kind.accept(module, Task(env.name, *spaces, settings))


def _entries_read(agent: Any) -> dict[str, Any]:
    names = [name for name in ("actor_obs", "critic_obs") if name in settings_of(agent)]
    resolved = {x: resolve(x, getattr(agent, x), observed_space(agent.env)) for x in names}
    return {name: entries for name, entries in resolved.items() if entries is not None}


def _image_layout(agent: Any, depth: int, entries: Mapping[str, Any]) -> dict[str, bool]:
    """`channels_first`, where it is given or holds of all images that are read.

    A stack of grey frames is its channels.
    """
    if agent.network in _FLAT_NETWORKS or "channels_first" not in settings_of(agent):
        return {}
    if agent.channels_first is not None:
        return {"channels_first": agent.channels_first}
    readers = [entries.get(x) for x in ("actor_obs", "critic_obs") if x in settings_of(agent)]
    layouts = {
        has_channels_first(shape) or (len(shape) == 2 and depth > 1)
        for path, shape in images_in(observed_space(agent.env), None).items()
        if any(is_among(path, read) for read in readers or [None])
    }
    return {"channels_first": True} if layouts == {True} else {}


def check_network_settings(agent: Any, spec: Spec | None) -> None:
    """Refuse those of an agent's settings for its network that cannot be meant."""
    if spec is not None and callable(agent.network):
        _check_factory(agent, [*spec.defaults, *spec.settings])
    if any(getattr(agent, name, None) is not None for name in ("actor_obs", "critic_obs")):
        _entries_read(agent)  # which refuses a misspelt one
    _check_images(agent)


def refuse_instance(network: Any) -> None:
    if jax.tree.leaves(eqx.filter(network, eqx.is_array)):
        raise InputError(
            f"network={show(network)}: an instance would give every seed the same weights. Pass a "
            "factory: network=lambda observation_space, action_space, *, key: "
            "MyNetwork(..., key=key)."
        )


def _check_factory(agent: Any, names: list[str]) -> None:
    """Refuse a `network` that is no factory, or one beside the settings of these `names`."""
    try:
        inspect.signature(agent.network).bind("observation_space", "action_space", key="key")
    except TypeError as error:
        raise InputError(
            f"network={show(agent.network)}: must be callable as network(observation_space, "
            f"action_space, *, key), but: {error}."
        ) from None
    for name in names:
        value, setting = getattr(agent, name), settings_of(agent).get(name)
        is_usual = isinstance(value, bool | str) and setting and value == setting.default
        is_off = value is None or (value is False and not (setting and setting.default is True))
        if not is_off and not is_usual:
            raise InputError(
                f"{name}={show(value)}: would have no effect beside network={show(agent.network)}. "
                "Set it in your factory, and leave it at its default here."
            )


def _check_images(agent: Any) -> None:
    settings, env = settings_of(agent), agent.env
    depth = agent.frame_stack if "frame_stack" in settings else 1
    if depth > 1 and env.stacked_frames > 1:
        raise InputError(
            f"frame_stack={depth}: {env.name} already shows its latest {env.stacked_frames} frames."
        )
    if not {"channels_first", "network"} <= settings.keys() or agent.channels_first is None:
        return
    if callable(agent.network) or agent.network in _FLAT_NETWORKS:
        raise InputError(
            f"channels_first={show(agent.channels_first)}: would have no effect beside "
            f"network={show(agent.network)}."
        )
    is_grey = any(len(x) == 2 for x in images_in(env.observation_space, None).values())
    if is_grey and depth > 1 and not agent.channels_first:
        raise InputError("channels_first=false: a stack of grey frames has its channels first.")
