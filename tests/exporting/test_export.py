"""ONNX files give their policies' actions."""

from typing import Any, NamedTuple

import distrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from eqxrl import Box, Discrete, InputError, MultiDiscrete, Policy
from eqxrl.agent import agent_name
from eqxrl.blocks.normalizers import ObservationNormalizer
from eqxrl.cli.main import AGENTS
from tests.helpers import KEY, MORE_AGENTS, SMALL_AGENTS
from tests.onnx_files import (
    CHOICE,
    DIALS,
    ENTRIES,
    PAIR,
    TORQUES,
    VECTOR,
    Function,
    Remembering,
    Still,
    assert_plays_alike,
    exported,
    names,
)
from tests.own_networks import OwnRecurrent

# The agent, its observations, its actions, and further settings.
CASES = {
    "ppo": ("ppo", VECTOR, TORQUES, {"normalize_obs": True}),
    "ppo-squash": ("ppo", VECTOR, TORQUES, {"squash": True, "state_dependent_std": True}),
    "ppo-many_actions": ("ppo", Discrete(5), Discrete(12, start=2), {}),
    "ppo-multi_discrete": ("ppo", DIALS, MultiDiscrete([2, 4]), {}),
    "ppo-gru": ("recurrent_ppo", ENTRIES, CHOICE, {}),
    "ppo-lstm": ("recurrent_ppo", VECTOR, TORQUES, {"memory": "lstm"}),
    "ppo-mingru": ("recurrent_ppo", VECTOR, TORQUES, {"memory": "mingru"}),
    "ppo-s5": ("recurrent_ppo", VECTOR, TORQUES, {"memory": "s5"}),
    "ppo-impala": ("ppo", Box(0, 255, (3, 9, 9), np.uint8), TORQUES, {"network": "impala"}),
    "ppo-nature": (
        "ppo",
        Box(0, 255, (36, 36, 2), np.uint8),
        TORQUES,
        {"network": "nature", "frame_stack": 2},
    ),
    "dqn": ("dqn", ENTRIES, CHOICE, {"frame_stack": 3, "actor_obs": "board"}),
    "pqn-conv": ("pqn", Box(0, 255, (4, 4, 2), np.uint8), Discrete(8), {"network": "conv"}),
    "pqn-gru": ("recurrent_pqn", VECTOR, CHOICE, {"add_last_action": True, "norm": "batch"}),
    **{x: (x, VECTOR, CHOICE, {}) for x in ("c51", "qrdqn", "iqn", "rainbow", "discrete_sac")},
    **{x: (x, VECTOR, TORQUES, {}) for x in ("sac", "simba", "td3", "tqc", "crossq")},
}


def test_every_agent_has_a_case():
    assert {agent_name(each) for each in AGENTS} <= {case[0] for case in CASES.values()}


@pytest.mark.parametrize(
    "case", [x if x in ("ppo", "dqn") else pytest.param(x, marks=pytest.mark.slow) for x in CASES]
)
def test_an_agent_s_file_plays_as_its_policy(case, tmp_path):
    name, space, actions, settings = CASES[case]
    agent = (SMALL_AGENTS | MORE_AGENTS)[name](Still((space, actions)), **settings)
    policy, random = jax.jit(lambda: agent.policy(agent.init(KEY)))(), np.random.default_rng(0)

    def shaken(leaf):
        """Biases and statistics begin as zeros and ones, which would hide their loss."""
        spread = 0.3 / max(np.prod(leaf.shape[:-1]), 9) ** 0.5
        noise = random.normal(0, spread, leaf.shape) if leaf.dtype.kind == "f" else 0
        return (np.asarray(leaf) + noise).astype(leaf.dtype)

    def learned(policy):
        return policy._network, policy.normalizer

    network, normalizer = jax.tree.map(shaken, learned(policy))
    policy = eqx.tree_at(learned, policy, (network, jax.tree.map(abs, normalizer)))
    session = exported(tmp_path, policy)
    assert "privileged_state" not in names(session.get_inputs())
    assert_plays_alike(session, policy, space)


