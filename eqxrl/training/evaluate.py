"""Score a policy."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from eqxrl.envs.interface import AbstractEnv
from eqxrl.envs.registry import make_env
from eqxrl.envs.spaces import describe_space
from eqxrl.envs.stepping import reset_env, step_env
from eqxrl.errors import InputError
from eqxrl.policy import Policy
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
    if not isinstance(policy, Policy):
        raise InputError(f"policy={show(policy)}: must be an eqxrl.Policy, such as result.policy.")
    check_key(key)
    env, options = make_env(env), EvaluationOptions(episodes=episodes, max_steps=max_steps)
    policy.check_observation(env.observation_space)
    # Bounds are leaves: an env with other bounds than in training is a fair test.
    if jax.tree.structure(policy.action_space) != jax.tree.structure(env.action_space):
        raise InputError(
            f"env={env.name}: its actions are {describe_space(env.action_space)}, and the "
            f"policy's are {describe_space(policy.action_space)}."
        )
    return _evaluate(policy, env, key, options.episodes, greedy, options.max_steps)


@functools.partial(jax.jit, static_argnames=("episodes", "greedy", "max_steps"))
def _evaluate(
    policy: Policy, env: AbstractEnv, key: PRNGKeyArray, episodes: int, greedy: bool, max_steps: int
) -> Float[Array, " episode"]:
    def play_episode(key: PRNGKeyArray) -> Float[Array, ""]:
        reset_key, play_key = jax.random.split(key)

        def play(carry: Any) -> Any:
            time, (obs, state), total, _ = carry
            action_key, step_key = jax.random.split(jax.random.fold_in(play_key, time))
            action, _ = policy(obs, key=None if greedy else action_key)
            step = step_env(env, state, action, step_key)
            ended = step.terminated | step.truncated | (time + 1 >= max_steps)
            now = cast_like((step.obs, step.state), (obs, state))
            return time + 1, now, total + step.reward, ended

        start = (0, reset_env(env, reset_key), jnp.float32(0), jnp.bool(False))
        return jax.lax.while_loop(lambda carry: ~carry[3], play, start)[2]

    return jax.vmap(play_episode)(jax.random.split(key, episodes))
