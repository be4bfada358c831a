"""An env whose parameters are drawn anew for each episode.

Its distributions are among its parameters, as `randomize.NAME`. Whatever records, sweeps or changes
an env's parameters therefore does the same for them.
"""

import math
import zlib
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree, Shaped

from eqxrl.envs.base import AbstractEnv, EnvStep, step_env
from eqxrl.envs.params import RANDOMIZE, is_read, is_whole, split_env_params
from eqxrl.envs.spaces import MASK, PRIVILEGED, STATE, ActionLayout, Box, Space
from eqxrl.envs.suites.gymnax import GymnaxEnv
from eqxrl.envs.teams import entries_of, num_agents_of, shares_reward
from eqxrl.errors import InputError, match_name
from eqxrl.settings import (
    choices_of,
    is_distribution,
    parse_value,
    plain,
    range_of,
    show,
)

_QUANTILES = 1024
_SHOWN = "privileged"  # the setting `randomize.privileged`
_ENTRY = "randomized"  # where an observation that is a dict holds those values


class Distribution(NamedTuple):
    """One that a search takes too, but drawn from inside a compiled program.

    Attributes:
        text: What a run records. For one of `scipy.stats` it is a label in angle brackets.
        values: The bounds, or the choices.
    """

    text: str
    kind: str
    values: tuple[float, ...]

    @staticmethod
    def read(name: str, given: Any) -> "Distribution":
        if isinstance(given, str) and given.startswith("<"):
            raise InputError(
                f"{name}={given}: is the label of an object, which only Python can supply. Give "
                "the parameter a value or another distribution."
            )
        if not is_distribution(given) or not (isinstance(given, str) or hasattr(given, "dist")):
            raise InputError(
                f"{name}={show(given)}: must be a distribution, as in uniform(5,15), "
                "loguniform(0.1,10) or choice(5,10)."
            )
        if not isinstance(given, str):
            return _tabulated(name, given)
        if (choices := choices_of(given)) is None:
            kind, *values = range_of(name, given)
        else:
            kind, values = "choice", _numbers(name, given, choices)
        # One spelling, so that a run is known again however its distributions were typed.
        text = ",".join(repr(value).removesuffix(".0") for value in values)
        return Distribution(f"{kind}({text})", kind, tuple(values))

    def draw(self, key: PRNGKeyArray, shape: tuple[int, ...]) -> Float[Array, "..."]:
        if self.kind == "choice":
            return jax.random.choice(key, jnp.array(self.values, jnp.float32), shape)
        if self.kind == "uniform":
            return jax.random.uniform(key, shape, jnp.float32, *self.values)
        power = jax.random.uniform(key, shape, jnp.float32, *map(math.log, self.values))
        return jnp.clip(jnp.exp(power), *self.values)


class _State(NamedTuple):
    """The draw is part of a reset state, so it goes wherever that does, through a pool too."""

    drawn: dict[str, Array]
    inner: PyTree


