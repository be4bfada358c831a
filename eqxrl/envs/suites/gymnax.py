"""The adapter for gymnax envs, and for any object with their methods."""

import contextlib
import dataclasses
import functools
import importlib
import inspect
import sys
import traceback
import types
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PRNGKeyArray, PyTree, Shaped

from eqxrl.envs.base import AbstractEnv, EnvStep
from eqxrl.envs.foreign_spaces import Actions, kind_of, read_actions, read_observations, unpacked
from eqxrl.envs.params import convert_like, params_by_name, replaced, with_traced_floats
from eqxrl.envs.spaces import ActionLayout, Box, Space
from eqxrl.envs.suites import gymnax_legacy
from eqxrl.envs.suites.drawing import draw_gymnax
from eqxrl.errors import InputError, match_name
from eqxrl.trees import Packed, select

_DOWNLOADS_DATA = ("MNISTBandit-bsuite",)
_BOOKKEEPING = ("discount", "terminated", "truncated", "final_observation", "final_state")
# Tasks of so many steps, whose observations show the time. gymnax calls their end a truncation.
_FINITE_HORIZON = (
    "BernoulliBandit",
    "DiscountingChain",
    "GaussianBandit",
    "MetaMaze",
    "PointRobot",
)


def gymnax_names() -> list[str]:
    return [name for name in _gymnax().registered_envs if name not in _DOWNLOADS_DATA]


def from_name(name: str, **options: Any) -> "GymnaxEnv":
    """A registered env. `options` go to its constructor."""
    if name.lower() in map(str.lower, _DOWNLOADS_DATA):
        raise InputError(
            f"env={name}: it downloads a data set. Build it with gymnax.make and pass the object."
        )
    name = match_name("env", name, gymnax_names())
    defaults = _constructor_defaults(_build(name, ()))
    changed = tuple(item for item in sorted(options.items()) if item[1] != defaults[item[0]])
    raw = _build(name, changed)
    return GymnaxEnv(raw, raw.default_params, name, tuple({**defaults, **options}.items()))


def from_object(raw: Any) -> "GymnaxEnv":
    """An instance, with its default parameters if it has any."""
    try:
        params = getattr(raw, "default_params", None)
    except NotImplementedError:
        params = None
    return GymnaxEnv(raw, params() if inspect.ismethod(params) else params)


