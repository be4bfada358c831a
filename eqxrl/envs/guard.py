"""Find the steps in which an env gives NaN or infinity, and make them harmless.

Such a step is `invalid`. It ends its episode as a truncation, and agents learn nothing from it.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, PRNGKeyArray, PyTree, Shaped

from eqxrl.envs.base import AbstractEnv, step_env
from eqxrl.envs.spaces import Box, is_category, spaces_by_path
from eqxrl.settings import without_brackets
from eqxrl.trees import all_finite

LARGEST = 1e15
"""A simulator that blows up passes this before it overflows. Sums of such squares fit a float32."""

_KEEP_VALUES = ("broadcast_in_dim", "convert_element_type", "reshape", "stop_gradient", "transpose")


def guarded_step(env: AbstractEnv, state: PyTree, action: PyTree[Array], key: PRNGKeyArray) -> Any:
    """`step_env`, where an invalid step is a truncation, with zeros for its floats."""
    return guarded_step_in_rollout(env, state, action, key, bad_start=False)[0]


def guarded_step_in_rollout(
    env: AbstractEnv,
    state: PyTree,
    action: PyTree[Array],
    key: PRNGKeyArray,
    bad_start: Bool[ArrayLike, ""],
) -> tuple[Any, Bool[Array, ""] | None]:
    """`guarded_step`, which is also invalid if it follows a reset that was not finite.

    Returns:
        The step, and for an env that resets itself whether the next episode's first observation is
        finite. For any other env, `None`.
    """
    # Step. A bad start spoils the reward, since a later kernel would need a copy of the flag.
    step, float_leaves = call_tracking_floats(lambda *x: step_env(env, *x), state, action, key)
    step = step._replace(reward=jnp.where(bad_start, jnp.nan, step.reward))
    step = jax.lax.optimization_barrier(step)  # or XLA repeats the step in each kernel below

    # Check the observation.
    if (reset_obs := _reset_obs_in_state(env, step)) is None:
        obs_is_finite, reset_is_finite = is_finite(float_leaves(step.obs)), None
    else:  # stacked, so that one kernel checks both
        both = jax.tree.map(lambda *x: jnp.stack(x), step.obs, reset_obs)
        obs_is_finite, reset_is_finite = jax.vmap(is_finite)(both)

    # Decide whether the step is invalid.
    invalid = ~(obs_is_finite & is_finite(step.reward))
    if step.invalid is not None:
        invalid |= step.invalid
    for outside in outside_space(env, step.obs).values():
        invalid |= outside & ~step.terminated  # nothing reads a terminal observation
    invalid &= all_finite(action)  # the agent's own NaN is passed on, to show that it diverged

    # Make it harmless.
    def zeroed(leaf: Array) -> Array:
        return jnp.where(invalid, 0, leaf) if jnp.issubdtype(leaf.dtype, jnp.inexact) else leaf

    step = step._replace(
        obs=jax.tree.map(zeroed, step.obs),
        reward=zeroed(step.reward),
        terminated=step.terminated & ~invalid,
        truncated=step.truncated | invalid,
        invalid=invalid,
    )
    return step, reset_is_finite


def is_finite(tree: PyTree) -> Bool[Array, ""]:
    """Whether no leaf holds NaN, infinity, or a float so large that it counts as infinite."""
    return all_finite(tree, at_most=LARGEST)


def outside_space(env: AbstractEnv, obs: PyTree[Array]) -> dict[str, Bool[Array, ""]]:
    """For each discrete leaf of one observation, whether it lies outside its space."""
    spaces = jax.eval_shape(lambda: env.observation_space)  # so that no bound enters the program
    leaves = zip(spaces_by_path(spaces).items(), jax.tree.leaves(obs), strict=False)
    return {
        path: ~jnp.all(is_category(space, jnp.asarray(leaf)))
        for (path, space), leaf in leaves
        if not isinstance(space, Box)
    }


def or_outside_space(env: AbstractEnv, obs: PyTree[Array], bad: Bool[Array, ""]) -> Bool[Array, ""]:
    """`bad`, or a discrete leaf is outside its space. An env that observes none pays nothing."""
    return functools.reduce(jnp.logical_or, outside_space(env, obs).values(), bad)


def too_many_invalid(invalid: Shaped[ArrayLike, "..."], steps: Any) -> Any:
    """Whether most steps were invalid. What was learned from the rest is then no result."""
    return invalid > steps / 2


def describe_invalid(env: str, invalid: float, steps: float) -> str:
    found = (
        f"env={without_brackets(env)} gave NaN or infinity in {invalid:,.0f} of {steps:,.0f} steps"
    )
    also = f"Numbers beyond {LARGEST:g} count too, and so do categories outside a Discrete space."
    if too_many_invalid(invalid, steps):
        return (
            f"{found}, so too few steps are valid. {also} To find the cause, run eqxrl.check_env."
        )
    return f"{found}. Each such invalid step ended its episode, and was left out. {also}"


# The rest only makes the checks cheaper.


def call_tracking_floats(
    function: Callable[..., Any], *inputs: Any
) -> tuple[Any, Callable[[PyTree], list[Array]]]:
    """`function(*inputs)`, and what picks the leaves that could be NaN from its first output.

    An image that is cast from integers cannot be, and would be costly to check.
    """
    jitted = jax.jit(function)  # so that reading the jaxpr costs no second trace
    jaxpr, outputs = jitted.trace(*inputs).jaxpr.jaxpr, jitted(*inputs)
    variables = jaxpr.outvars[: len(jax.tree.leaves(outputs[0]))]
    could_be_nan = [not _holds_integers(jaxpr, variable) for variable in variables]
    return outputs, lambda obs: list(itertools.compress(jax.tree.leaves(obs), could_be_nan))


def _holds_integers(jaxpr: Any, variable: Any) -> bool:
    """Whether a variable is an integer, or only a cast or a reshape of one."""
    if not jnp.issubdtype(variable.aval.dtype, jnp.inexact):
        return True
    if variable.aval.dtype == jnp.float16:  # which an integer may overflow
        return False
    for equation in jaxpr.eqns:
        places = [at for at, each in enumerate(equation.outvars) if each is variable]
        if places and equation.primitive.name in _KEEP_VALUES:
            return _holds_integers(jaxpr, equation.invars[0])
        if places and equation.primitive.name == "jit":
            inner = equation.params["jaxpr"].jaxpr
            return _holds_integers(inner, inner.outvars[places[0]])
    return False


def _reset_obs_in_state(env: AbstractEnv, step: Any) -> PyTree[Array] | None:
    """The observation that `restart` gives, if it takes it straight from the state."""
    obs, _ = env.restart(step.state, jax.tree.map(jnp.copy, (step.obs, step.state)))
    in_state, leaves = set(map(id, jax.tree.leaves(step.state))), jax.tree.leaves(obs)
    return obs if leaves and in_state.issuperset(map(id, leaves)) else None
