"""The adapter for Navix."""

import sys
from typing import Any, Self

import numpy as np
from jaxtyping import Array, ArrayLike, Int, PyTree, Shaped

from eqxrl.envs.base import EnvStep
from eqxrl.envs.spaces import Discrete
from eqxrl.envs.suites.base import AbstractSuiteEnv, Held, Options, RawKey
from eqxrl.errors import InputError, match_name

_VIEWS = [x + y for x in ("symbolic", "categorical", "rgb") for y in ("", "_first_person")]


class NavixEnv(AbstractSuiteEnv):
    suite = package = "navix"
    bare_names = "Navix-.+"

    @classmethod
    def imported(cls, module: str = "") -> Any:
        if sys.version_info < (3, 12):  # there, pip finds only a Navix of another interface
            raise InputError(
                f"Navix needs Python 3.12 or later, and this is {sys.version.split()[0]}. Make a "
                'virtualenv with a newer one, and in a clone of eqxrl run: pip install ".[navix]"'
            )
        return super().imported(module)

    @classmethod
    def _names(cls) -> list[str]:
        return sorted(cls.imported().registry())

    @classmethod
    def _defaults(cls, name: str) -> Options:
        raw = cls.imported().make(name)
        options = {"max_steps": int(raw.max_steps), "penalty_coeff": float(raw.penalty_coeff)}
        return options | {"observation_fn": raw.observation_fn.__name__}

    @classmethod
    def _make(cls, name: str, options: Options) -> Any:
        navix, view = cls.imported(), match_name("view", options["observation_fn"], _VIEWS)
        return navix.make(name, **options | {"observation_fn": getattr(navix.observations, view)})

    @classmethod
    def from_object(cls, raw: Any) -> Self:
        return cls(Held(raw.env if type(raw).__name__ == "ToGymnax" else raw))

    @property
    def action_space(self) -> Discrete:
        return Discrete(len(self.raw.action_set))

    def draw(self, state: PyTree) -> Shaped[ArrayLike, "height width 3"]:
        return np.asarray(self.imported().observations.rgb(self._with_cache(state).state))

    def _reset(self, key: RawKey) -> tuple[PyTree, PyTree]:
        timestep = self.raw.reset(key)
        return timestep.observation, self._without_cache(timestep)

    def _step(self, state: PyTree, action: Int[Array, ""], key: RawKey) -> EnvStep:
        timestep = self.raw.replace(disable_autoreset=True).step(self._with_cache(state), action)
        flags = (timestep.is_termination(), timestep.is_truncation())
        info = {"success": timestep.is_termination() & (timestep.reward > 0)}
        return EnvStep(
            timestep.observation, self._without_cache(timestep), timestep.reward, *flags, info
        )

    # A state holds an image of the grid, which is most of its size. Unless the agent sees it, it
    # is left out and made anew, which costs nothing where nothing reads it.

    def _without_cache(self, timestep: Any) -> Any:
        if "rgb" in getattr(self.raw.observation_fn, "__name__", ""):
            return timestep
        return timestep.replace(state=timestep.state.replace(cache=None))

    def _with_cache(self, timestep: Any) -> Any:
        if timestep.state.cache is not None:
            return timestep
        cache = self.imported(".rendering.cache").RenderingCache.init(timestep.state.grid)
        return timestep.replace(state=timestep.state.replace(cache=cache))
