import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqxrl
from eqxrl import blocks
from eqxrl.blocks.replay import SumTree
from tests.helpers import KEY, SMALL_AGENTS
from tests.toy_envs import ContinuousMatch, Match


def steps(invalid):
    numbers, no = jnp.arange(len(invalid), dtype=float), jnp.zeros(len(invalid), bool)
    return blocks.Transition(numbers, numbers, numbers, numbers, no, no, invalid=jnp.array(invalid))


def test_probabilities_and_weights_worked_values():
    @jax.jit
    def drawn():
        four = steps([False, False, False, True])
        replay = blocks.PrioritizedReplay.init(blocks.Replay.init(four, 8)).add(four)
        errors = jnp.array([1, -4, 9, jnp.nan])
        replay = replay.update_priorities(jnp.array([0, 1, 2, 2]), errors, 0.5)
        later = replay.add(four).tree.masses(jnp.arange(8))
        return replay.sample(KEY, 30_000, importance_exponent=0.4), later

    batch, later = drawn()
    np.testing.assert_allclose(np.bincount(batch.slots) / 30_000, [1 / 6, 1 / 3, 1 / 2], atol=0.01)
    first = np.unique(batch.slots, return_index=True)[1]
    np.testing.assert_allclose(batch.weight[first], [1, 0.75786, 0.64439], atol=5e-4)
    assert list(later) == [1, 2, 3, 0, 3, 3, 3, 0]


def test_a_deep_tree_finds_what_a_search_of_the_sums_does():
    random, size = np.random.default_rng(0), 40_000
    slots, masses = random.permutation(size)[:300], random.integers(0, 9, 300).astype(np.float32)
    dense = np.zeros(size)
    dense[slots] = masses
    shares = np.append((np.arange(dense.sum()) + 0.5) / dense.sum(), [0, 1])

    @jax.jit
    def find():
        tree = SumTree.empty(size).with_masses(jnp.array(slots), jnp.ones(300))
        return tree.with_masses(jnp.array(slots), jnp.array(masses)).find(jnp.array(shares))

    *inner, first, last = find()
    np.testing.assert_array_equal(inner, np.repeat(np.arange(size), dense.astype(int)))
    assert (first, last) == tuple(np.flatnonzero(dense)[[0, -1]])


def test_an_actor_critic_learns_from_priorities_with_many_updates():
    settings = {"prioritized": True, "updates_per_step": 3, "total_timesteps": 2400, "n_step": 2}
    result = eqxrl.train(SMALL_AGENTS["td3"](ContinuousMatch(), **settings), KEY)
    assert eqxrl.evaluate(result.policy, ContinuousMatch(), KEY).mean() == 1
    learners, masses = result.state.learners, result.state.replay.tree.masses(jnp.arange(1000))
    assert learners.critics.optimizer_state[0].count == 3 * 250
    assert learners.actor.optimizer_state[0].count == 900 // 8 - 150 // 8
    assert len(np.unique(masses)) > 500


def test_a_loss_that_gives_no_priorities_is_refused():
    class Silent(eqxrl.DQN):
        def compute_loss(self, *arguments):
            return super().compute_loss(*arguments)[0], {}

    with pytest.raises(eqxrl.InputError, match=r"add batch\.priorities"):
        eqxrl.train(Silent(Match(), prioritized=True), KEY)