class Randomized(AbstractEnv):
    """Draws the parameters in `reset`, and keeps them in its state.

    Attributes:
        inner: Each randomised parameter is at its largest there, which sets the spaces.
        shown: The parameters that the observation's `privileged_state` holds.
    """

    inner: AbstractEnv
    distributions: tuple[tuple[str, Distribution], ...] = eqx.field(static=True)
    shown: tuple[str, ...] = eqx.field(static=True)

    @property
    def costly_reset(self) -> bool:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.inner.costly_reset

    @property
    def stacked_frames(self) -> int:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.inner.stacked_frames

    @property
    def num_agents(self) -> int | None:
        return num_agents_of(self.inner)

    @property
    def shared_reward(self) -> bool:
        return shares_reward(self.inner)

    @property
    def name(self) -> str:
        return self.inner.name

    @property
    def _recorded_name(self) -> str:
        return self.inner._recorded_name

    @property
    def params(self) -> dict[str, Any]:
        drawn = dict(self.distributions)
        params = {name: value for name, value in self.inner.params.items() if name not in drawn}
        params |= {RANDOMIZE + name: each.text for name, each in drawn.items()}
        return params | ({RANDOMIZE + _SHOWN: self.shown} if self.shown else {})

    def _default_params(self) -> dict[str, Any]:
        return self.inner._default_params()

    def with_params(self, **changes: Any) -> Any:
        return with_randomness(self, changes)

    def __repr__(self) -> str:
        drawn = dict(self.distributions)
        given = [f"{name}={each.text!r}" for name, each in drawn.items()]
        if self.shown:
            given.append(f"{_SHOWN}={list(self.shown)}")
        return f"randomize({_at_defaults(self.inner, drawn)!r}, {', '.join(given)})"

    @property
    def action_space(self) -> PyTree[Space]:
        return self.inner.action_space

    @property
    def _action_layout(self) -> ActionLayout | None:
        return self.inner._action_layout

    @property
    def observation_space(self) -> PyTree[Space]:
        if not self.shown:
            return self.inner.observation_space
        size = sum(np.size(self.inner.params[name]) for name in self.shown)
        return self._joined(self.inner.observation_space, Box(-np.inf, np.inf, (size,)))

    def reset(self, key: PRNGKeyArray) -> tuple[PyTree, _State]:
        drawn = self._draw(key)
        env = self._as_drawn(drawn)
        obs, state = env.reset(key)
        return self._observe(env, obs), _State(drawn, state)

    def step(self, state: _State, action: PyTree[Array], key: PRNGKeyArray) -> EnvStep:
        env = self._as_drawn(state.drawn)
        step = step_env(env, state.inner, action, key)
        return step._replace(
            obs=self._observe(env, step.obs), state=_State(state.drawn, step.state)
        )

    def restart(self, state: _State, fresh: tuple[PyTree, _State]) -> tuple[PyTree, _State]:
        # A gymnax-style env that has reset itself did so with the last episode's parameters.
        if isinstance(self.inner, GymnaxEnv) or type(self.inner).restart is AbstractEnv.restart:
            return fresh
        obs, (drawn, start) = fresh
        env = self._as_drawn(drawn)
        obs, start = env.restart(state.inner, (_own_part(obs) if self.shown else obs, start))
        return self._observe(env, obs), _State(drawn, start)

    def draw(self, state: _State) -> Shaped[ArrayLike, "height width 3"]:
        return self._as_drawn(state.drawn).draw(state.inner)

    def _shaped(self, reward: Float[Array, "..."], state: _State) -> Float[Array, "..."]:
        if type(self.inner)._shaped is AbstractEnv._shaped:
            return reward
        return self._as_drawn(state.drawn)._shaped(reward, state.inner)

    def _draw(self, key: PRNGKeyArray) -> dict[str, Array]:
        drawn, params = {}, self.inner.params
        for name, distribution in self.distributions:
            # Keyed by name, so that fixing one parameter changes neither the others nor the start.
            own_key = jax.random.fold_in(key, zlib.crc32(name.encode()) >> 1)
            like = jnp.asarray(params[name])
            value = distribution.draw(own_key, like.shape)
            drawn[name] = (value.round() if is_whole(name, like) else value).astype(like.dtype)
        return drawn

    def _as_drawn(self, drawn: dict[str, Array]) -> AbstractEnv:
        return self.inner.with_params(**drawn) if drawn else self.inner

    def _observe(self, env: AbstractEnv, obs: PyTree) -> PyTree:
        if not self.shown:
            return obs
        values = [jnp.asarray(env.params[name], jnp.float32).ravel() for name in self.shown]
        return self._joined(obs, jnp.concatenate(values))

    def _joined(self, obs: PyTree, values: Any) -> dict[str, Any]:
        """An observation or its space, with `values` where only a critic reads them."""
        if isinstance(obs, Mapping) or self.num_agents:
            return {**entries_of(obs), _ENTRY: {PRIVILEGED: values}}
        mask = {MASK: obs.action_mask} if hasattr(obs, MASK) else {}
        return {STATE: obs, PRIVILEGED: values, **mask}


