"""The adapter for JaxMARL."""

import dataclasses
import inspect
import re
import warnings
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, PyTree, Shaped

from eqxrl._compat import overcooked_image
from eqxrl.envs.base import EnvStep
from eqxrl.envs.foreign_spaces import read_actions
from eqxrl.envs.padding import common_actions, common_observations, padded
from eqxrl.envs.spaces import MASK, PRIVILEGED, Box, Discrete, Space, map_spaces
from eqxrl.envs.suites.base import (
    AbstractSuiteEnv,
    Held,
    Options,
    RawKey,
    isolated,
    keyword_defaults,
)
from eqxrl.envs.suites.drawing import draw_discs
from eqxrl.envs.teams import ALIVE, entries_of
from eqxrl.errors import InputError, match_name
from eqxrl.settings import setting

_GAMES = ("SMAX", "HeuristicEnemySMAX", "overcooked", "overcooked_v2", "coin_game", "switch_riddle")
_KITCHENS = ("Overcooked", "OvercookedV2")
_BATTLES = ("SMAX", "EnemySMAX")
_WORLD_STATE, _SHAPING, _EPISODE = "world_state", "reward_shaping", "__all__"
_RED, _BLUE = (220, 70, 60), (60, 90, 220)
_TAKES_TURNS = "its players take turns, and eqxrl trains agents that act at the same time."


