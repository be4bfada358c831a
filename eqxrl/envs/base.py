"""The one env interface that agents see, and calls of it in dtypes that stay fixed."""

import abc
import dataclasses
import reprlib
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Self, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree, Shaped

from eqxrl.envs.spaces import ActionLayout, Space, zeros_of
from eqxrl.envs.teams import agent_axis, one_agents_space, shares_reward
from eqxrl.errors import InputError, match_name
from eqxrl.settings import declare_settings, defaults_of, plain, settings_of, show, without_brackets
from eqxrl.trees import cast_like, is_key, leaves_by_path, shape_mismatch

ParamValue: TypeAlias = PyTree[ArrayLike | str]
"""A number, a flag, text, or for a parameter that holds more, a tree of such."""

_OF_ONE_AGENT = " An env with a reward for each of several agents must declare num_agents."
_OF_A_TEAM = (
    " An episode ends for the whole team at once. To mark one agent as dead, add an entry named "
    "alive to the observation."
)


class EnvStep(NamedTuple):
    """What an env's `step` returns: the result of one action, before any reset.

    ```python
    eqxrl.EnvStep(obs, state, reward=-1.0, terminated=at_goal, truncated=time >= 200)
    ```

    Attributes:
        obs: The next observation. On an episode's last step, this is the final observation.
        state: The env's next state.
        reward: One number, or in a multi-agent env one for each agent.
        terminated: The episode reached a terminal state, so no value is bootstrapped.
        truncated: The episode was cut short, as by a time limit, so the value of `obs` is
            bootstrapped. If both flags are set, the step counts as terminated.
        info: An optional dict. At an episode's last step, each scalar in it is logged as the
            metric `info/NAME`.
        invalid: Optional. Set it if the simulator failed although `obs` and `reward` are finite.
            Like a step that gives NaN, the step then ends its episode and is not learned from.
    """

    obs: PyTree[ArrayLike]
    state: PyTree[ArrayLike]
    reward: Shaped[ArrayLike, "..."]
    terminated: Shaped[ArrayLike, "..."]
    truncated: Shaped[ArrayLike, "..."]
    info: PyTree = None
    invalid: Shaped[ArrayLike, "..."] | None = None


class AbstractEnv(eqx.Module):
    """The base class of envs written in JAX.

    Write a single env. eqxrl batches it and starts each new episode, so `step` must never reset.

    ```python
    class Guess(eqxrl.AbstractEnv):
        prize: float = 1.0
        action_space = eqxrl.Discrete(2)

        def reset(self, key):
            answer = jax.random.randint(key, (1,), 0, 2)
            return answer, answer  # the observation and the state

        def step(self, state, action, key):
            reward = self.prize * (action == state[0])
            return eqxrl.EnvStep(state, state, reward, terminated=True, truncated=False)
    ```

    The fields are the env's parameters. A `float` field is traced, so changing it needs no new
    compilation. `int`, `bool` and `str` fields are static. If a field holds another env, that
    env's parameters are named `FIELD.NAME`.

    For a multi-agent env, declare `num_agents`. Observations, actions and rewards then have a
    leading axis of agents. The spaces describe one agent, and `terminated` and `truncated` are
    single flags for the whole team. If every agent gets the same team reward, also set
    `shared_reward = True`, so that a return counts that reward once. `step` may then give a single
    number as the reward.

    Attributes:
        costly_reset: Set it to `True` if `reset` is slow although the state is small. `reset` then
            runs only when needed, as it always does for large states, and not ahead of time.
        stacked_frames: If the env stacks frames itself, set it to their number. They must be on
            the first axis of each image, oldest first. The replay buffer then stores each once.
    """

    costly_reset: ClassVar[bool] = False
    stacked_frames: ClassVar[int] = 1

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        declare_settings(cls)

    @property
    @abc.abstractmethod
    def action_space(self) -> PyTree[Space]:
        """A `Discrete`, `MultiDiscrete` or `Box`, or a dict or tuple of such spaces."""

    @abc.abstractmethod
    def reset(self, key: PRNGKeyArray) -> tuple[PyTree, PyTree]:
        """Start an episode, and return `(observation, state)`."""

    @abc.abstractmethod
    def step(self, state: PyTree, action: PyTree[Array], key: PRNGKeyArray) -> EnvStep:
        """Take one action, and return an `EnvStep`. Do not reset when the episode ends."""

    @property
    def observation_space(self) -> PyTree[Space]:
        """A space for each leaf of an observation: by default, unbounded boxes.

        Override it to mark a leaf as `Discrete`, which the default networks encode one-hot. Such
        a leaf must stay in its space, except in a terminal observation, which is never read.
        Before training or evaluating, eqxrl plays 64 random episodes and refuses the env if a
        value is outside. One that turns up later, or under `jit`, makes its step invalid.
        """
        obs, _ = jax.eval_shape(lambda: self.reset(jax.random.key(0)))
        return one_agents_space(self, obs)

    def restart(self, state: PyTree, fresh: tuple[PyTree, PyTree]) -> tuple[PyTree, PyTree]:
        """Return the next episode's `(observation, state)`, after one that ended in `state`.

        `fresh` is what `reset` returned, and is the default. Override this method to carry
        something over between episodes, such as a curriculum. After an invalid step `state`
        cannot be trusted, so `fresh` is used as it is.
        """
        return fresh

    def draw(self, state: PyTree) -> Shaped[ArrayLike, "height width 3"]:
        """An image of a state, as RGB from 0 to 255, for `render`. It runs outside `jit`."""
        raise InputError(f"env={self.name}: it cannot be drawn.")

    @property
    def name(self) -> str:
        """What reports call this env: by default its class's name, which a subclass may change."""
        return without_brackets(self._class_label())

    @property
    def params(self) -> dict[str, Any]:
        """The parameters, by name."""
        params = {name: getattr(self, name) for name in settings_of(self)}
        for field, env in self._inner_envs().items():
            params |= {f"{field}.{name}": value for name, value in env.params.items()}
        return params

    def with_params(self, **changes: ParamValue) -> Self:
        """A copy of the env with these parameters changed."""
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
        if not self._recorded_name.startswith("<"):
            return f"make_env({', '.join([repr(self.name), *changed])})"
        name, _, inner = self.name.removesuffix(")").partition("(")
        return f"{name}({', '.join(filter(None, [inner, *changed]))})"

    @property
    def _recorded_name(self) -> str:
        """Its name in files. That of an object is in angle brackets, so nothing looks it up."""
        if registered := getattr(self, "registered_name", None):
            return registered
        name, label = without_brackets(self.name), self._class_label()
        return label if name == without_brackets(label) else f"<{name}>"

    def _class_label(self) -> str:
        inner = ",".join(env._recorded_name for env in self._inner_envs().values())
        return f"<{type(self).__name__}{inner and f'({inner})'}>"

    @property
    def _action_layout(self) -> ActionLayout | None:
        """For an adapter: how the env inside takes actions. `step` takes them that way too."""
        return None

    def _shaped(self, reward: Float[Array, "..."], state: PyTree) -> Float[Array, "..."]:
        """For an adapter: what is learned from a step that led to `state`. Returns ignore it."""
        return reward

    def _default_params(self) -> dict[str, Any]:
        """What each parameter is unless it is given, where that is known."""
        defaults = defaults_of(self)
        for field, env in self._inner_envs().items():
            defaults |= {f"{field}.{name}": value for name, value in env._default_params().items()}
        return defaults

    def _inner_envs(self) -> dict[str, "AbstractEnv"]:
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return {name: value for name, value in values.items() if isinstance(value, AbstractEnv)}


