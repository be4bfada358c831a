"""An env in JAX whose categories leave their space teaches a network nothing wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqxrl
from tests.helpers import KEY, SMALL_AGENTS

PPO = SMALL_AGENTS["ppo"]


class Count(eqxrl.AbstractEnv):
    """Counts three steps up from `first`, or in half of its episodes from `other`."""

    first: float = 1.0
    other: float = 1.0
    terminal: bool = False

    observation_space = eqxrl.Discrete(4, start=1)
    action_space = eqxrl.Discrete(2)

    def reset(self, key):
        count = jnp.where(jax.random.bernoulli(key), self.first, self.other).astype(jnp.int32)
        return count, (count, 0)

    def step(self, state, action, key):
        count, time = state[0] + 1, state[1] + 1
        flags = (time == 3, False) if self.terminal else (False, time == 3)
        return eqxrl.EnvStep(count, (count, time), 1.0, *flags)


@pytest.mark.parametrize(("other", "seen"), [(0, 0), (2, 5)])
def test_such_an_env_is_refused_before_it_is_trained_on_or_scored(other, seen):
    env, words = Count(other=other), rf"can be {seen}, .* Discrete\(4, start=1\)"
    policy = eqxrl.Policy(lambda _: jnp.zeros(2), env.observation_space, env.action_space)
    with pytest.raises(eqxrl.InputError, match=words):
        eqxrl.train(PPO(env), KEY)
    with pytest.raises(eqxrl.InputError, match=words):
        eqxrl.run(PPO(Count()), sweep={"env_params.other": [1, other]})
    with pytest.raises(eqxrl.InputError, match=words):
        eqxrl.evaluate(policy, env, KEY)


def test_a_terminal_observation_may_be_anything_since_nothing_reads_it():
    result = eqxrl.train(PPO(Count(other=2, terminal=True), total_timesteps=256), KEY)
    assert not result.metrics["invalid_steps"].any()


def test_compiled_training_leaves_out_the_steps_and_starts_outside_the_space():
    def train(other):
        agent = PPO(Count(other=other), total_timesteps=1280)
        return eqxrl.train(agent, KEY, log_points=1).metrics

    metrics = jax.jit(jax.vmap(train))(jnp.array([1.0, 0.0, 2.0]))
    valid, bad_start, bad_end = metrics["invalid_steps"][:, 0] / 1280
    # Half of the starts cost one step, against three of a whole episode; or one in six steps does.
    assert (valid, bad_start, bad_end) == pytest.approx((0, 1 / 4, 1 / 6), abs=0.04)
    np.testing.assert_allclose(metrics["episode_return"][:, 0], [3, 3, 2.5], atol=0.1)