def test_statistics_and_bounds_are_inside(tmp_path):
    normalizer = ObservationNormalizer(PAIR).update(
        jnp.array([[998.0, 998], [1002, 1002]] * 50_000)
    )
    policy = Policy(Function(lambda x: x), PAIR, TORQUES, normalizer=normalizer)
    session = exported(tmp_path, policy)
    assert (names(session.get_inputs()), names(session.get_outputs())) == (["obs"], ["action"])
    [action] = session.run(None, {"obs": np.float32([[1000, 1002], [2000, 0]])})
    np.testing.assert_allclose(action, [[5, 1], [9, -2]], atol=0.01)


def test_a_squashed_distribution_spans_the_bounds(tmp_path):
    network = Function(lambda x: distrax.Normal(x, 1))
    session = exported(tmp_path, Policy(network, PAIR, TORQUES, squashed=True))
    [action] = session.run(None, {"obs": np.arctanh(np.float32([[0.5, -0.25]]))})
    np.testing.assert_allclose(action, [[7, -0.5]], rtol=1e-5)


def test_a_mask_binds_and_hidden_entries_are_no_inputs(tmp_path):
    network = Function(lambda obs: obs["board"]["view"][:3] + obs["privileged_state"][:3])
    session = exported(tmp_path, Policy(network, ENTRIES, CHOICE, actor_obs="board/view"))
    assert names(session.get_inputs()) == ["action_mask", "board/view"]
    masks = np.array([[1, 1, 1], [1, 1, 0], [1, 0, 0]], bool)
    given = {"action_mask": masks, "board/view": np.float32([range(5)] * 3)}
    assert session.run(None, given)[0].tolist() == [2, 1, 0]


def test_an_entry_may_have_the_name_of_an_output(tmp_path):
    policy = Policy(Function(lambda obs: obs["action"]), {"action": PAIR, "state": PAIR}, PAIR)
    assert names(exported(tmp_path, policy).get_inputs()) == ["obs/action", "obs/state"]


def test_zeros_stand_for_any_first_memory(tmp_path):
    def count(obs, memory):
        return obs * memory[0], (memory[0] + 1, memory[1])

    session = exported(tmp_path, Policy(Remembering(count, (3, jnp.zeros(2))), PAIR, PAIR))
    given = {"obs": np.ones((2, 2), np.float32), "memory_0": np.int32([0, 7])}
    given |= {"memory_1": np.zeros((2, 2), np.float32), "memory_2": np.array([False, True])}
    action, counts, _, begun = session.run(None, given)
    assert (action[:, 0].tolist(), counts.tolist(), begun.all()) == ([3, 7], [4, 8], True)


def _pooling():
    conv, pool = eqx.nn.Conv2d(2, 3, 3, padding=1, key=KEY), eqx.nn.MaxPool2d(2, 2)
    return Function(lambda x: pool(conv(x)).ravel()[-2:]), Box(-9, 9, (2, 6, 6)), PAIR


def _attention():
    embed, norm = eqx.nn.Embedding(5, 2, key=KEY), eqx.nn.LayerNorm(2)
    attend = eqx.nn.MultiheadAttention(2, 2, dropout_p=0.5, inference=True, key=KEY)

    def network(tokens):
        features = jax.vmap(embed)(tokens)
        return norm(features[0]) + attend(features, features, features).mean(axis=0)

    return Function(network), MultiDiscrete([5, 5, 5]), PAIR


def _lookup():
    """Most of its indices are out of bounds."""
    table = jnp.arange(80.0).reshape(40, 2)
    return Function(lambda x: table[x].sum(axis=0)), Box(0, 255, (3,), np.uint8), PAIR


def _idle_critic():
    def network(obs):
        value = jax.pure_callback(np.sin, obs, obs, vmap_method="expand_dims")
        return jax.checkpoint(lambda x: jnp.pad(x, 1)[:2])(obs), value

    return Function(network), PAIR, PAIR