def reset_env(env: AbstractEnv, key: PRNGKeyArray) -> tuple[PyTree[Array], PyTree[Array]]:
    """`env.reset`, widened: it often gives a Python 0 where `step` gives a float."""
    start = env.reset(key)
    if not isinstance(start, tuple) or len(start) != 2:
        raise InputError(f"env={env.name}: reset must return (observation, state).")
    start = jax.tree.map(jnp.asarray, tuple(start))
    while True:  # a widened velocity widens the position a step later
        widened = _widen(env, start, key)
        before, after = ([leaf.dtype for leaf in jax.tree.leaves(x)] for x in (start, widened))
        if before == after:
            return widened
        start = widened


def step_env(env: AbstractEnv, state: PyTree, action: PyTree[Array], key: PRNGKeyArray) -> Any:
    """`env.step` with a float32 reward and boolean flags, and of its `info` the scalars."""
    step = env.step(state, action, key)
    # gymnax's five values would otherwise pass, with their `info` read as a truncation.
    if (
        not isinstance(step, tuple)
        or len(step) not in (5, 6, 7)
        or isinstance(step[4], Mapping | None)
    ):
        raise InputError(
            f"env={env.name}: step must return EnvStep(obs, state, reward, terminated, truncated)."
        )
    step = EnvStep(*step)

    def scalar(name: str, dtype: Any) -> Shaped[Array, ""]:
        value = jnp.asarray(getattr(step, name), dtype)
        if value.size != 1:
            advice = ""
            if agent_axis(env):
                advice = _OF_A_TEAM
            elif name == "reward":
                advice = _OF_ONE_AGENT
            raise InputError(f"env={env.name}: its {name} has shape {value.shape}, not ().{advice}")
        return value.reshape(())

    def rewards() -> Float[Array, " agent"]:
        value, shape = jnp.asarray(step.reward, jnp.float32), agent_axis(env)
        if value.shape != shape and not (value.shape == () and shares_reward(env)):
            raise InputError(
                f"env={env.name}: its reward has shape {value.shape}, and num_agents={shape[0]} "
                f"needs {shape}. If the team has one reward, set shared_reward = True."
            )
        return jnp.broadcast_to(value, shape)

    return step._replace(
        reward=rewards() if agent_axis(env) else scalar("reward", jnp.float32),
        terminated=scalar("terminated", bool),
        truncated=scalar("truncated", bool),
        invalid=None if step.invalid is None else scalar("invalid", bool),
        info={
            name: jnp.asarray(value, jnp.float32)
            for name, value in leaves_by_path(step.info).items()
            if eqx.is_array_like(value) and not is_key(value) and not jnp.shape(value)
        },
    )


def zero_action(env: AbstractEnv) -> PyTree[Array]:
    """An action of the right shapes, for tracing."""
    zeros, axis = zeros_of(env.action_space), agent_axis(env)
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (*axis, *x.shape)), zeros)


def _widen(env: AbstractEnv, start: tuple[PyTree, PyTree], key: PRNGKeyArray) -> Any:
    """`start` in dtypes that also hold what the first step gives."""
    step = jax.eval_shape(lambda: step_env(env, start[1], zero_action(env), key))
    first, later = {"obs": start[0], "state": start[1]}, {"obs": step.obs, "state": step.state}
    mismatch = shape_mismatch(leaves_by_path(later), leaves_by_path(first))
    if not mismatch and jax.tree.structure(later) != jax.tree.structure(first):
        mismatch = f"it gives {jax.tree.structure(later)}, not {jax.tree.structure(first)}"
    if mismatch:
        raise InputError(f"env={env.name}: step must match reset, but {mismatch}.")
    return cast_like(start, jax.tree.map(jnp.result_type, start, step[:2]))
