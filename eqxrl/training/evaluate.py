"""Score a policy."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from eqxrl.envs.interface import AbstractEnv
from eqxrl.envs.registry import make_env
from eqxrl.envs.spaces import Box, describe_space, spaces_by_path
from eqxrl.envs.stepping import reset_env, step_env
from eqxrl.errors import InputError
from eqxrl.policy import Policy, check_observation
from eqxrl.settings import show
from eqxrl.training.options import EvaluationOptions
from eqxrl.training.train import check_key
from eqxrl.trees import cast_like


def evaluate(
    policy: Policy,
    env: Any,
    key: PRNGKeyArray,
    episodes: int = 128,
    *,
    greedy: bool = True,
    max_steps: int = 100_000,
) -> Float[Array, " episode"]:
    """The raw return of each of `episodes` whole episodes. Pure, like `train`.

    Args:
        policy: One policy. `jax.vmap` this function over a batch of them.
        env: Anything that `make_env` takes.
        key: The source of the episodes' randomness.
        episodes: How many to play, each in an env of its own, so that none is favoured.
        greedy: Take the best action; otherwise explore as in training.
        max_steps: Cut off an episode that has not ended by then.
    """
    env, options = checked_env(policy, env, key), EvaluationOptions(episodes, max_steps)
    return _evaluate(policy, env, key, options.episodes, greedy, options.max_steps)


def checked_env(policy: Policy, env: Any, key: PRNGKeyArray) -> AbstractEnv:
    """The env, once it is known that the policy can play it."""
    if not isinstance(policy, Policy):
        raise InputError(f"policy={show(policy)}: must be an eqxrl.Policy, such as result.policy.")
    check_key(key)
    env = make_env(env)
    check_observation(policy, env.observation_space)
    pairs = [("actions", env.action_space, policy.action_space)] + [
        ("observations", space, spaces_by_path(policy.observation_space)[path])
        for path, space in spaces_by_path(env.observation_space).items()
    ]
    for name, found, trained in pairs:
        # A box may have other bounds than in training: that is a fair test.
        boxes = isinstance(found, Box) and isinstance(trained, Box)
        if not (found.shape == trained.shape if boxes else found == trained):
            found, trained = (describe_space(space, bounds=False) for space in (found, trained))
            raise InputError(
                f"env={env.name}: its {name} are {found}, and the policy's are {trained}."
            )
    return env


class Playing(NamedTuple):
    """An episode on its way."""

    time: Int[Array, ""]
    obs: PyTree[Array]
    state: PyTree[Array]
    memory: PyTree[Array]
    total: Float[Array, ""]
    ended: Bool[Array, ""]

    @staticmethod
    def start(policy: Policy, env: AbstractEnv, key: PRNGKeyArray) -> "Playing":
        obs, state = reset_env(env, key)
        memory = policy.initial_memory()
        return Playing(jnp.int32(0), obs, state, memory, jnp.float32(0), jnp.bool(False))


def play_step(
    policy: Policy, env: AbstractEnv, now: Playing, key: PRNGKeyArray, greedy: bool
) -> Playing:
    action_key, step_key = jax.random.split(jax.random.fold_in(key, now.time))
    action, memory = policy(now.obs, now.memory, key=None if greedy else action_key)
    if isinstance(space := env.action_space, Box):
        action = jnp.clip(action, space.low, space.high)
    step = step_env(env, now.state, action, step_key)
    total, ended = now.total + step.reward, step.terminated | step.truncated
    return cast_like(Playing(now.time + 1, step.obs, step.state, memory, total, ended), now)


@functools.partial(jax.jit, static_argnames=("episodes", "greedy", "max_steps"))
def _evaluate(
    policy: Policy, env: AbstractEnv, key: PRNGKeyArray, episodes: int, greedy: bool, max_steps: int
) -> Float[Array, " episode"]:
    def play_episode(key: PRNGKeyArray) -> Float[Array, ""]:
        reset_key, play_key = jax.random.split(key)
        return jax.lax.while_loop(
            lambda now: ~now.ended & (now.time < max_steps),
            lambda now: play_step(policy, env, now, play_key, greedy),
            Playing.start(policy, env, reset_key),
        ).total

    return jax.vmap(play_episode)(jax.random.split(key, episodes))
