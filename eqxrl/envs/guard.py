"""Find the steps in which an env gives NaN or infinity, and make them harmless."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, PRNGKeyArray, PyTree, Shaped

from eqxrl.envs.base import AbstractEnv, step_env
from eqxrl.envs.spaces import Box, is_category, spaces_by_path
from eqxrl.trees import all_finite

LARGEST = 1e15
"""A simulator that blows up passes this before it overflows. Sums of such squares fit a float32."""

_ALSO = f"Numbers beyond {LARGEST:g} count too, and so do categories outside a Discrete space."
_KEEP_VALUES = ("broadcast_in_dim", "convert_element_type", "reshape", "stop_gradient", "transpose")


def is_sound(tree: PyTree) -> Bool[Array, ""]:
    """Whether no leaf holds NaN, infinity, or a float so large that it counts as infinite."""
    return all_finite(tree, at_most=LARGEST)


def stray_categories(env: AbstractEnv, obs: PyTree[Array]) -> dict[str, Bool[Array, ""]]:
    """For each discrete leaf of one observation, whether it lies outside its space."""
    spaces = jax.eval_shape(lambda: env.observation_space)  # so that no bound enters the program
    leaves = zip(spaces_by_path(spaces).items(), jax.tree.leaves(obs), strict=False)
    return {
        path: ~jnp.all(is_category(space, jnp.asarray(leaf)))
        for (path, space), leaf in leaves
        if not isinstance(space, Box)
    }


def or_stray(env: AbstractEnv, obs: PyTree[Array], bad: Bool[Array, ""]) -> Bool[Array, ""]:
    """`bad`, or a category is outside its space. An env that observes none pays nothing."""
    return functools.reduce(jnp.logical_or, stray_categories(env, obs).values(), bad)


def guarded_step(
    env: AbstractEnv, state: PyTree, action: Shaped[Array, "..."], key: PRNGKeyArray
) -> Any:
    """`step_env`, where a step whose observation or reward is not sound is `invalid`.

    So is one that gives a category outside its space, unless it is terminal and so goes unread.
    It is then a truncation, with zeros for its reward and for the floats of its observation.
    An action that is not finite is no fault of the env's. Its NaN goes on, so that a diverged seed
    shows as one.
    """
    return guarded_step_in_rollout(env, state, action, key, bad_start=False)[0]


def guarded_step_in_rollout(
    env: AbstractEnv,
    state: PyTree,
    action: Shaped[Array, "..."],
    key: PRNGKeyArray,
    bad_start: Bool[ArrayLike, ""],
) -> tuple[Any, Bool[Array, ""] | None]:
    """`guarded_step`, which is also invalid from a `bad_start`.

    For an env that has reset itself, it tells besides whether the start in its state is sound.
    """
    step, pick_doubtful = call_with_doubts(lambda *x: step_env(env, *x), state, action, key)
    # By way of the reward, so that no later kernel reads the flag, which would cost a copy.
    step = step._replace(reward=jnp.where(bad_start, jnp.nan, step.reward))
    # Without the barrier, XLA repeats the step in each of the kernels that read from it.
    step = jax.lax.optimization_barrier(step)
    if (held := _held_start(env, step)) is None:
        obs_is_sound, held_is_sound = is_sound(pick_doubtful(step.obs)), None
    else:  # stacked, so that one kernel checks both
        both = jax.tree.map(lambda *x: jnp.stack(x), step.obs, held)
        obs_is_sound, held_is_sound = jax.vmap(is_sound)(both)
    invalid = ~(obs_is_sound & is_sound(step.reward))
    if step.invalid is not None:
        invalid |= step.invalid
    for stray in stray_categories(env, step.obs).values():
        invalid |= stray & ~step.terminated
    invalid &= all_finite(action)

    def finite(leaf: Array) -> Array:
        return jnp.where(invalid, 0, leaf) if jnp.issubdtype(leaf.dtype, jnp.inexact) else leaf

    step = step._replace(
        obs=jax.tree.map(finite, step.obs),
        reward=finite(step.reward),
        terminated=step.terminated & ~invalid,
        truncated=step.truncated | invalid,
        invalid=invalid,
    )
    return step, held_is_sound


def _held_start(env: AbstractEnv, step: Any) -> PyTree[Array] | None:
    """The observation that `restart` gives, if it takes it straight from the state."""
    obs, _ = env.restart(step.state, jax.tree.map(jnp.copy, (step.obs, step.state)))
    in_state, leaves = set(map(id, jax.tree.leaves(step.state))), jax.tree.leaves(obs)
    return obs if leaves and in_state.issuperset(map(id, leaves)) else None


def call_with_doubts(
    function: Callable[..., Any], *inputs: Any
) -> tuple[Any, Callable[[PyTree], list[Array]]]:
    """`function(*inputs)`, and what picks the leaves that could be NaN from its first output.

    A picture that is cast from integers cannot, and would be costly to check.
    """
    jitted = jax.jit(function)  # so that reading the program costs no second trace
    program, outputs = jitted.trace(*inputs).jaxpr.jaxpr, jitted(*inputs)
    variables = program.outvars[: len(jax.tree.leaves(outputs[0]))]
    doubts = [not _is_whole(program, variable) for variable in variables]
    return outputs, lambda obs: list(itertools.compress(jax.tree.leaves(obs), doubts))


def _is_whole(program: Any, variable: Any) -> bool:
    """Whether a variable of a traced program can be seen to hold only integers."""
    if not jnp.issubdtype(variable.aval.dtype, jnp.inexact):
        return True
    if variable.aval.dtype == jnp.float16:  # which an integer may overflow
        return False
    for equation in program.eqns:
        places = [at for at, each in enumerate(equation.outvars) if each is variable]
        if places and equation.primitive.name in _KEEP_VALUES:
            return _is_whole(program, equation.invars[0])
        if places and equation.primitive.name == "jit":
            inner = equation.params["jaxpr"].jaxpr
            return _is_whole(inner, inner.outvars[places[0]])
    return False


def is_hopeless(invalid: Shaped[ArrayLike, "..."], steps: Any) -> Any:
    """Whether most steps were invalid. What was learned from the rest is then no result."""
    return invalid > steps / 2


def describe_invalid(env: str, invalid: float, steps: float) -> str:
    found = f"env={env} gave NaN or infinity in {invalid:,.0f} of {steps:,.0f} steps"
    if is_hopeless(invalid, steps):
        return f"{found}, which leaves too little to go on. {_ALSO} eqxrl.check_env may tell why."
    return f"{found}. Each such invalid step ended its episode, and was left out. {_ALSO}"
