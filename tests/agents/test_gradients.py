"""`jax.grad` passes through whole runs, and agrees with finite differences."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import eqxrl
from eqxrl import blocks
from tests.helpers import KEY, MORE_AGENTS, SMALL_AGENTS, exhaustive, slow_except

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


def renormed(*spaces, key):
    """With corrections from the second update on, where the default ones warm up for long."""

    def is_renorm(node):
        return isinstance(node, eqxrl.nn.BatchRenorm)

    def warm(node):
        return (
            eqxrl.nn.BatchRenorm(len(node.scale), momentum=0.5, warm_up=1)
            if is_renorm(node)
            else node
        )

    sizes = {"hidden_sizes": (4,), "activation": "tanh", "norm": "batch", "normalize_input": True}
    network = eqxrl.nn.RecurrentQNetwork(*spaces, key=key, add_last_action=True, **sizes)
    return jax.tree.map(warm, network, is_leaf=is_renorm)


VARIANTS = MORE_AGENTS | {"renormed_pqn": SMALL_AGENTS["pqn"]}
AGENTS = SMALL_AGENTS | VARIANTS
KINKED = ("c51", "iqn", "rainbow", "simba", "prioritized_dqn", "prioritized_td3")


def smooth_agent(name):
    make = AGENTS[name]
    settings = dict(OFF_POLICY if "buffer_size" in make.keywords else ON_POLICY)
    settings |= {"max_grad_norm": np.inf, "hidden_sizes": (4,), "activation": "tanh", "lr": 0.01}
    # PPO's first steps are too like signs for differences to follow. And a bias before a renorm has
    # rounding errors for gradients, which a small ε would magnify.
    if make.func is eqxrl.PPO or name == "renormed_pqn":
        settings |= {"optimizer": lambda lr: optax.adam(lr, eps=0.01), "update_epochs": 1}
    if make.func is eqxrl.PPO:  # a clip has a kink
        settings["clip_eps"] = 10
    if make.func is eqxrl.TD3:
        settings["policy_delay"] = 2
    if name == "renormed_pqn":
        settings |= {"network": renormed, "hidden_sizes": None, "activation": None}
    if name not in SMALL_AGENTS and "target_update_interval" in make.keywords:
        settings["target_update_interval"] = 20
    if name not in SMALL_AGENTS and {"epsilon_finish", "epsilon_anneal_time"} & {*make.keywords}:
        settings["epsilon_finish"] = 1.0  # a greedy action that flips is a jump
    continuous = name == "ppo" or (make.func.acts_in[0] is eqxrl.Box and name != "discrete_sac")
    return make(Drift(continuous=continuous), **settings)


@pytest.mark.parametrize("name", [*slow_except(SMALL_AGENTS, "dqn"), *map(exhaustive, VARIANTS)])
def test_the_gradient_of_what_was_learned_is_right(name):
    """The weights on the second input never get a gradient, so Adam takes the root of 0."""
    agent = smooth_agent(name)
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

    def agrees(setting, share):
        step = share * setting(floats)
        above, below = (
            value_and_grad(eqx.tree_at(setting, floats, setting(floats) + each))[0]
            for each in (step, -step)
        )
        predicted = setting(grads) * 2 * step
        return abs(above - below) > 1e-5 and np.isclose(predicted, above - below, 0.02, atol=2e-6)

    # A relu, a projected atom or a prioritised draw may flip within one step, but not within all.
    shares = (1e-2, 3e-3, 1e-3, 1e-4, 3e-5) if name in KINKED else (3e-3,)
    for setting in (lambda x: x.lr, lambda x: x.gamma, lambda x: x.env.pull):
        assert any(agrees(setting, share) for share in shares)


def test_roots_of_zero_have_a_slope_of_zero():
    assert list(jax.vmap(jax.grad(blocks.safe_sqrt))(jnp.array([0.0, 4.0]))) == [0, 0.25]

    def moved(scale):
        learner = blocks.Learner.init(jnp.ones(2), optax.adamw)
        learner, metrics = learner.update(lambda x: (scale * 0 * x.sum(), {}), scale, 1.0)
        return learner.weights().sum() + metrics["grad_norm"]

    assert jax.grad(moved)(0.5) == pytest.approx(-2e-4)  # the weight decay alone
