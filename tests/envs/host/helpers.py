"""Step Python envs with given actions."""

import jax
import numpy as np

import eqxrl
from eqxrl.blocks import EnvBatch, close_envs
from tests.helpers import KEY
from tests.python_envs import Clock


@jax.jit
def play(env, actions, key=KEY):
    """The transitions and episodes of these `[step, env]` actions."""

    def step(envs, inputs):
        envs, *outputs = envs.step(env, *inputs)
        return envs, outputs

    envs = EnvBatch.reset(env, key, actions.shape[1])
    envs, outputs = jax.lax.scan(
        step, envs, (actions, envs.draw_randomness(env, key, len(actions)))
    )
    close_envs(envs)
    return outputs


reset = jax.jit(EnvBatch.reset, static_argnums=2)


@jax.jit
def step_once(env, envs, action):
    return envs.step(env, action, envs.draw_randomness(env, KEY, 1)[0])


def play_one_game(env, actions):
    """Step by step: compiled as tests are, a scan would copy all of its pictures at each."""
    envs, outputs = reset(env, KEY, 1), []
    for action in actions:
        envs, *step = step_once(env, envs, action)
        outputs.append(step)
    close_envs(envs)
    return jax.tree.map(lambda *steps: np.concatenate(steps), *outputs)


CLOCK = eqxrl.make_env(Clock, info_keys=["stats/time", "won"])


def by_env(*actions):
    return np.array(actions, np.int32).T
