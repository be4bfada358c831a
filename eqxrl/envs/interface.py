"""The one env interface that agents see."""

import abc
import dataclasses
import reprlib
from typing import Any, ClassVar, NamedTuple, Self, TypeAlias

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, ArrayLike, PRNGKeyArray, PyTree, Shaped

from eqxrl.envs.action_layout import ActionLayout
from eqxrl.envs.spaces import Box, Space
from eqxrl.errors import InputError, match_name
from eqxrl.settings import declare_settings, defaults_of, plain, settings_of, show
from eqxrl.tuples import Extensible

ParamValue: TypeAlias = PyTree[ArrayLike | str]
"""A number, a flag, text, or for a parameter that holds more, a tree of such."""


class _EnvStepItems(NamedTuple):
    obs: PyTree[ArrayLike]
    state: PyTree[ArrayLike]
    reward: Shaped[ArrayLike, "..."]
    terminated: Shaped[ArrayLike, "..."]
    truncated: Shaped[ArrayLike, "..."]
    info: PyTree = None


class EnvStep(Extensible, _EnvStepItems):  # pyright: ignore[reportIncompatibleMethodOverride]
    """What one action led to, before any reset: `obs, state, reward, terminated, truncated, info`.

    Attributes:
        terminated: The episode reached an end of its own, so nothing is bootstrapped.
        truncated: The episode was cut short, as by a time limit. `terminated` wins over it.
        info: An optional dict. At an episode's last step, each scalar in it is logged as the
            metric `info/NAME`.
        invalid: Optional, and by keyword: the simulator failed, though `obs` and `reward` may look
            sound. The step is then treated like one that gives NaN.
    """

    invalid: Shaped[ArrayLike, "..."] | None = None


class AbstractEnv(eqx.Module):
    """One unbatched env. It never resets itself: the rollout does.

    Fields annotated `float` are traced, and `int`, `bool` and `str` ones are static. All of them
    are the env's parameters. So are those of an env in a field, as `FIELD.NAME`.

    Attributes:
        costly_reset: Set it if `reset` is slow although its state is small. Starts are then made
            only as they are needed, as large ones always are.
        stacked_frames: Set it if the first axis of its screens holds so many of the latest frames,
            oldest first. Replay then keeps each frame once.
    """

    costly_reset: ClassVar[bool] = False
    stacked_frames: ClassVar[int] = 1

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        declare_settings(cls)

    @property
    @abc.abstractmethod
    def action_space(self) -> Space:
        """The space of the actions that `step` takes."""

    @abc.abstractmethod
    def reset(self, key: PRNGKeyArray) -> tuple[PyTree, PyTree]:
        """The first observation and state of a new episode."""

    @abc.abstractmethod
    def step(self, state: PyTree, action: Shaped[Array, "..."], key: PRNGKeyArray) -> EnvStep:
        """Take one action."""

    @property
    def observation_space(self) -> PyTree[Space]:
        """A space for each leaf of an observation: by default, unbounded boxes.

        Override it to mark a leaf as `Discrete`, which the default networks encode one-hot.
        """
        obs, _ = jax.eval_shape(lambda: self.reset(jax.random.key(0)))
        return jax.tree.map(lambda leaf: Box(-np.inf, np.inf, leaf.shape, leaf.dtype), obs)

    def restart(self, state: PyTree, fresh: tuple[PyTree, PyTree]) -> tuple[PyTree, PyTree]:
        """The observation and state that follow an episode which ended in `state`.

        `fresh` comes from `reset`. Override this to carry something over, such as a curriculum.
        After an invalid step, whose state cannot be trusted, `fresh` is taken as it is.
        """
        return fresh

    def draw(self, state: PyTree) -> Shaped[ArrayLike, "height width 3"]:
        """A picture of a state, as RGB from 0 to 255, for `render`. It runs outside `jit`."""
        raise InputError(f"env={self.name}: it cannot be drawn.")

    @property
    def name(self) -> str:
        """What reports call this env: a name for `make_env`, or a label in angle brackets."""
        inner = ",".join(env.name for env in self._inner_envs().values())
        return f"<{type(self).__name__}{inner and f'({inner})'}>"

    @property
    def params(self) -> dict[str, Any]:
        """The parameters, by name."""
        params = {name: getattr(self, name) for name in settings_of(self)}
        for field, env in self._inner_envs().items():
            params |= {f"{field}.{name}": value for name, value in env.params.items()}
        return params

    def with_params(self, **changes: ParamValue) -> Self:
        """A copy with other parameters."""
        known = self.params
        changes = {match_name("env parameter", name, known): changes[name] for name in changes}
        for field, env in self._inner_envs().items():
            theirs = [name for name in changes if name.startswith(f"{field}.")]
            if theirs:
                changes[field] = env.with_params(
                    **{name.partition(".")[2]: changes.pop(name) for name in theirs}
                )
        return dataclasses.replace(self, **changes)

    def __repr__(self) -> str:
        """Its name, and the parameters that are not at their defaults."""
        defaults, changed = self._default_params(), []
        for name, value in self.params.items():
            if name not in defaults or show(value) != show(defaults[name]):
                changed.append(f"{name}={reprlib.repr(plain(value))}")
        if self.name.startswith("<"):
            return f"<{' '.join([self.name[1:-1], *changed])}>"
        return f"make_env({', '.join([repr(self.name), *changed])})"

    @property
    def _action_layout(self) -> ActionLayout | None:
        """For an adapter: how the env inside takes actions. `step` takes them that way too."""
        return None

    def _default_params(self) -> dict[str, Any]:
        """What each parameter is unless it is given, where that is known."""
        defaults = defaults_of(self)
        for field, env in self._inner_envs().items():
            defaults |= {f"{field}.{name}": value for name, value in env._default_params().items()}
        return defaults

    def _inner_envs(self) -> dict[str, "AbstractEnv"]:
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return {name: value for name, value in values.items() if isinstance(value, AbstractEnv)}
