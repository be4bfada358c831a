"""Any env of Gymnasium, by name or from a callable, in this process or in subprocesses."""

import contextlib
import functools
import importlib
import inspect
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
from jaxtyping import PyTree

from eqxrl.envs.foreign_spaces import kind_of, read_observations
from eqxrl.envs.host.base import AbstractHostedEnv, AbstractVectorEnv, Spaces, VectorStep
from eqxrl.envs.host.keywords import convert_keyword, keyword_named, parameters_of, plain_defaults
from eqxrl.envs.suites.base import Held, Options
from eqxrl.errors import InputError, import_extra, is_installed, match_name
from eqxrl.settings import parse_value

_OWN_PARAMS = {"subprocesses": False, "info_keys": None}
_ANNOTATIONS = {"info_keys": tuple[str, ...] | str | None, "max_episode_steps": int | None}
_TRIAL_STEPS = 1000


class GymnasiumEnv(AbstractHostedEnv):
    """Its source is an `EnvSpec` of the registry, or a callable that returns an env.

    That may be a parallel env of PettingZoo.
    """

    suite = package = "gymnasium"

    @classmethod
    def names(cls) -> list[str]:
        return [f"gymnasium/{name}" for name in cls.imported().registry]

    @classmethod
    def from_name(cls, name: str) -> Self:
        """As in `gymnasium.make`, `MODULE:NAME` first imports the module that registers it."""
        module, colon, name = name.partition("/")[2].rpartition(":")
        if module and not is_installed(module):
            raise InputError(f"env=gymnasium/{module}:{name}: there is no module {module}.")
        if module:
            importlib.import_module(module)
        elif name.lower().startswith("ale/"):
            import_extra("ale_py", "atari", f"env=gymnasium/{name}")
        registry = cls.imported().registry
        name = match_name("env of gymnasium", name, registry)
        return cls(Held(registry[name]), f"gymnasium/{module}{colon}{name}")

    @classmethod
    def from_callable(cls, make: Any) -> Self:
        return cls(Held(make))

    def _default_params(self) -> Options:
        source = self.source.raw
        if not self.registered_name:
            return plain_defaults(source, {}) | _OWN_PARAMS
        keywords = plain_defaults(self._constructor(), source.kwargs)
        return keywords | {"max_episode_steps": source.max_episode_steps} | _OWN_PARAMS

    def _name_of(self, given: str) -> str:
        limit = ["max_episode_steps"] if self.registered_name else []
        if given.lower() in (*_OWN_PARAMS, *limit, "render_mode"):
            return super()._name_of(given)
        registered = self.source.raw.kwargs if self.registered_name else {}
        return keyword_named(given, self._constructor(), registered) or super()._name_of(given)

    def _convert(self, name: str, value: Any, default: Any) -> Any:
        if name == "subprocesses":
            return super()._convert(name, value, default)
        if name not in _ANNOTATIONS:
            return convert_keyword(self._constructor(), name, value, default)
        parsed = parse_value(f"env_params.{name}", value, _ANNOTATIONS[name], at_least=1)
        return default if parsed is None else parsed

    def _constructor(self) -> Any:
        entry_point = self.source.raw.entry_point if self.registered_name else self.source.raw
        if callable(entry_point):
            return entry_point
        try:
            return self.imported(".envs.registration").load_env_creator(entry_point)
        except (ImportError, self.imported().error.DependencyNotInstalled) as error:
            # Gymnasium's own advice, which wraps the cause, would overwrite pygame.
            raise InputError(
                f"env={self.name}: cannot be imported ({error.__cause__ or error}). For Box2D and "
                'MuJoCo, run in a clone of eqxrl: pip install ".[gymnasium]"'
            ) from error

    def _maker(self, *, drawn: bool = False) -> Callable[[], Any]:
        source = self.source.raw
        given = {x: v for x, v in self.changes.values.items() if x not in _OWN_PARAMS}
        if drawn and (self.registered_name or self._takes_render_mode()):
            given["render_mode"] = "rgb_array"
        if not self.registered_name:
            return functools.partial(source, **given)
        return functools.partial(self.imported().make, source, disable_env_checker=True, **given)

    def _takes_render_mode(self) -> bool:
        """PettingZoo's `parallel_env` names none of its keywords."""
        if "render_mode" in parameters_of(self.source.raw):
            return True
        return bool(self.num_agents and inspect.getfullargspec(self.source.raw).varkw)

    def one_env(self) -> contextlib.closing[Any]:
        """An env as its author made it."""
        return contextlib.closing(_wrappers().checked(self._maker()()))

    def _find_spaces(self) -> Spaces:
        wrappers = _wrappers()
        with self.one_env() as other:
            pass
        with self.one_env() as env:
            first, second = (getattr(each, "parallel", each).unwrapped for each in (env, other))
            if first is second:
                raise InputError("returns the same env each time, and must build a new one.")
            if isinstance(env, wrappers.ParallelToGymnasium):
                wrappers.Conformed(env, masked=None).reset(seed=0)  # which checks the observations
                return env.spaces
            start = env.reset(seed=0)
            if not (isinstance(start, tuple) and len(start) == 2 and isinstance(start[1], dict)):
                raise InputError("reset must return (observation, info).")
            obs, info = start
            wrappers.refuse_statistics(env)
            masked = wrappers.joins_mask(self.name, env, info)
            read_observations(env.observation_space)  # which refuses what has no shape
            stacked_frames = wrappers.stacked_frames_of(env, obs)
            if self.as_in_format_2:
                was_maskable = kind_of(env.action_space) in ("Discrete", "MultiDiscrete")
                masked, stacked_frames = masked if was_maskable else None, 1
            conformed = wrappers.Conformed(env, masked, stacked_frames)
            conformed.reset(seed=0)
            spaces = Spaces(conformed.observation_space, env.action_space, masked, stacked_frames)
            raw = env.unwrapped
            name = f"gymnasium/{raw.spec.id}" if raw.spec else type(raw).__name__
            return spaces._replace(env_name=name)

    def _find_info_names(self) -> tuple[str, ...]:
        """Those of one episode of random play, since many envs give some only at its end."""
        if (chosen := self.params["info_keys"]) is not None:
            return (chosen,) if isinstance(chosen, str) else tuple(dict.fromkeys(chosen))
        wrappers, names = _wrappers(), set()
        # Training will meet any fault too, and can then write a checkpoint.
        with contextlib.suppress(Exception), self.one_env() as raw:
            env = wrappers.Conformed(wrappers.RecordInfoNames(raw, names), self.spaces.masked)
            obs, _ = env.reset(seed=0)
            env.action_space.seed(0)
            for _ in range(_TRIAL_STEPS):
                obs, _, terminated, truncated, _ = env.step(wrappers.sample(env.action_space, obs))
                if terminated or truncated:
                    break
        return tuple(sorted(names))

    def open(self, seeds: Sequence[int], *, drawn: bool = False) -> AbstractVectorEnv:
        if self.num_agents is None:
            return self._open(seeds, self.spaces, drawn)
        from eqxrl.envs.host.pettingzoo import WithAgentRewards, stacked

        return WithAgentRewards(self._open(seeds, stacked(self.spaces), drawn))

    def _open(self, seeds: Sequence[int], spaces: Spaces, drawn: bool) -> AbstractVectorEnv:
        if self.params["subprocesses"] and not drawn:
            from eqxrl.envs.host.subprocesses import SubprocessVectorEnv

            make = functools.partial(_wrappers().make_conformed, self._maker(), spaces)
            return SubprocessVectorEnv(self.name, make, spaces, seeds)
        with contextlib.ExitStack() as built:  # closes the others if one env cannot be built

            def make_one() -> Any:
                env = _wrappers().make_conformed(self._maker(drawn=drawn), spaces)
                return built.enter_context(contextlib.closing(env))

            envs = self.imported().vector.SyncVectorEnv(
                [make_one] * len(seeds), copy=False, autoreset_mode="Disabled"
            )
            built.pop_all()
        return _SyncVectorEnv(self.name, envs, seeds)


class _SyncVectorEnv(AbstractVectorEnv):
    def __init__(self, name: str, envs: Any, seeds: Sequence[int]) -> None:
        self._name, self._envs, self._seeds = name, envs, list(seeds)

    def reset(self) -> Any:
        return self._envs.reset(seed=self._seeds)[0]

    def step(self, actions: PyTree[np.ndarray]) -> VectorStep:
        return VectorStep(*self._envs.step(actions))

    def reset_where(self, which: np.ndarray) -> tuple[Any, Any]:
        return self._envs.reset(options={"reset_mask": which})[0], which

    def scalars(self, info: Any, index: int) -> dict[str, float]:
        return dict(info[_wrappers().SCALARS][index])

    def draw(self) -> np.ndarray:
        image = self._envs.render()[0] if self._envs.render_mode == "rgb_array" else None
        if image is None:
            raise InputError(
                f"env={self._name}: it cannot be drawn. Its callable must take render_mode, or "
                'return an env whose render_mode is "rgb_array".'
            )
        return image

    def close(self) -> None:
        self._envs.close()


@functools.cache
def _wrappers() -> Any:
    """That module imports Gymnasium."""
    GymnasiumEnv.imported()
    return importlib.import_module("eqxrl.envs.host.wrappers")
