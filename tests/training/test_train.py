"""`train` in pieces, on a changed env, and from what another run learned."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import eqxrl
from eqxrl import blocks
from eqxrl.training import loop
from eqxrl.training.warm_start import Source, StateLayout, warmed
from tests.helpers import KEY, MORE_AGENTS, SMALL_AGENTS, assert_identical, compilations, differ
from tests.toy_envs import ContinuousMatch, Match, Plateau, Recall

OTHER_KEY = jax.random.key(1)


@pytest.mark.parametrize(("name", "pieces"), [("ppo", 3), ("dqn", 4)])
def test_pieces_end_as_the_whole_run_does(name, pieces):
    agent = SMALL_AGENTS[name](Plateau())  # its rate decays, and episodes span the pieces
    whole = eqxrl.train(agent, KEY)
    results = [eqxrl.train(agent, KEY, piece=0, pieces=pieces)]
    with compilations() as seen:
        for piece in range(1, pieces):
            results.append(eqxrl.train(agent, KEY, state=results[-1], piece=piece, pieces=pieces))
    assert seen.count("jit(_train)") == 1
    assert_identical(results[-1].state, whole.state)
    steps = np.concatenate([each.steps for each in results])
    assert (steps[-1], (np.diff(steps) > 0).all()) == (12_800, True)
    episodes = sum(each.metrics["episodes"].sum() for each in results)
    assert episodes == whole.metrics["episodes"].sum()


def test_pieces_ride_in_a_scan():
    agent = SMALL_AGENTS["ppo"](Plateau())

    def go_on(result, piece):
        result = eqxrl.train(agent, KEY, state=result, piece=piece, pieces=3)
        return result, result

    first = eqxrl.train(agent, KEY, piece=0, pieces=3)
    last, later = jax.lax.scan(go_on, first, jnp.arange(1, 3))
    assert_identical(last.state, eqxrl.train(agent, KEY).state)
    assert later.steps[:, -1].tolist() == [66 * 128, 100 * 128]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"piece": 0}, "go together"),
        ({"piece": 2, "pieces": 2}, "from 0 to 1"),
        ({"piece": 0.5, "pieces": 2}, "whole number"),
        ({"piece": 1, "pieces": 2}, "needs state"),
        ({"piece": 0, "pieces": 101}, "only 100 iterations"),
        ({"start_from": 3}, "must be a Policy"),
        ({"start_from": "nowhere"}, "no such file or folder"),
    ],
)
def test_bad_ways_to_go_on_are_refused(arguments, words):
    with pytest.raises(eqxrl.InputError, match=words):
        eqxrl.train(SMALL_AGENTS["ppo"](Match()), KEY, **arguments)


class Wage(eqxrl.AbstractEnv):
    """Each of five steps pays what was agreed at the episode's start."""

    wage: float = 1.0
    action_space = eqxrl.Discrete(2)

    def reset(self, key):
        return jnp.zeros(1), (self.wage, 0)

    def step(self, state, action, key):
        wage, time = state
        return eqxrl.EnvStep(jnp.zeros(1), (wage, time + 1), wage, time == 4, False)


class PooledWage(Wage):
    costly_reset = True


@pytest.mark.parametrize("env", [Wage, PooledWage])
@pytest.mark.parametrize("bare", [False, True], ids=["result", "state"])
def test_a_changed_env_is_played_from_the_first_step(env, bare):
    def on(wage):
        return SMALL_AGENTS["ppo"](env(wage), total_timesteps=128)

    first = eqxrl.train(on(1), KEY)  # which stops one step into an episode
    state = first.state if bare else first
    changed, same = (eqxrl.train(on(wage), KEY, state=state) for wage in (10, 1))
    assert changed.metrics["episode_return"].tolist() == [50]
    lengths = [each.state.collector.envs.lengths[0] for each in (first, changed, same)]
    assert lengths == [1, 1, 2]


class ShownWage(Wage):
    """Its episodes do not end."""

    def reset(self, key):
        return jnp.full(1, self.wage), ()

    def step(self, state, action, key):
        return eqxrl.EnvStep(jnp.full(1, self.wage), (), self.wage, False, False)


def test_no_frame_or_priority_of_the_former_env_is_used():
    sizes = {"total_timesteps": 800, "learning_starts": 200, "frame_stack": 2, "prioritized": True}
    agent = SMALL_AGENTS["dqn"](ShownWage(1), **sizes)
    first = eqxrl.train(agent, KEY)
    shorter = dataclasses.replace(agent, env=ShownWage(10), total_timesteps=400)
    replay = eqxrl.train(shorter, KEY, state=first).state.replay
    drawn = replay.steps.take(replay.tree.find(jnp.linspace(0, 1, 1000)))
    assert (np.unique(drawn.reward).tolist(), np.unique(drawn.obs).tolist()) == ([10], [10])


def test_a_state_that_train_did_not_make_goes_on():
    agent = SMALL_AGENTS["ppo"](Wage(1), total_timesteps=128)
    by_hand = eqxrl.train(agent, KEY, state=loop.initial_state(agent, KEY))
    stepped, _ = loop.step(agent, loop.initial_state(agent, KEY), jnp.int32(0), KEY)
    again = eqxrl.train(agent, KEY, state=stepped)
    assert [each.state.collector.envs.lengths[0] for each in (by_hand, again)] == [1, 2]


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
    state = jax.jit(warmed)(fresh, StateLayout(agent).take(Source("", agent.policy(other), {})))
    assert_identical((state.target_network, state.bare_copy), [other.learner.network] * 2)
    assert_identical(state.random_network, fresh.random_network)
    with pytest.raises(eqxrl.InputError, match=r"ActsByItsTarget: .* is 'target_network/"):
        eqxrl.train(ActsByItsTarget(Match(), **settings), KEY, start_from=agent.policy(other))