def with_randomness(env: AbstractEnv, changes: dict[str, Any]) -> AbstractEnv:
    """`with_params`, where some may be `randomize.NAME`. A value takes a distribution's place."""
    distributions, shown = {}, ()
    if isinstance(env, Randomized):
        env, distributions, shown = env.inner, dict(env.distributions), env.shown
    asked, fixed = split_env_params(changes, RANDOMIZE)
    to_show = asked.pop(_SHOWN, shown)
    known = env.params

    # A value, or `null`, ends a parameter's randomisation.
    if fixed:
        env = env.with_params(**fixed)
    asked = {match_name("env parameter", name, known): asked[name] for name in asked}
    stopped = [name for name in asked if show(asked[name]).lower() in ("null", "none", "~")]
    env = _at_defaults(env, distributions.keys() & stopped)
    new = {x: Distribution.read(RANDOMIZE + x, asked[x]) for x in asked if x not in stopped}
    # An env may take parameters that it does not list, as Playground's do those of Warp.
    given_a_value = [name for name in known if name.lower() in map(str.lower, fixed)]
    for name in (*stopped, *given_a_value):
        distributions.pop(name, None)
        if name in new:
            raise InputError(
                f"env_params.{name} would have no effect beside {RANDOMIZE}{name}. Give only one."
            )

    for name, distribution in new.items():
        env = _at_largest(env, name, distribution)
    distributions = dict(sorted((distributions | new).items()))
    shown = _names_to_show(env, to_show, distributions)
    if not distributions and not shown:
        return env
    randomized = Randomized(env, tuple(distributions.items()), shown)
    _check_effects(randomized, list(new))
    return randomized


def _own_part(obs: dict[str, Any]) -> PyTree:
    return {name: obs[name] for name in obs if name != _ENTRY} if _ENTRY in obs else obs[STATE]


def _at_defaults(env: AbstractEnv, names: Iterable[str]) -> AbstractEnv:
    defaults = env._default_params() if names else {}
    changes = {name: defaults[name] for name in names if name in defaults}
    return env.with_params(**changes) if changes else env


def _is_traced(value: Any) -> bool:
    leaves: Any = value if type(value) is tuple and value else [value]
    return all(eqx.is_array(x) and jnp.issubdtype(x.dtype, jnp.number) for x in leaves)


def _at_largest(env: AbstractEnv, name: str, distribution: Distribution) -> AbstractEnv:
    """A run does not record the value that was there before, so nothing may depend on it."""
    given, current = f"{RANDOMIZE}{name}={distribution.text}", env.params[name]
    if not _is_traced(current):
        able = ", ".join(x for x, value in env.params.items() if _is_traced(value))
        advice = f"These can: {able}." if able else "None of this env's parameters can."
        if hasattr(env, "randomizer"):
            advice += " env_params.domain_randomization varies its physical model."
        raise InputError(
            f"{given}: {name} is fixed when {env.name} is built or compiled, so it cannot vary "
            f"from episode to episode. {advice}"
        )
    for bound in (min(distribution.values), max(distribution.values)):
        value = np.full(np.shape(current), round(bound) if is_whole(name, current) else bound)
        try:
            env = env.with_params(**{name: value[()]})
        except InputError as error:
            raise InputError(f"{given}: it can give {error}") from None
    return env


def _names_to_show(env: AbstractEnv, given: Any, drawn: Iterable[str]) -> tuple[str, ...]:
    setting = RANDOMIZE + _SHOWN
    names = parse_value(setting, given, bool | tuple[str, ...] | None)
    if names is True and not (names := tuple(drawn)):
        raise InputError(f"{setting}=true: no parameter is randomised, so the critic gets none.")
    able = [name for name, value in env.params.items() if _is_traced(value)]
    return tuple(match_name("parameter to show", name, able) for name in names or ())


def _check_effects(env: Randomized, names: list[str]) -> None:
    """Refuse a parameter that the env needs as a plain number, or that it never reads."""
    for name in names:
        given = f"{RANDOMIZE}{name}={env.params[RANDOMIZE + name]}"
        try:
            has_effect = is_read(env.inner, name)
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
            raise InputError(
                f"{given}: {env.name} cannot be compiled with {name} varying. JAX says: "
                f"{str(error).splitlines()[0]}"
            ) from error
        if not has_effect:
            raise InputError(f"{given}: would have no effect, as {env.name} never reads {name}.")


def _tabulated(name: str, frozen: Any) -> Distribution:
    """JAX cannot call SciPy, so it chooses among evenly spaced quantiles."""
    arguments = [*map(show, frozen.args), *(f"{x}={plain(y)}" for x, y in frozen.kwds.items())]
    text = f"<{frozen.dist.name}({','.join(arguments)})>"
    quantiles = frozen.ppf((np.arange(_QUANTILES) + 0.5) / _QUANTILES)
    return Distribution(text, "choice", tuple(_numbers(name, text, quantiles)))


def _numbers(name: str, text: str, entries: Any) -> list[float]:
    try:
        numbers = [float(entry) for entry in entries]
    except ValueError:
        numbers = [math.nan]
    if not all(map(math.isfinite, numbers)):
        raise InputError(f"{name}={text}: its values must be finite numbers.")
    return numbers
