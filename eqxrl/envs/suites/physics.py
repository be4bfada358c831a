"""What Brax and MuJoCo Playground share, which is most of their interface.

Their training wrappers replay one cached start and lose the final observation, so the raw env is
used, and its steps are counted here.

Their `randomization_fn` is called for each episode. It is `fn(model, rng)` with a key per env, and
gives a model whose randomised fields have an env axis, with the `in_axes` that say which those are.
"""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree, UInt32

from eqxrl._compat import batch_of_models, playground_config
from eqxrl.envs.base import EnvStep
from eqxrl.envs.spaces import Box
from eqxrl.envs.suites.base import AbstractSuiteEnv, Held, Options, RawKey, buried_wrapper
from eqxrl.errors import InputError, match_name
from eqxrl.settings import parse_value, show
from eqxrl.trees import cast_like, inputs_read, leaves_by_path

# A GPU multiplies in TF32 by default, whose three digits are too few for a constraint solver.
_PRECISION = "highest"
TIMING = {"episode_length": 1000, "action_repeat": 1}
_RANDOMIZING_WRAPPERS = ("DomainRandomizationVmapWrapper", "BraxDomainRandomizationVmapWrapper")
_TRAINING_WRAPPERS = (
    *("AutoResetWrapper", "BraxAutoResetWrapper", "EpisodeWrapper", "VmapWrapper"),
    *_RANDOMIZING_WRAPPERS,
)
_RANDOMIZATION = "domain_randomization"
# An episode's model is lent to the env object while that is traced, and threads share the object.
_TRACING = threading.RLock()


Randomizer = Callable[..., tuple[Any, Any]]
Fields = dict[str, Array]


class _State(NamedTuple):
    raw: Any
    steps: Int[Array, ""]
    totals: dict[str, Float[Array, "..."]]
    """The env's metrics, summed over the episode as the suites' own trainers report them."""
    drawn: Fields | None = None


