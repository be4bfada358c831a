"""The lock-step level passes the real agents, and fails each fault that is planted in them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from algorithms.parity.lock_step import CASES, check_case
from algorithms.parity.lock_step.checks import SEEDS_THAT_MAY_PART, check_record
from algorithms.parity.lock_step.draws import weight_statistics
from algorithms.parity.lock_step.following import own_initial_params
from algorithms.parity.lock_step.recording import record
from eqxrl import DQN, PPO, blocks
from eqxrl.blocks import learner, returns
from eqxrl.blocks.rollout import ResetPool
from tests.helpers import slow, slow_except


@functools.cache
def sound(name):
    return record(CASES[name])


def failures(checks):
    return {check.quantity.removesuffix(", −log10 p") for check in checks if not check.passed}


@pytest.mark.parametrize("name", slow_except(CASES, "ppo-discrete", "dqn"))
def test_whole_runs_end_with_the_references_weights_and_curves(name):
    checks = check_record(name, sound(name))
    assert not failures(checks)
    assert {"weight changes", "return curve"} <= {check.quantity for check in checks}


def one_shuffle_for_all_epochs(real, key, size, num_minibatches, epochs):
    return jnp.tile(real(key, size, num_minibatches, 1), (epochs, 1))


def an_iteration_early(real, agent, state, iteration, key):
    return real(agent, state, iteration + 1, key)


def half_of_the_ring(real, replay, key, num_steps, shape):
    return real(replay, key, num_steps, shape) // 2


def never_advancing(real, pool, env, needed, key):
    pool, starts = real(pool, env, needed, key)
    return pool._replace(used=jnp.where(pool.used < len(needed), 0, pool.used)), starts


def one_key_for_all_iterations(real, agent, state, iteration, key):
    return real(agent, state, iteration, jax.random.key(0))


def shared_across_envs(real, distribution, key, shape):
    return jnp.repeat(real(distribution, key, (shape[0], 1)), shape[1], axis=1)


def traces_of_32_steps(real, terms, decays, unroll):
    return real(terms, decays.at[31::32].set(0), unroll)


def at_most_one_sync(real, count, update, state, *, at_most):
    return real(count, update, state, at_most=1 if update.__name__ == "move" else at_most)


PLANTED = [
    (
        "ppo-discrete",
        blocks,
        "minibatch_indices",
        one_shuffle_for_all_epochs,
        "shuffles: independence",
    ),
    slow("ppo-discrete", PPO, "step", an_iteration_early, "weight changes"),
    ("dqn", blocks.Replay, "draw_ahead", half_of_the_ring, "replay indices: coverage"),
    slow("ppo-Breakout", ResetPool, "hand_out", never_advancing, "starts: repeats"),
    slow("ppo-continuous", returns, "discounted_sums", traces_of_32_steps, "weight changes"),
    ("dqn", blocks, "repeat", at_most_one_sync, "target changes"),
    slow("dqn", DQN, "step", one_key_for_all_iterations, "keys: used for two draws"),
    slow(
        "ppo-continuous",
        blocks,
        "draw_action_noise",
        shared_across_envs,
        "action noise: independence",
    ),
]


@pytest.mark.parametrize(
    ("name", "owner", "attribute", "fault", "symptom"),
    PLANTED,
)
def test_a_planted_fault_is_caught(monkeypatch, name, owner, attribute, fault, symptom):
    real = getattr(owner, attribute)

    @functools.wraps(real)
    def faulty(*args, **kwargs):
        return fault(real, *args, **kwargs)

    monkeypatch.setattr(owner, attribute, faulty)
    assert symptom in failures(check_case(name))


def copy_first(axis):
    """Make the second slice along an axis a copy of the first."""
    return lambda x: x.take([0, 0, *range(2, x.shape[axis])], axis)


def whole_steps_shuffled(indices):
    steps = np.broadcast_to(np.arange(32), (*indices.shape[:2], 3, 32))
    steps = np.random.default_rng(0).permuted(steps, axis=-1)
    return (steps[..., None] * 8 + np.arange(8)).reshape(indices.shape)


def never_the_newest(indices):
    written = 6 * np.arange(1, 151).reshape(3, 50, 1, 1)
    return np.where((written - 1 - indices) % 396 == 0, np.roll(indices, 1, -1) // 2, indices)


# Editing a record saves a compilation for each fault.
EDITS = {
    "with replacement": ("ppo-discrete", "shuffles", copy_first(3), "epochs that miss a sample"),
    "whole steps": ("ppo-discrete", "shuffles", whole_steps_shuffled, "distribution"),
    "two iterations alike": ("ppo-discrete", "shuffles", copy_first(1), "independence"),
    "negated": ("ppo-discrete", "action noise", np.negative, "distribution"),
    "narrow": ("ppo-continuous", "action noise", lambda x: 0.9 * x, "distribution"),
    "two seeds alike": ("ppo-continuous", "action noise", copy_first(0), "independence"),
    "two steps alike": ("dqn", "exploration", copy_first(2), "repeats"),
    "the coin picks": ("dqn", "exploration", copy_first(4), "independence"),
    "one too far": ("dqn", "replay indices", lambda x: x + 1, "unwritten slots"),
    "never the newest": ("dqn", "replay indices", never_the_newest, "coverage"),
    "one batch twice": ("dqn", "replay indices", copy_first(3), "repeats"),
}


@pytest.mark.parametrize(("name", "draw", "edit", "symptom"), EDITS.values(), ids=EDITS)
def test_a_faulty_stream_is_caught(name, draw, edit, symptom):
    runs = sound(name)
    runs = runs._replace(drawn=runs.drawn | {draw: edit(runs.drawn[draw])})
    assert f"{draw}: {symptom}" in failures(check_record(name, runs))


def test_envs_that_share_step_keys_are_caught():
    runs = sound("dqn")
    runs = runs._replace(step_keys=copy_first(3)(runs.step_keys))
    assert failures(check_record("dqn", runs)) == {"step keys: repeats", "step keys: independence"}


def test_initial_weights_of_another_scale_are_caught():
    runs = sound("dqn")
    runs = runs._replace(initial_params=jax.tree.map(lambda x: 2 * x, runs.initial_params))
    assert "initial weights: distribution" in failures(check_record("dqn", runs))


def shuffled_entries(kernel):
    """The entries stay as they were, in other places, so only orthogonality is lost."""
    return np.random.default_rng(0).permuted(kernel, axis=1)


def biased_diagonal(kernel):
    """What a QR decomposition gives if its signs are not corrected."""
    return kernel * -np.sign(np.diagonal(kernel, axis1=1, axis2=2))[:, None]


def orthogonalised(kernel):
    left, values, right = np.linalg.svd(kernel, full_matrices=False)
    return left @ right * np.sqrt(np.mean(values**2))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "layer", "edit", "symptom"),
    [
        ("ppo-Breakout", "actor_0", shuffled_entries, "orthogonality and gain"),
        ("ppo-Breakout", "critic_2", lambda x: 1.01 * x, "orthogonality and gain"),
        ("ppo-Breakout", "critic_0", biased_diagonal, "diagonals"),
        ("dqn-Breakout", "Dense_0", orthogonalised, "singular values"),
    ],
)
def test_initial_matrices_of_another_kind_are_caught(name, layer, edit, symptom):
    params = jax.tree.map(np.copy, sound(name).initial_params)
    params["params"][layer]["kernel"] = edit(params["params"][layer]["kernel"])
    rows = weight_statistics(params, own_initial_params(name))
    failed = {row.quantity.removesuffix(", −log10 p") for row in rows if row.value > row.limit}
    assert f"initial weights: {symptom}" in failed


@pytest.mark.slow
def test_a_fault_of_the_unflattened_optimiser_is_caught_on_Breakout(monkeypatch):
    real = learner._with_norm

    def first_array_s_norm(grads):
        """Right for one flat vector, which is all that a small network has."""
        return grads, real(jax.tree.leaves(grads)[0])[1]

    monkeypatch.setattr(learner, "_with_norm", first_array_s_norm)
    assert "weight changes" in failures(check_case("ppo-Breakout"))


def test_an_initial_spread_of_another_size_is_caught():
    runs = sound("ppo-continuous")
    params = {"params": runs.initial_params["params"] | {"log_std": np.full((8, 1), -1, "f4")}}
    checks = check_record("ppo-continuous", runs._replace(initial_params=params))
    assert "initial weights: wrong constants" in failures(checks)


def test_faults_that_only_large_draws_have_are_caught(monkeypatch):
    runs = {name: sound(name) for name in ("ppo-discrete", "dqn")}
    shuffle = functools.partial(one_shuffle_for_all_epochs, blocks.minibatch_indices)
    monkeypatch.setattr(blocks, "minibatch_indices", shuffle)
    plan = blocks.Replay.draw_ahead
    monkeypatch.setattr(
        blocks.Replay, "draw_ahead", lambda *x, **y: half_of_the_ring(plan, *x, **y)
    )
    assert [failures(check_record(*each)) for each in runs.items()] == [
        {"large shuffles: independence"},
        {"large ring: distribution", "large ring: independence"},
    ]


def test_sort_keys_with_too_few_random_bits_are_caught(monkeypatch):
    def coarse(key, size, num_minibatches, epochs):
        noise = jax.random.randint(key, (epochs, size), 0, 4 if size == 8192 else 2**30)
        return jnp.argsort(noise).reshape(epochs * num_minibatches, -1)

    runs = sound("ppo-discrete")
    monkeypatch.setattr(blocks, "minibatch_indices", coarse)
    assert failures(check_record("ppo-discrete", runs)) == {"large shuffles: independence"}


def test_a_missing_epoch_fails_with_a_row_of_its_own():
    runs = sound("ppo-discrete")
    runs = runs._replace(drawn=runs.drawn | {"shuffles": runs.drawn["shuffles"][:, :, :8]})
    assert failures(check_record("ppo-discrete", runs)) == {"draws in the wrong number"}


def test_runs_that_reach_no_time_limit_prove_too_little():
    runs = sound("dqn")
    runs = runs._replace(terminated=runs.ended)
    assert failures(check_record("dqn", runs)) == {"events that a run missed"}


@pytest.mark.parametrize(
    ("parted", "factor", "passes"),
    [(1, -1, True), (SEEDS_THAT_MAY_PART + 1, -1, False), (1, np.nan, False)],
)
def test_a_few_seeds_may_part_but_none_may_diverge(parted, factor, passes):
    runs = sound("ppo-continuous")
    noise = runs.drawn["action noise"].copy()
    noise[:parted, 0, 0, 0] *= factor
    runs = runs._replace(drawn=runs.drawn | {"action noise": noise})
    assert ("weight changes" not in failures(check_record("ppo-continuous", runs))) == passes
