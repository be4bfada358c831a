"""The adapter for Craftax."""

import functools
from typing import Any, Self

import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Int, PyTree, Shaped

from eqxrl.envs.base import EnvStep
from eqxrl.envs.spaces import Discrete
from eqxrl.envs.suites.base import AbstractSuiteEnv, Held, Options, RawKey, isolated, scalars
from eqxrl.settings import show


class CraftaxEnv(AbstractSuiteEnv):
    suite = package = "craftax"
    bare_names = "Craftax-.+"
    takes_params = True

    @classmethod
    def _names(cls) -> list[str]:
        return [f"Craftax{x}-{y}-v1" for x in ("-Classic", "") for y in ("Symbolic", "Pixels")]

    @classmethod
    def _defaults(cls, name: str) -> Options:
        return scalars(vars(cls._make(name, {}).default_params))

    @classmethod
    def _make(cls, name: str, options: Options) -> Any:
        return cls.imported(".craftax_env").make_craftax_env_from_name(name, auto_reset=False)

    @classmethod
    def from_object(cls, raw: Any) -> Self:
        return cls(Held(raw), tuple(scalars(vars(raw.default_params)).items()))

    @classmethod
    def from_pair(cls, raw: Any, params: Any) -> Self:
        usual = vars(raw.default_params)
        changes = {name: x for name, x in vars(params).items() if show(x) != show(usual[name])}
        return cls.from_object(raw).with_params(**changes)

    @property
    def action_space(self) -> Discrete:
        return Discrete(self.raw.num_actions)

    def draw(self, state: PyTree) -> Shaped[ArrayLike, "height width 3"]:
        game = type(state).__module__.split(".")[1]  # craftax, or craftax_classic
        return np.asarray(_renderer(game)(state)).clip(0, 255)

    @property
    def _raw_params(self) -> Any:
        return self.raw.default_params.replace(**self.params)

    def _reset(self, key: RawKey) -> tuple[PyTree, PyTree]:
        return self.raw.reset_env(key, self._raw_params)

    def _step(self, state: PyTree, action: Int[Array, ""], key: RawKey) -> EnvStep:
        params = self._raw_params
        obs, state, reward, _, info = self.raw.step_env(key, state, action, params)
        # Its own flag includes the time limit, so ask again with more time.
        terminated = self.raw.is_terminal(state, params.replace(max_timesteps=state.timestep + 1))
        info = {name: value for name, value in info.items() if name != "discount"}
        return EnvStep(obs, state, reward, terminated, state.timestep >= params.max_timesteps, info)


@functools.cache
def _renderer(game: str) -> Any:
    renderer = CraftaxEnv.imported(f".{game}.renderer")
    with isolated():
        return jax.jit(renderer.make_craftax_pixel_renderer(renderer.BLOCK_PIXEL_SIZE_HUMAN))