class GymnaxEnv(AbstractEnv):
    """A gymnax-style env together with its parameters."""

    raw: Any = eqx.field(static=True)
    packed_params: Packed
    params_class: type | None = eqx.field(static=True)
    registered_name: str | None = eqx.field(static=True)
    options: tuple[tuple[str, Any], ...] = eqx.field(static=True)

    def __init__(
        self,
        raw: Any,
        params: Any,
        registered_name: str | None = None,
        options: tuple[tuple[str, Any], ...] = (),
    ) -> None:
        if any(type(layer).__name__ == "VecEnv" for layer in gymnax_legacy.layers(raw)):
            raise InputError(
                f"env={type(raw).__name__}: it is batched by VecEnv, and eqxrl does its own "
                "batching. Pass the env inside VecEnv, and set normalize_obs and normalize_reward "
                "in place of any wrappers around VecEnv."
            )
        self.raw = raw
        # A plain dataclass is no pytree, and would hide its floats from tracing.
        opaque = dataclasses.is_dataclass(params) and jax.tree_util.all_leaves([params])
        self.params_class = type(params) if opaque else None
        self.packed_params = Packed(
            with_traced_floats(params_by_name(params) if opaque else params)
        )
        self.registered_name = registered_name
        self.options = options

    @property
    def name(self) -> str:
        return self.registered_name or type(self.raw).__name__

    @property
    def params(self) -> dict[str, Any]:
        return {**dict(self.options), **params_by_name(self._raw_params)}

    def _default_params(self) -> dict[str, Any]:
        name = self.registered_name
        return (from_name(name) if name else from_object(self.raw)).params

    def with_params(self, **changes: Any) -> "GymnaxEnv":
        known, options = self.params, dict(self.options)
        changes = {match_name("env parameter", name, known): changes[name] for name in changes}
        raw = self.raw
        if self.registered_name and changes.keys() & options:
            for name in changes.keys() & options:
                options[name] = convert_like(name, changes.pop(name), options[name], is_size=True)
            raw = from_name(self.registered_name, **options).raw
            # Defaults may follow from the constructor, as DeepSea's step limit does from its size.
            old, new = (params_by_name(env.default_params) for env in (self.raw, raw))
            changes = {
                name: new[name]
                for name in new
                if not np.array_equal(old[name], new[name])
                and np.array_equal(old[name], known[name])
            } | changes
        changes = {name: convert_like(name, value, known[name]) for name, value in changes.items()}
        params = replaced(self._raw_params, changes)
        return GymnaxEnv(raw, params, self.registered_name, tuple(options.items()))

    @property
    def action_space(self) -> PyTree[Space]:
        return self._actions.space

    @property
    def _action_layout(self) -> ActionLayout:
        return self._actions.convert

    @property
    def observation_space(self) -> PyTree[Space]:
        # Declared shapes and dtypes are often wrong; only a Discrete's range cannot be observed.
        return _mark_discrete(super().observation_space, self._declared("observation_space"))

    def reset(self, key: PRNGKeyArray) -> tuple[PyTree, PyTree]:
        with self._naming_what_is_missing():
            obs, state = self.raw.reset(key, self._raw_params)
        return (obs, state) if self._inherits_step else (obs, (obs, state))

    def step(self, state: PyTree, action: PyTree[Array], key: PRNGKeyArray) -> EnvStep:
        action, params = self._actions.convert(action), self._raw_params
        with self._naming_what_is_missing():
            if self._inherits_step:
                step = self._inherited_step(state, action, key, params)
            else:
                step = self._own_step(state[1], action, key, params)
        if not self._has_finite_horizon:
            return step
        return step._replace(terminated=jnp.logical_or(step.terminated, step.truncated))

    def restart(self, state: PyTree, fresh: tuple[PyTree, PyTree]) -> tuple[PyTree, PyTree]:
        # An env with its own `step` has reset already, and may have kept something on purpose.
        return fresh if self._inherits_step else (state[0], state)

    def draw(self, state: PyTree) -> Shaped[ArrayLike, "height width 3"]:
        raw_state = state if self._inherits_step else state[1]
        image = draw_gymnax(self.raw, self._raw_params, raw_state)
        return super().draw(state) if image is None else image

    def _inherited_step(
        self, state: PyTree, action: Any, key: PRNGKeyArray, params: Any
    ) -> EnvStep:
        """Without the reset that gymnax's `step` computes every time."""
        params = jax.tree.map(jnp.asarray, params)  # as that `step` would make them, being jitted
        *step, info = gymnax_legacy.step_without_reset(self.raw, key, state, action, params)
        return EnvStep(*step)._replace(info=_worth_logging(info))

    def _own_step(self, state: PyTree, action: Any, key: PRNGKeyArray, params: Any) -> EnvStep:
        step = gymnax_legacy.own_step(self.raw, key, state, action, params)
        obs, state, reward, *flags, info = step
        info = info or {}
        if len(flags) == 1:
            # Five values: an end is terminal, unless `info` says more, as gymnax's wrapper does.
            has_both_flags = {"terminated", "truncated", "final_observation"} <= set(info)
            flags = [info["terminated"], info["truncated"]] if has_both_flags else [flags[0], False]
        elif "final_observation" not in info:
            raise InputError(
                f"env={self.name}: a six-valued step must put the observation from before the "
                "reset in info['final_observation'], or truncation cannot be bootstrapped."
            )
        ended = jnp.logical_or(*flags).any()
        last_obs = select(ended, info.get("final_observation", obs), obs)
        return EnvStep(last_obs, (obs, state), reward, flags[0], flags[1], _worth_logging(info))

    @property
    def _raw_params(self) -> Any:
        params = self.packed_params.unpack()
        return self.params_class(**params) if self.params_class else params

    @property
    def _actions(self) -> Actions:
        if (declared := self._declared("action_space")) is None:
            raise InputError(f"env={self.name}: it must define action_space(params).")
        try:
            return read_actions(declared)
        except InputError as error:
            raise InputError(f"env={self.name}: {error}") from None

    def _declared(self, name: str) -> Any:
        """A space, from a method with or without parameters or from an attribute; or `None`."""
        with contextlib.suppress(NotImplementedError), self._naming_what_is_missing(hooks=False):
            declare = getattr(self.raw, name, None)
            if not callable(declare):
                return declare
            is_bare = inspect.ismethod(declare) and not inspect.signature(declare).parameters
            return declare() if is_bare else declare(self._raw_params)
        return None

    @contextlib.contextmanager
    def _naming_what_is_missing(self, *, hooks: bool = True) -> Iterator[None]:
        try:
            yield
        except NotImplementedError as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            if not hooks or frame.filename != _gymnax().environments.environment.__file__:
                raise
            name = {"is_terminated": "is_terminal or is_terminated"}.get(frame.name, frame.name)
            raise InputError(f"env={self.name}: it must define {name}.") from error
        except AttributeError as error:
            if type(error.obj) is not _gymnax().environments.environment.EnvParams:
                raise
            raise InputError(
                f"env={self.name}: it reads params.{error.name}, but has no default_params of its "
                "own. Pass the pair (env, params)."
            ) from error

    @property
    def _has_finite_horizon(self) -> bool:
        classes = [each for layer in gymnax_legacy.layers(self.raw) for each in type(layer).__mro__]
        built_in = [each.__name__ for each in classes if each.__module__.startswith("gymnax.")]
        return any(name in _FINITE_HORIZON for name in built_in)

    @property
    def _inherits_step(self) -> bool:
        base = vars(_gymnax().environments.environment.Environment)
        return all(
            inspect.getattr_static(self.raw, name, None) is base[name] for name in ("reset", "step")
        )