class AbstractPhysicsEnv(AbstractSuiteEnv):
    """An env of either suite, with its time limit, action repeat and domain randomisation.

    Attributes:
        model_attribute: Where the suite's env keeps its model.
        randomizer: A `randomization_fn`, or `True` for the one that the suite has for this env.
    """

    model_attribute: ClassVar[str]

    randomizer: Randomizer | bool = eqx.field(static=True, default=False)

    @classmethod
    def from_object(cls, raw: Any) -> Self:
        layers = [raw]
        while "env" in vars(layers[-1]):
            layers.append(layers[-1].env)
        training = [layer for layer in layers if type(layer).__name__ in _TRAINING_WRAPPERS]
        if training != layers[: len(training)]:
            raise buried_wrapper(raw, training[-1])
        sources = [TIMING, playground_config(raw), *map(vars, training)]
        timing = {x: each[x] for each in sources for x in TIMING if x in each}
        env = cls(Held(layers[len(training)]), tuple(timing.items()))
        for layer in training:
            if type(layer).__name__ in _RANDOMIZING_WRAPPERS:
                randomizer = OneOfBatch(*batch_of_models(layer, cls.model_attribute))
                env = dataclasses.replace(env, randomizer=randomizer)
        return env

    @property
    def params(self) -> Options:
        # Listed only where it is on, so that runs from before it existed are on the same task.
        return super().params | ({_RANDOMIZATION: self.randomizer} if self.randomizer else {})

    def _default_params(self) -> Options:
        return super()._default_params() | {_RANDOMIZATION: False}

    def with_params(self, **changes: Any) -> Self:
        known = [*dict(self.options), _RANDOMIZATION]
        changes = {match_name("env parameter", name, known): changes[name] for name in changes}
        given = changes.pop(_RANDOMIZATION, self.randomizer)
        allowed = bool | Callable[..., Any] | None
        randomizer = parse_value(f"env_params.{_RANDOMIZATION}", given, allowed) or False
        env = super().with_params(**changes) if changes else self
        env = dataclasses.replace(env, randomizer=randomizer)
        if randomizer:
            env._check_randomizer()
        if callable(randomizer) and randomizer is not self.randomizer:
            env._check_its_effect()
        return env

    def _own_randomizer(self) -> Randomizer | None:
        return None

    @property
    def _randomization_fn(self) -> Any:
        return self._own_randomizer() if self.randomizer is True else self.randomizer

    def _check_randomizer(self) -> None:
        given = f"env_params.{_RANDOMIZATION}={show(self.randomizer)}"
        if self._randomization_fn is None:
            raise InputError(
                f"{given}: {self.name} has no randomiser of its own. In Python, pass yours as "
                f"make_env(env, {_RANDOMIZATION}=fn)."
            )
        try:
            _ = self.observation_space
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise InputError(
                f"{given}: must be a function fn(model, rng) that takes a batch of keys, and gives "
                f"a batch of models and its in_axes. On {self.name} it led to {error!r}."
            ) from error

    def _check_its_effect(self) -> None:
        randomizer = self._randomization_fn
        given, key = f"env_params.{_RANDOMIZATION}={show(randomizer)}", jnp.zeros(2, jnp.uint32)
        draw = functools.partial(_draw_fields, randomizer, self._model)
        if not any(inputs_read(draw, key)):
            raise InputError(
                f"{given}: must draw from rng, since it is called with one key for each episode."
            )

        def play(drawn: Fields) -> Any:
            with self._simulating(drawn):
                return self.raw.step(self.raw.reset(key), jnp.zeros(self.raw.action_size))

        drawn = jax.eval_shape(draw, key)
        reads = dict(zip(sorted(drawn), inputs_read(play, drawn), strict=True))
        if unread := ", ".join(name for name in reads if not reads[name]):
            raise InputError(
                f"{given}: {self.name} never reads {unread} on this back end, so varying that "
                "would have no effect."
            )

    @property
    def _model(self) -> Any:
        with _TRACING:
            return getattr(self.raw.unwrapped, self.model_attribute)

    @contextlib.contextmanager
    def _simulating(self, drawn: Fields | None) -> Iterator[None]:
        with _TRACING, jax.default_matmul_precision(_PRECISION), contextlib.ExitStack() as stack:
            if drawn is not None:
                # No copy of the env would do: its attributes may be methods of the original.
                place = (self.raw.unwrapped, self.model_attribute)
                stack.callback(setattr, *place, self._model)
                setattr(*place, _with_fields(self._randomization_fn, self._model, drawn))
            yield

    def _stored(self, raw: Any) -> Any:
        """The suite's state as it is kept between steps."""
        return raw

    def _restored(self, stored: Any) -> Any:
        return stored

    @property
    def action_space(self) -> Box:
        # Not the actuators' range: an env that has another one rescales from this.
        return Box(-1, 1, (self.raw.action_size,))

    def _reset(self, key: RawKey) -> tuple[PyTree, _State]:
        drawn = None
        if self.randomizer:
            key, model_key = jax.random.split(key)
            drawn = _draw_fields(self._randomization_fn, self._model, model_key)
        with self._simulating(drawn):
            raw = self._stored(self.raw.reset(key))
        totals = {name: jnp.zeros(jnp.shape(x), jnp.float32) for name, x in raw.metrics.items()}
        return raw.obs, _State(raw, jnp.int32(0), totals, drawn)

    def _step(self, state: _State, action: Float[Array, " action"], key: RawKey) -> EnvStep:
        def once(raw: Any, _: None) -> tuple[Any, Array]:
            # These envs write into the dicts of the state that they are given.
            stepped = self.raw.step(self._restored(jax.tree.map(lambda x: x, raw)), action)
            raw = cast_like(self._stored(stepped), raw)
            return raw, raw.reward

        repeat = self.params["action_repeat"]
        with self._simulating(state.drawn):
            raw, rewards = jax.lax.scan(once, state.raw, length=repeat)
        totals = {name: total + raw.metrics[name] for name, total in state.totals.items()}
        state = _State(raw, state.steps + repeat, totals, state.drawn)
        truncated = state.steps >= self.params["episode_length"]
        return EnvStep(raw.obs, state, rewards.sum(), raw.done > 0, truncated, totals)


@dataclasses.dataclass(frozen=True, eq=False)
class OneOfBatch:
    """The randomiser of an env in the suite's own wrapper, which keeps only a batch of models."""

    models: Any
    in_axes: Any

    def __call__(self, model: Any, rng: UInt32[Array, "1 word"]) -> tuple[Any, Any]:
        leaves = leaves_by_path(self.models)
        for path, axis in _axes(self.models, self.in_axes).items():
            chosen = jax.random.randint(rng[0], (1,), 0, leaves[path].shape[axis])
            leaves[path] = jnp.take(leaves[path], chosen, axis)
        return jax.tree.unflatten(jax.tree.structure(self.models), leaves.values()), self.in_axes


def _draw_fields(randomizer: Randomizer, model: Any, key: RawKey) -> Fields:
    """The fields that vary, for one episode. The rest of a model is too large to keep per env."""
    models, in_axes = randomizer(model, rng=key[None])
    leaves = leaves_by_path(models)
    return {path: jnp.squeeze(leaves[path], axis) for path, axis in _axes(models, in_axes).items()}


def _with_fields(randomizer: Randomizer, model: Any, fields: Fields) -> Any:
    """An episode's model. The call only gives what it changes for all envs: its draws go unused."""
    models, _ = randomizer(model, rng=jax.random.key_data(jax.random.key(0))[None])
    leaves = leaves_by_path(models) | fields
    return jax.tree.unflatten(jax.tree.structure(models), leaves.values())


def _axes(models: Any, in_axes: Any) -> dict[str, int]:
    return leaves_by_path(jax.tree.broadcast(in_axes, models, is_leaf=lambda axis: axis is None))