class JaxMARLEnv(AbstractSuiteEnv):
    """Its agents are numbered in the order of the suite's `env.agents`."""

    suite = package = "jaxmarl"
    bare_names = "|".join(["MPE_simple.*", *_GAMES])

    reward_shaping: float = setting(1.0, "The weight of Overcooked's shaped reward.", at_least=0)

    @classmethod
    def _names(cls) -> list[str]:
        """FACMAC's variants take no parameters, and those of its plain task cover them."""
        names = [x for x in cls.imported().registered_envs if x.startswith("MPE_") or x in _GAMES]
        return [name for name in names if not re.search(r"facmac_\d", name)]

    @classmethod
    def from_name(cls, name: str) -> Self:
        if name.lower() == "jaxmarl/hanabi":
            raise InputError(f"env={name}: {_TAKES_TURNS}")
        return super().from_name(name)._checked()

    @classmethod
    def _defaults(cls, name: str) -> Options:
        raw = cls._make(name, {})
        options = keyword_defaults(type(raw)) | {_WORLD_STATE: _is(raw, *_BATTLES)}
        if _is(raw, *_BATTLES):
            options |= keyword_defaults(cls.imported(".environments").SMAX) | {"map_name": "3m"}
            del options["num_allies"], options["num_enemies"]  # which the map sets
        if _is(raw, "SimpleMPE") and "kwargs" in inspect.signature(type(raw)).parameters:
            options["max_steps"] = raw.max_steps
        return options | ({"layout": "cramped_room"} if name == "overcooked" else {})

    @classmethod
    def _make(cls, name: str, options: Options) -> Any:
        keywords = {x: value for x, value in options.items() if x != _WORLD_STATE}
        if "map_name" in keywords:
            maps = cls.imported(".environments.smax.smax_env").MAP_NAME_TO_SCENARIO
            keywords["scenario"] = maps[match_name("map", keywords.pop("map_name"), maps)]
        if name == "overcooked" and "layout" in keywords:
            layouts = cls.imported(".environments.overcooked").overcooked_layouts
            keywords["layout"] = layouts[match_name("layout", keywords["layout"], layouts)]
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            return cls.imported().make(name, **keywords)

    @classmethod
    def from_object(cls, raw: Any) -> Self:
        if _is(raw, "HanabiEnv"):
            raise InputError(f"env={type(raw).__name__}: {_TAKES_TURNS}")
        if not _is(raw, "MultiAgentEnv"):
            raise InputError(
                f"env={type(raw).__name__}: is a wrapper. Pass the env inside it: eqxrl does "
                "the logging, batching and resets itself."
            )
        return cls(Held(raw))._checked()

    def _checked(self) -> Self:
        try:
            with isolated():
                _ = self.action_space, self.observation_space
        except InputError as error:
            raise InputError(f"env={self.name}: {error}") from None
        return self

    @property
    def params(self) -> Options:
        shaping = {_SHAPING: self.reward_shaping} if _is(self.raw, *_KITCHENS) else {}
        return super().params | shaping

    def _default_params(self) -> Options:
        return super()._default_params() | ({_SHAPING: 1.0} if _SHAPING in self.params else {})

    def with_params(self, **changes: Any) -> Self:
        """The weight of the shaping is traced, and so can be swept and annealed."""
        changes = {match_name("env parameter", x, self.params): changes[x] for x in changes}
        shaping = changes.pop(_SHAPING, self.reward_shaping)
        env = super().with_params(**changes) if changes else self
        return dataclasses.replace(env, reward_shaping=shaping)

    @property
    def num_agents(self) -> int:
        return len(self.raw.agents)

    @property
    def shared_reward(self) -> bool:
        is_cooperative = _is(self.raw, "EnemySMAX", "SwitchRiddle", *_KITCHENS)
        return is_cooperative or bool(dict(self.options).get("shared_rewards"))

    @property
    def costly_reset(self) -> bool:  # pyright: ignore[reportIncompatibleVariableOverride]
        return not _is(self.raw, "SimpleMPE")

    @property
    def action_space(self) -> PyTree[Space]:
        return read_actions(self._common_actions[0]).space

    @property
    def _common_actions(self) -> tuple[Any, Bool[np.ndarray, "agent n"] | None]:
        return common_actions({name: self.raw.action_space(name) for name in self.raw.agents})

    def draw(self, state: PyTree) -> Shaped[ArrayLike, "height width 3"]:
        raw, (state, _) = self.raw, state
        if _is(raw, "SimpleMPE"):
            return draw_discs((state.p_pos + 2) / 4, np.asarray(raw.rad) / 4, raw.colour)
        if _is(raw, *_BATTLES):
            units, side = getattr(state, "state", state), max(raw.map_width, raw.map_height)
            radii = np.asarray(raw.unit_type_radiuses)[units.unit_types] * units.unit_alive
            colours = np.array([_BLUE, _RED])[units.unit_teams.astype(int)]
            return draw_discs(units.unit_positions / side, radii / side, colours)
        if _is(raw, *_KITCHENS):
            return overcooked_image(raw, state)
        if _is(raw, "CoinGame"):  # whose own `render` needs a method that Matplotlib has dropped
            cells = np.array(
                [state.red_pos, state.blue_pos, state.red_coin_pos, state.blue_coin_pos]
            )
            colours = [_RED, _BLUE, _RED, _BLUE]
            return draw_discs((cells + 0.5) / 3, [0.14, 0.12, 0.06, 0.05], colours)
        return super().draw(state)

    # A state is the suite's, and the shaped reward of the step that led to it, if there is one.

    def _reset(self, key: RawKey) -> tuple[PyTree, PyTree]:
        obs, state = self.raw.reset(key)
        shaped = jnp.zeros(self.num_agents, jnp.float32) if _is(self.raw, *_KITCHENS) else None
        return self._observe(obs, state, jnp.ones(self.num_agents, bool)), (state, shaped)

    def _step(self, state: PyTree, action: Shaped[Array, "agent ..."], key: RawKey) -> EnvStep:
        actions = dict(zip(self.raw.agents, action, strict=True))
        obs, after, reward, done, info = self.raw.step_env(key, state[0], actions)
        shaped = None if state[1] is None else self._stacked(info["shaped_reward"], jnp.float32)
        ended, alive = done[_EPISODE], ~self._stacked(done, bool)
        if _is(self.raw, *_BATTLES):
            units, allies = getattr(after, "state", after).unit_alive, self.raw.num_allies
            allies_left, enemies_left = units[:allies].any(), units[allies:].any()
            truncated, info = allies_left & enemies_left, {"won": allies_left & ~enemies_left}
        else:
            truncated, info = self._is_out_of_time(after), {}
            alive |= ended & truncated  # the suite calls every agent done then
        return EnvStep(
            self._observe(obs, after, alive),
            (after, shaped),
            self._stacked(reward, jnp.float32),
            terminated=ended & ~truncated,
            truncated=ended & truncated,
            info=info,
        )

    def _shaped(self, reward: Float[Array, "..."], state: PyTree) -> Float[Array, "..."]:
        return reward if state[1] is None else reward + self.reward_shaping * state[1]

    def _is_out_of_time(self, state: Any) -> Bool[Array, ""]:
        """The suite has one flag for both endings. The riddle's limit is a rule of that game."""
        if _is(self.raw, "CoinGame"):
            return jnp.bool(True)
        if _is(self.raw, "SwitchRiddle") or not hasattr(state, "step"):
            return jnp.bool(False)
        return state.step >= getattr(self.raw, "max_steps", np.inf)

    def _observe(self, obs: Any, state: Any, alive: Bool[Array, " agent"]) -> dict[str, Any]:
        raw, size = self.raw, self.num_agents
        if not (isinstance(obs, Mapping) and obs.keys() >= set(raw.agents)):
            raise InputError("its observations must be a dict with an entry for each agent.")
        own = {name: entries_of(obs[name]) for name in raw.agents}
        boxes = jax.tree.map(lambda x: Box(-np.inf, np.inf, x.shape, x.dtype), own)
        space = common_observations(boxes)
        rows = [map_spaces(padded, space, each) for each in own.values()]
        entries = jax.tree.map(lambda *leaves: jnp.stack(leaves), *rows)

        if dict(self.options).get(_WORLD_STATE, _WORLD_STATE in obs):
            joined = jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(own)])
            world = obs.get(_WORLD_STATE, joined)
            entries[PRIVILEGED] = jnp.broadcast_to(world, (size, *world.shape))
        if (mask := self._mask(state)) is not None:
            entries[MASK] = mask
        if not _is(raw, "SimpleMPE", "CoinGame", "SwitchRiddle", *_KITCHENS):  # where none dies
            entries[ALIVE] = alive
        return entries

    def _mask(self, state: Any) -> Bool[Array, "agent action"] | None:
        space, own = self.action_space, self._common_actions[1]
        try:
            available = self.raw.get_avail_actions(state) if isinstance(space, Discrete) else None
        except NotImplementedError:
            available = None
        if available is None:
            return None if own is None else jnp.asarray(own)
        flags = Box(0, 1, (space.n,))
        return jnp.stack([padded(flags, available[name]) for name in self.raw.agents]).astype(bool)

    def _stacked(self, by_agent: Mapping[str, Any], dtype: Any) -> Shaped[Array, " agent"]:
        return jnp.stack([jnp.asarray(by_agent[x], dtype).reshape(()) for x in self.raw.agents])


def _is(raw: Any, *class_names: str) -> bool:
    return any(each.__name__ in class_names for each in type(raw).__mro__)