def _build(name: str, options: tuple[tuple[str, Any], ...]) -> Any:
    return _build_once(name, options, jax.config.values["jax_enable_x64"])


# Cached because gymnax envs compare by identity: a second instance would compile anew.
@functools.cache
def _build_once(name: str, options: tuple[tuple[str, Any], ...], _x64: bool) -> Any:
    """An env holds arrays as wide as they were when it was built."""
    gymnax = _gymnax()
    try:
        with jax.ensure_compile_time_eval():  # the cache outlives any trace around this call
            raw, params = gymnax.make(name, **dict(options))
        if options:  # a constructor takes sizes that only fail in use
            key = jax.random.key(0)
            action = raw.action_space(params).sample
            jax.eval_shape(lambda: raw.step(key, raw.reset(key, params)[1], action(key), params))
        return raw
    except (AssertionError, LookupError, TypeError, ValueError) as error:
        if not options:
            raise
        given = " ".join(f"env_params.{key}={value}" for key, value in options)
        raise InputError(f"{given}: {name} cannot be built with that ({error!r}).") from error


def _constructor_defaults(raw: Any) -> dict[str, Any]:
    arguments = inspect.signature(type(raw)).parameters.values()
    return {each.name: each.default for each in arguments if type(each.default) in (int, bool, str)}


def _worth_logging(info: Any) -> dict[str, Any]:
    return {name: value for name, value in (info or {}).items() if name not in _BOOKKEEPING}


def _mark_discrete(observed: PyTree[Space], declared: Any) -> PyTree[Space]:
    """Only single integers are categories. Stored policies read all other leaves as numbers."""

    def mark(path: tuple[Any, ...], space: Box) -> Space:
        entry = unpacked(declared)
        for step in path:
            entries = dict(enumerate(entry)) if isinstance(entry, tuple) else entry
            by_name = (
                {str(name): x for name, x in entries.items()} if isinstance(entries, dict) else {}
            )
            entry = by_name.get(jax.tree_util.keystr((step,), simple=True))
        is_integer = space.shape == () and space.dtype.kind in "iu"
        is_category = is_integer and kind_of(entry) == "Discrete" and getattr(entry, "n", 0)
        return read_observations(entry) if is_category else space

    return jax.tree.map_with_path(mark, observed, is_leaf=lambda node: isinstance(node, Box))


@functools.cache
def _gymnax() -> Any:
    """Imported on first use, because that is slow and starts JAX's back end."""
    # These take two seconds, and serve only the images of a few envs.
    with _deferred("seaborn"), _deferred("matplotlib.pyplot"):
        import gymnax

    return gymnax


@contextlib.contextmanager
def _deferred(name: str) -> Iterator[None]:
    """Within this block, `import name` gives a stand-in that imports the module on first use."""
    if name in sys.modules:
        yield
        return

    def withdraw() -> None:
        if sys.modules.get(name) is stand_in:
            del sys.modules[name]

    def forward(attribute: str) -> Any:
        if attribute.startswith("__"):  # the import system's own look-ups
            raise AttributeError(attribute)
        withdraw()
        return getattr(importlib.import_module(name), attribute)

    stand_in = sys.modules[name] = types.ModuleType(name)
    vars(stand_in)["__getattr__"] = forward
    try:
        yield
    finally:
        withdraw()
