"""`start_from`: what a new run takes from another, and what is refused."""

import dataclasses
from typing import Any, NamedTuple

import jax
import optax
import pytest

import eqxrl
from eqxrl import blocks
from eqxrl.training import loop
from eqxrl.training.warm_start import Source, StateLayout, warm_start
from tests.helpers import KEY, MORE_AGENTS, SMALL_AGENTS, assert_identical, differ
from tests.toy_envs import ContinuousMatch, Match, Recall

OTHER_KEY = jax.random.key(1)


@pytest.fixture(scope="module")
def trained():
    agent = SMALL_AGENTS["td3"](ContinuousMatch(offset=1000), normalize_obs=True)
    return agent, eqxrl.train(agent, KEY)


@pytest.mark.parametrize("kind", ["result", "policy", "file"])
def test_a_warm_start_has_what_was_saved_and_its_targets_follow(trained, kind, tmp_path):
    agent, result = trained
    eqxrl.save_policy(tmp_path / "policy", result.policy)
    start = {"result": result, "policy": result.policy, "file": tmp_path / "policy"}[kind]
    idle = dataclasses.replace(agent, num_envs=2, total_timesteps=200, learning_starts=199)
    idle = dataclasses.replace(idle, training_interval=200, optimizer=lambda lr: optax.sgd(0 * lr))
    warm = eqxrl.train(idle, OTHER_KEY, start_from=start)
    had, has = result.state.learners, warm.state.learners
    assert_identical((has.actor.network, has.target_actor), [had.actor.network] * 2)
    assert_identical(has.target_critics, has.critics.network)
    assert differ(has.critics.network, had.critics.network) == (kind != "result")
    [moments] = warm.policy.normalizer.moments
    assert moments.count == pytest.approx(12_808 + 200)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"normalize_obs": False}, "normalize_obs=true, and the agent has normalize_obs=false"),
        ({"hidden_sizes": (8,)}, r"hidden_sizes=\[16\]"),
        ({"activation": "tanh"}, "activation=relu"),
        ({"env": Recall(continuous=True)}, r"observations=\(1,\)"),
    ],
)
def test_what_does_not_fit_is_named(trained, changes, words):
    agent, result = trained
    with pytest.raises(eqxrl.InputError, match=words):
        eqxrl.train(dataclasses.replace(agent, **changes), KEY, start_from=result)


@pytest.mark.parametrize("name", SMALL_AGENTS | MORE_AGENTS)
def test_every_agent_has_a_place_for_each_array_of_its_policy(name):
    make = (SMALL_AGENTS | MORE_AGENTS)[name]
    agent = make(ContinuousMatch() if eqxrl.Box in make.func.acts_in else Match())
    policy = jax.eval_shape(lambda: agent.policy(agent.init(KEY)))
    taken = StateLayout(agent).take(Source("", policy, {}))
    assert len(taken) == len(jax.tree.leaves((policy._network, policy.normalizer)))


class Curious(NamedTuple):
    learner: blocks.Learner
    target_network: Any
    replay: blocks.Replay
    collector: blocks.Collector
    random_network: Any
    bare_copy: Any


class CuriousDQN(eqxrl.DQN):
    def init(self, key):
        state, other = super().init(key), super().init(OTHER_KEY)
        return Curious(*state, other.learner.network, state.learner.network.arrays)


class ActsByItsTarget(eqxrl.DQN):
    def policy(self, state):
        return eqxrl.Policy(state.target_network, self.env.observation_space, self.env.action_space)


def test_only_copies_of_a_network_follow_it():
    settings = SMALL_AGENTS["dqn"].keywords
    agent = CuriousDQN(Match(), **settings)
    fresh, other = (loop.initial_state(agent, key) for key in (KEY, jax.random.key(2)))
    state = jax.jit(warm_start)(fresh, StateLayout(agent).take(Source("", agent.policy(other), {})))
    assert_identical((state.target_network, state.bare_copy), [other.learner.network] * 2)
    assert_identical(state.random_network, fresh.random_network)
    with pytest.raises(eqxrl.InputError, match=r"ActsByItsTarget: .* is 'target_network/"):
        eqxrl.train(ActsByItsTarget(Match(), **settings), KEY, start_from=agent.policy(other))
