"""A checkpoint depends neither on a tuning constant nor on the order of a class's fields."""

import contextlib
import functools
import shutil

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy

import eqxrl
from eqxrl.blocks import Learner
from eqxrl.storage.layouts import from_stored, raw_arrays, to_stored
from eqxrl.storage.migrations import upgrade_state
from eqxrl.trees import leaves_by_path
from tests.helpers import KEY, assert_identical


class AbstractValues(eqx.Module):
    def __call__(self, obs):
        return jnp.tanh(obs @ self.first) @ self.second


class InOrder(AbstractValues):
    first: jax.Array
    second: jax.Array


class Reordered(AbstractValues):
    second: jax.Array
    first: jax.Array


# It stands for that class after an edit. A resume refuses a class of another name.
Reordered.__name__ = InOrder.__name__


@functools.cache
def agent(values, flattened, drawn_ahead):
    """Each is of a class of its own, so that no program is kept from other constants."""

    class Version(eqxrl.DQN):
        pass

    def network(observation_space, action_space, *, key):
        weights = jax.random.normal(key, (4, 6))
        return values(first=weights[:, :4], second=weights[:, 4:])

    sizes = {"num_envs": 2, "buffer_size": 64, "batch_size": 8, "learning_starts": 20}
    return Version("CartPole-v1", network=network, total_timesteps=800, lr=0.01, **sizes)


def run(out, values=InOrder, flattened=2**15, drawn_ahead=64, *, stop=False):
    """Begin a run and stop it halfway, or resume it."""

    def interrupt(chunk):
        if stop and chunk.step >= 400:
            raise KeyboardInterrupt

    options = {"log_points": 4, "eval_points": 4, "eval_episodes": 1, "seeds": 2, "block_width": 2}
    with pytest.MonkeyPatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
        patch.setattr("eqxrl.blocks.learner._LARGEST_FLATTENED", flattened)
        patch.setattr("eqxrl.blocks.rollout._LARGEST_RESET_DRAWN_AHEAD", drawn_ahead)
        version = agent(values, flattened, drawn_ahead)
        return eqxrl.run(version, out=out, resume=True, callback=interrupt, **options)


def stored_names(folder):
    return set(safetensors.numpy.load_file(next(folder.glob("checkpoint/block*"))))


@pytest.fixture(scope="module")
def halfway(tmp_path_factory):
    run(folder := tmp_path_factory.mktemp("halfway"), stop=True)
    return folder


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return run(tmp_path_factory.mktemp("whole"))


def assert_ends_alike(runs, others):
    """The norm of the gradients is summed in another order, so rounding may differ."""
    for one, other in zip(runs, others, strict=True):
        weights, wanted = (leaves_by_path(x.policy.network) for x in (one, other))
        assert wanted
        for name in wanted:
            np.testing.assert_allclose(weights[name], wanted[name], atol=1e-5)


@pytest.mark.slow
def test_a_network_s_fields_may_be_reordered(halfway, whole, tmp_path):
    assert_ends_alike(run(shutil.copytree(halfway, tmp_path / "run"), Reordered), whole)


def test_flat_and_per_leaf_optimisers_write_the_same_and_resume_each_other(
    halfway, whole, tmp_path
):
    assert_ends_alike(run(shutil.copytree(halfway, tmp_path / "flat"), flattened=0), whole)
    run(tmp_path / "per-leaf", flattened=0, stop=True)
    assert stored_names(tmp_path / "per-leaf") == stored_names(halfway)
    assert_ends_alike(run(tmp_path / "per-leaf"), whole)


def test_a_pool_of_starts_is_taken_or_left(halfway, whole, tmp_path):
    gained = run(shutil.copytree(halfway, tmp_path / "gains"), drawn_ahead=0)
    run(tmp_path / "loses", drawn_ahead=0, stop=True)
    assert any("/pool/" in name for name in stored_names(tmp_path / "loses"))
    lost, pooled = run(tmp_path / "loses"), run(tmp_path / "pooled", drawn_ahead=0)
    for resumed, begun in ((gained, whole), (lost, pooled)):
        one, other = resumed[0, 1].metrics["loss"], begun[0, 1].metrics["loss"]
        np.testing.assert_array_equal(one[:2], other[:2])
        assert np.isfinite(one[2:]).all()


def batch_of_two(network):
    """A learner whose moments are its weights, so that any mix-up shows."""
    learner = Learner.init(network, optax.adam, elementwise=True)
    vector = jnp.concatenate([weight.ravel() for weight in jax.tree.leaves(learner.weights())])
    learner = eqx.tree_at(lambda x: x.optimizer_state[0].mu, learner, vector)
    return jax.tree.map(lambda leaf: jnp.stack([leaf, -leaf]), {"learner": learner})


@pytest.mark.parametrize("weights", [jnp.float32(3), jnp.arange(3.0), {"only": jnp.arange(3.0)}])
def test_a_lone_weight_comes_back(weights):
    state = batch_of_two(weights)
    assert_identical(from_stored(to_stored(state), state), raw_arrays(state))


def test_format_1_is_read_in_the_order_that_its_networks_had():
    def dense(*fields):
        namespace = {"__annotations__": dict.fromkeys(fields, jax.Array), "__module__": "eqxrl.nn"}
        values = {"weight": jax.random.normal(KEY, (2, 3)), "bias": jnp.arange(3.0)}
        return batch_of_two(type(eqx.Module)("Dense", (eqx.Module,), namespace)(**values))

    then, now = dense("weight", "bias"), dense("bias", "weight")
    stored = upgrade_state(raw_arrays(then), now, file_format=1, env_steps=0)
    assert_identical(from_stored(stored, now), raw_arrays(now))
