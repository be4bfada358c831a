import jax
import jax.numpy as jnp
import pytest

import eqxrl

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:JAXopt is no longer:DeprecationWarning"),
]


class PaidTheMean(eqxrl.PPO):
    def after_rollout(self, state, rollout, key):
        means = rollout.reward.reshape(len(rollout.reward), -1, 3).mean(axis=-1)
        return state, rollout._replace(reward=jnp.repeat(means, 3, axis=1)), {}


def test_ippo_keeps_in_lock_step_with_linens_unless_agents_share_their_rewards():
    from algorithms.ippo.lock_step import errors

    sound, faulty = (
        jax.jit(errors, static_argnums=1)(jax.random.key(0), x) for x in (eqxrl.PPO, PaidTheMean)
    )
    assert max(sound.values()) < 1e-4
    assert faulty["weight changes"] > 1e-2
