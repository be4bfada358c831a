"""The adapter for Jumanji. One policy acts for all of an env's agents, and sums their rewards."""

import functools
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PyTree, Shaped

from eqxrl._compat import JUMANJI_INNER, jumanji_entry, outside_any_trace
from eqxrl.envs.base import EnvStep
from eqxrl.envs.spaces import ActionLayout, Box, Discrete, MultiDiscrete, Part, Space
from eqxrl.envs.suites.base import (
    AbstractSuiteEnv,
    Held,
    Options,
    RawKey,
    buried_wrapper,
    keyword_defaults,
    scalars,
)
from eqxrl.envs.suites.drawing import draw_jumanji
from eqxrl.errors import InputError

_TRAINING_WRAPPERS = ("AutoResetWrapper", "VmapAutoResetWrapper", "VmapWrapper")


class JumanjiEnv(AbstractSuiteEnv):
    """An env of Jumanji.

    If its mask forbids combinations of an action's entries, as in Sudoku, agents choose among all
    combinations as one `Discrete` action. A policy still returns the entries.
    """

    suite = package = "jumanji"
    bare_names = (
        "(BinPack|(Multi)?CVRP|Cleaner|Connector|FlatPack|Game2048|GraphColoring|JobShop|Knapsack"
        "|LevelBasedForaging|MMST|Maze|Minesweeper|PacMan|RobotWarehouse|RubiksCube|SearchAndRescue"
        r"|SlidingTilePuzzle|Snake|Sokoban|Sudoku|TSP|Tetris)(-[a-z]+)*-v\d+"
    )

    @classmethod
    def _names(cls) -> list[str]:
        return sorted(cls.imported().registered_environments())

    @classmethod
    def _defaults(cls, name: str) -> Options:
        if name.startswith("Sokoban"):
            raise InputError(
                f"env=jumanji/{name}: it downloads its levels. Build it with jumanji.make and pass "
                "the object."
            )
        registration = cls.imported(".registration")
        entry, raw = jumanji_entry(registration, name), cls._make(name, {})
        options = keyword_defaults(registration.load(entry.entry_point)) | scalars(entry.kwargs)
        return options | scalars({"time_limit": getattr(raw, "time_limit", None)})

    @classmethod
    def _make(cls, name: str, options: Options) -> Any:
        return cls.imported().make(name, **options)

    @classmethod
    def from_object(cls, raw: Any) -> Self:
        while type(raw).__name__ in _TRAINING_WRAPPERS:
            raw = getattr(raw, JUMANJI_INNER)
        inner = raw
        while inner := vars(inner).get(JUMANJI_INNER):
            if type(inner).__name__ in _TRAINING_WRAPPERS:
                raise buried_wrapper(raw, inner)
        return cls(Held(raw))

    @property
    def action_space(self) -> Space:
        return _actions(self.held)[0]

    @property
    def _action_layout(self) -> ActionLayout | None:
        choices = _actions(self.held)[1]
        return choices and ActionLayout.of(Part(choices.shape), choices)

    def draw(self, state: PyTree) -> Shaped[ArrayLike, "height width 3"]:
        kind = self.imported(".viewer").MatplotlibViewer
        viewers = [each for each in vars(self.raw.unwrapped).values() if isinstance(each, kind)]
        return draw_jumanji(self.raw, viewers[0], state) if viewers else super().draw(state)

    def _reset(self, key: RawKey) -> tuple[PyTree, PyTree]:
        state, timestep = self.raw.reset(key)
        return self._observe(timestep), state

    def _step(self, state: PyTree, action: Shaped[Array, "..."], key: RawKey) -> EnvStep:
        if layout := self._action_layout:
            action = layout(action)
        action = action.astype(self.raw.action_spec.dtype)
        next_state, timestep = self.raw.step(_copied(state), action)
        # Most envs call their time limit terminal, so ask a twin that has one step more.
        twin = _with_more_time(self.raw)
        with_more_time = timestep if twin is self.raw else twin.step(_copied(state), action)[1]
        terminated = with_more_time.last() & jnp.all(with_more_time.discount == 0)
        obs, reward = self._observe(timestep), timestep.reward.sum()
        truncated = timestep.last() & ~terminated
        return EnvStep(obs, next_state, reward, terminated, truncated, timestep.extras)

    def _observe(self, timestep: Any) -> PyTree:
        obs = timestep.observation
        return obs._replace(action_mask=obs.action_mask.ravel()) if _actions(self.held)[1] else obs


@functools.cache
def _actions(held: Held) -> tuple[Space, MultiDiscrete | None]:
    """The action space, and that of the choices if they are joined into one.

    They are where the mask bars combinations, as in Sudoku, rather than each entry's values.
    """
    with outside_any_trace():
        spec = held.raw.action_spec
        low, high = np.asarray(spec.minimum), np.asarray(spec.maximum)
    if jnp.issubdtype(spec.dtype, jnp.floating):
        return Box(low, high, spec.shape), None
    if not spec.shape:
        return Discrete(int(high) - int(low) + 1, low), None
    sizes = tuple(np.broadcast_to(high.astype(int) - low + 1, spec.shape).tolist())
    _, timestep = jax.eval_shape(held.raw.reset, jax.ShapeDtypeStruct((2,), np.uint32))
    mask = getattr(timestep.observation, "action_mask", None)
    if mask is not None and mask.shape == sizes:
        return Discrete(math.prod(sizes)), MultiDiscrete(sizes, low)
    # MultiCVRP declares one action more than it has.
    return MultiDiscrete(sizes if mask is None else np.minimum(sizes, mask.shape[-1]), low), None


def _with_more_time(raw: Any) -> Any:
    if getattr(raw, "time_limit", None) is None:
        return raw
    twin = object.__new__(type(raw))  # `copy` recurses without end in a wrapper's `__getattr__`
    vars(twin).update(vars(raw))
    if inner := vars(raw).get(JUMANJI_INNER):
        setattr(twin, JUMANJI_INNER, _with_more_time(inner))
    elif "time_limit" in vars(raw):
        twin.time_limit += 1
    return twin


def _copied(state: PyTree) -> PyTree:
    """Some envs assign to the fields of the state that they are given."""
    return jax.tree.map(lambda leaf: leaf, state)