OWN = {
    "recurrent": lambda: (OwnRecurrent(VECTOR, None, key=KEY), VECTOR, Discrete(2)),
    "shared_memory": lambda: (
        Remembering(lambda x, m: (x + m[1], (y := x - m[0], y)), (jnp.zeros(2), jnp.ones(2))),
        PAIR,
        PAIR,
    ),
    "pooling": _pooling,
    "attention": _attention,
    "lookup": _lookup,
    "wrapped_angle": lambda: (Function(lambda x: (9 * x) % (2 * np.pi)), PAIR, PAIR),
    "signed_remainder": lambda: (Function(lambda x: jnp.fmod(9 * x, -2.5)), PAIR, PAIR),
    "idle_critic": _idle_critic,
}


@pytest.mark.parametrize("case", OWN)
def test_an_own_network_s_file_plays_as_its_policy(case, tmp_path):
    network, space, actions = OWN[case]()
    policy = Policy(network, space, actions)
    assert_plays_alike(exported(tmp_path, policy), policy, space)


BY_THE_STEP = {
    "ring": lambda rows, i, x: rows.at[(i - 1) % 8].set(x),
    "write_past_the_end": lambda rows, i, x: rows.at[i].add(x),
    "write_from_the_end": lambda rows, i, x: rows.at[-1 - i].max(x),
    "read_past_the_end": lambda rows, i, x: rows.at[i % 8].set(x + rows[i] / 2),
    "read_from_the_end": lambda rows, i, x: rows.at[i % 8].set(x + rows[-1 - i % 12] / 2),
    "read_with_a_fill": lambda rows, i, x: rows.at[i % 8].set(
        x + jnp.take(rows, i, axis=0, fill_value=3)
    ),
    "window": lambda rows, i, x: rows.at[i % 8].set(
        x + jax.lax.dynamic_slice(rows, (i % 8, 0), (2, 2)).sum(axis=0) / 4
    ),
    "clock": lambda rows, i, x: rows.at[0].set(x + (i * 0.02) // 0.1),  # lands on its wraps
}


@pytest.mark.parametrize("case", BY_THE_STEP)
def test_a_memory_that_counts_steps_plays_alike_beyond_its_bounds(case, tmp_path):
    def network(obs, memory):
        rows, step = memory
        rows = BY_THE_STEP[case](rows, step, obs)
        return jnp.arange(1.0, 9.0) @ rows, (rows, step + 1)

    policy = Policy(Remembering(network, (jnp.zeros((8, 2)), 0)), PAIR, PAIR)
    assert_plays_alike(exported(tmp_path, policy), policy, PAIR, steps=40)


class Seen(NamedTuple):
    position: Any
    goal: Any


def test_the_env_gives_a_network_its_class_of_observation(tmp_path):
    space = Seen(PAIR, PAIR)
    policy = Policy(Function(lambda obs: obs.goal - obs.position), space, PAIR)
    with pytest.raises(InputError, match=r"fails on a dict.*env=.*'goal'"):
        exported(tmp_path, policy)
    session = exported(tmp_path, policy, env=Still((space, PAIR)))
    assert names(session.get_inputs()) == ["position", "goal"]
    assert_plays_alike(session, policy, space)


def test_64_bit_floats_become_32(tmp_path):
    with jax.enable_x64():
        wide = Box(-np.inf, np.inf, (2,), np.float64)
        linear = eqx.nn.Linear(2, 2, key=KEY)
        session = exported(tmp_path, Policy(linear, wide, wide))
        assert jnp.ones(()).dtype == linear.bias.dtype == np.float64
        [action] = session.run(None, {"obs": np.zeros((1, 2), np.float32)})
        np.testing.assert_allclose(action[0], np.float32(linear.bias), rtol=1e-6, strict=True)
        recurrent = Policy(OwnRecurrent(wide, None, key=KEY), wide, Discrete(2))
        types = [each.type for each in exported(tmp_path, recurrent).get_inputs()]
        assert types == ["tensor(float)"] * 3 + ["tensor(bool)"]
