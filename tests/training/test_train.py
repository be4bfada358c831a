"""`train` in pieces, and from an earlier state."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqxrl
from eqxrl.training import loop
from tests.helpers import KEY, SMALL_AGENTS, assert_identical, compilations
from tests.toy_envs import Match, Plateau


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

    def next_piece(result, piece):
        result = eqxrl.train(agent, KEY, state=result, piece=piece, pieces=3)
        return result, result

    first = eqxrl.train(agent, KEY, piece=0, pieces=3)
    last, later = jax.lax.scan(next_piece, first, jnp.arange(1, 3))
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
        ({"state": (), "start_from": "anywhere"}, "not both"),
        ({"start_from": 3}, "must be a Policy"),
        ({"start_from": "nowhere"}, "no such file or folder"),
    ],
)
def test_bad_ways_to_continue_are_refused(arguments, words):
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


def test_a_state_that_train_did_not_make_keeps_its_episodes():
    agent = SMALL_AGENTS["ppo"](Wage(1), total_timesteps=128)
    by_hand = eqxrl.train(agent, KEY, state=loop.initial_state(agent, KEY))
    stepped, _ = loop.step(agent, loop.initial_state(agent, KEY), jnp.int32(0), KEY)
    again = eqxrl.train(agent, KEY, state=stepped)
    assert [each.state.collector.envs.lengths[0] for each in (by_hand, again)] == [1, 2]
