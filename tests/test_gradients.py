"""`jax.grad` passes through whole runs, and agrees with finite differences."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import eqxrl
from eqxrl import blocks
from tests.helpers import KEY, SMALL_AGENTS

ON_POLICY = {"total_timesteps": 96, "num_envs": 4, "num_steps": 8, "num_minibatches": 2}
OFF_POLICY = {"total_timesteps": 100, "num_envs": 2, "learning_starts": 20, "batch_size": 8}


class Drift(eqxrl.AbstractEnv):
    """A point that actions push about, smoothly. Its second number is always 0."""

    pull: float = 0.5
    continuous: bool = False

    @property
    def action_space(self):
        return eqxrl.Box(-9, 9, ()) if self.continuous else eqxrl.Discrete(2)

    def reset(self, key):
        place = jax.random.normal(key)
        return jnp.array([place, 0]), (place, 0)

    def step(self, state, action, key):
        place, time = self.pull * state[0] + 0.1 * action, state[1] + 1
        return eqxrl.EnvStep(jnp.array([place, 0]), (place, time), jnp.cos(place), False, time > 4)


def is_learner(node):
    return isinstance(node, blocks.Learner)


@pytest.mark.parametrize("name", SMALL_AGENTS)
def test_the_gradient_of_what_was_learned_is_right(name):
    """The weights on the second input never get a gradient, so Adam takes the root of 0."""
    make = SMALL_AGENTS[name]
    settings = dict(OFF_POLICY if "buffer_size" in make.keywords else ON_POLICY)
    settings |= {"max_grad_norm": np.inf, "hidden_sizes": (4,), "activation": "tanh", "lr": 0.01}
    if make.func is eqxrl.PPO:  # its first steps are too like signs for differences to follow
        settings["optimizer"] = lambda lr: optax.adam(lr, eps=0.01)
        settings |= {"clip_eps": 10, "update_epochs": 1}  # a clip has a kink
    if make.func is eqxrl.TD3:
        settings["policy_delay"] = 2
    agent = make(Drift(continuous=name in ("ppo", "sac", "td3")), **settings)
    floats, rest = eqx.partition(agent, lambda leaf: jnp.result_type(leaf).kind == "f")
    floats = jax.tree.map(jnp.float32, floats)

    def learned(floats):
        result = eqxrl.train(eqx.combine(floats, rest), KEY)
        learners = filter(is_learner, jax.tree.leaves(result.state, is_learner))
        weights = jax.tree.leaves([learner.weights() for learner in learners])
        return sum(jnp.sin(each).sum() for each in weights) + result.metrics["episode_return"][-1]

    value_and_grad = jax.jit(jax.value_and_grad(learned))
    _, grads = value_and_grad(floats)
    assert np.isfinite(jax.tree.leaves(grads)).all()
    for setting in (lambda x: x.lr, lambda x: x.gamma, lambda x: x.env.pull):
        step = 0.003 * setting(floats)
        above, below = (
            value_and_grad(eqx.tree_at(setting, floats, setting(floats) + each))[0]
            for each in (step, -step)
        )
        assert abs(above - below) > 1e-5
        np.testing.assert_allclose(setting(grads) * 2 * step, above - below, 0.02, atol=2e-6)


def test_roots_of_zero_have_a_slope_of_zero():
    assert list(jax.vmap(jax.grad(blocks.safe_sqrt))(jnp.array([0.0, 4.0]))) == [0, 0.25]

    def moved(scale):
        learner = blocks.Learner.init(jnp.ones(2), optax.adamw)
        learner, metrics = learner.update(lambda x: (scale * 0 * x.sum(), {}), scale, 1.0)
        return learner.weights().sum() + metrics["grad_norm"]

    assert jax.grad(moved)(0.5) == pytest.approx(-2e-4)  # the weight decay alone
