"""`actor_obs` and `critic_obs`: who reads which entries of a dict observation."""

import collections
from typing import Any

import distrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqxrl
from eqxrl import AbstractEnv, Box, Discrete, EnvStep, blocks, nn
from tests.agents.test_contract import is_continuous
from tests.helpers import KEY, SMALL_AGENTS, assert_identical, request, slow_except


class Secret(AbstractEnv):
    """One step: naming the side pays 1, and half of all episodes pay 2 more.

    Only `privileged_state` tells of either. `state` is noise.
    """

    continuous: bool = False

    @property
    def action_space(self):
        return Box(-1, 1, ()) if self.continuous else Discrete(2)

    def reset(self, key):
        noise, side, bonus = jax.random.rademacher(key, (3,), jnp.float32)
        obs = {"state": noise[None], "privileged_state": jnp.stack([side, bonus])}
        return obs, obs

    def step(self, state, action, key):
        side, bonus = state["privileged_state"] > 0
        return EnvStep(state, state, 1.0 * ((action > 0) == side) + 2 * bonus, True, False)


class Robot(Secret):
    def reset(self, key):
        obs, state = super().reset(key)
        return {"state": obs["state"]}, state

    def step(self, state, action, key):
        return super().step(state, action, key)._replace(obs={"state": state["state"]})


def observation(state=1.0, side=1.0, bonus=1.0):
    return {"state": jnp.array([state]), "privileged_state": jnp.array([side, bonus])}


@pytest.mark.parametrize("name", slow_except(SMALL_AGENTS, "ppo", "dqn"))
def test_only_the_critic_reads_the_privileged_state(name, tmp_path):
    make = SMALL_AGENTS[name]
    env = Secret(is_continuous(make))
    result = eqxrl.train(make(env, normalize_obs=True), KEY)
    assert result.metrics["episode_return"][-8:].mean() == pytest.approx(1.5, abs=0.15)
    if "explained_variance" in result.metrics:  # the bonus is four fifths of the variance
        assert result.metrics["explained_variance"][-8:].mean() > 0.75
    if "critic_loss" in result.metrics:  # not knowing it would cost 1
        assert result.metrics["critic_loss"][-1] < 0.3

    eqxrl.save_policy(tmp_path / "policy", result.policy)
    policy = eqxrl.load_policy(tmp_path / "policy")
    assert list(policy.observation_space) == ["state"]
    alone = policy({"state": jnp.ones(1)}, key=KEY)
    assert_identical(alone, result.policy(observation(side=-1.0), key=KEY))
    robot = eqxrl.evaluate(policy, Robot(env.continuous), KEY, 512)
    assert robot.mean() == pytest.approx(1.5, abs=0.15)
    with pytest.raises(eqxrl.InputError, match="'state' is missing"):
        policy({"privileged_state": jnp.ones(2)})


@pytest.mark.parametrize(("name", "entries"), [("ppo", "all"), ("dqn", ["privileged_state"])])
def test_an_actor_may_be_shown_it(name, entries):
    result = eqxrl.train(SMALL_AGENTS[name](Secret(), actor_obs=entries), KEY)
    assert [result.policy(observation(side=side))[0] for side in (-1.0, 1.0)] == [0, 1]


class Nosy(eqx.Module):
    """Every output is the sum of all that it sees."""

    def __init__(self, *spaces, key):
        pass

    def total(self, obs):
        return obs["state"].sum() + obs["privileged_state"].sum()

    def __call__(self, obs):
        return jnp.full(2, self.total(obs))


class NosyActorCritic(Nosy):
    def __call__(self, obs):
        return distrax.Normal(self.total(obs), 1.0), self.total(obs)


class NosyActor(Nosy):
    def __call__(self, obs, *action):
        return self.total(obs)


class NosyPair(eqx.Module):
    actor: NosyActor
    critic: NosyActor

    def __init__(self, *spaces, key):
        self.actor = self.critic = NosyActor(key=key)


def test_an_own_network_sees_zeros_in_place_of_the_rest():
    obs, env = observation(0.5, 10.0, 20.0), Secret(continuous=True)
    ppo = eqxrl.PPO(env, network=NosyActorCritic, critic_obs="privileged_state")
    state = ppo.init(KEY)
    distribution, value = state.learner.network(obs)
    assert (distribution.mode(), value) == (0.5, 30)
    assert isinstance(ppo.policy(state).network, NosyActorCritic)
    assert ppo.policy(state)(obs)[0] == ppo.policy(state)({"state": obs["state"]})[0] == 0.5

    assert list(eqxrl.PQN(Secret(), network=Nosy).init(KEY).learner.network(obs)) == [0.5, 0.5]
    learners = eqxrl.TD3(env, network=NosyPair, buffer_size=1).init(KEY).learners
    assert learners.actor.network(obs) == 0.5
    assert [critic(obs, 0.0) for critic in learners.critics.network.unpack()] == [30.5, 30.5]


def test_a_recurrent_critic_has_a_memory_of_its_own():
    network = eqxrl.PPO(Secret(), memory="lstm", memory_size=4).init(KEY).learner.network

    def second_step(side):
        obs = jax.tree.map(lambda *x: jnp.stack(x), observation(side=side), observation())
        memory, ended = network.unpack().initial_memory(), jnp.zeros(2, bool)
        logits, values = blocks.unroll(
            network, lambda x, _: (x[0].logits, x[1]), obs, memory, ended
        )
        return list(logits[1]), values[1]

    (logits, value), (other_logits, other_value) = second_step(1.0), second_step(-1.0)
    assert logits == other_logits
    assert value != other_value


def test_nested_entries_pixels_and_the_mask():
    Obs = collections.namedtuple("Obs", ["robot", "pixels", "action_mask"])
    robot = {"arm": Box(0, 1, (3,)), "leg": Discrete(4, start=-2)}
    space = Obs(robot, Box(0, 1, (3, 3, 1)), Box(0, 1, (2,), bool))
    entries = {"actor_obs": ["pixels", "robot/leg"], "critic_obs": ["robot"]}
    network = nn.ActorCritic(space, Discrete(2), key=KEY, torso="conv", **entries)
    assert (network.actor_torso.out_size, network.critic_torso.out_size) == (16 + 4, 3 + 4)
    obs = Obs(
        {"arm": jnp.ones(3), "leg": jnp.int32(-1)}, jnp.ones((3, 3, 1)), jnp.array([False, True])
    )
    np.testing.assert_array_equal(network.critic_torso(obs), [1, 1, 1, 0, 1, 0, 0])

    policy = eqxrl.Policy(network, space, Discrete(2))
    assert list(policy.observation_space) == ["robot/leg", "pixels", "action_mask"]
    for mask in ([True, False], [False, True]):
        given = {"pixels": obs.pixels, "robot": {"leg": -1}, "action_mask": jnp.array(mask)}
        assert policy(given)[0] == mask.index(True)


class Viewer(eqx.Module):
    read: Any

    def __call__(self, obs):
        return self.read(obs)


def test_a_key_may_hold_a_slash(tmp_path):
    def viewer(activation):
        return Viewer(lambda obs: activation(obs["pixels/view_0"] + obs["robot"]["arm"]))

    box = Box(0, 1, (2,))
    space = {"pixels/view_0": box, "robot": {"arm": box}, "privileged_state": box}
    policy = eqxrl.Policy(viewer(jnp.tanh), space, Discrete(2), actor_obs="pixels/view_0")
    eqxrl.save_policy(tmp_path / "policy", policy)
    for each in (policy, eqxrl.load_policy(tmp_path / "policy", like=viewer(jnp.tanh))):
        assert each({"pixels/view_0": jnp.array([0.0, 1])})[0] == 1
    with pytest.raises(eqxrl.InputError, match="gives other outputs"):
        eqxrl.load_policy(tmp_path / "policy", like=viewer(jnp.exp))


def test_a_network_that_needs_its_env_s_class_says_so(tmp_path, caplog):
    Obs = collections.namedtuple("Obs", ["state", "privileged_state"])
    network, box = Viewer(lambda obs: obs.state), Box(0, 1, (2,))
    policy = eqxrl.Policy(network, Obs(box, box), Discrete(2), actor_obs="state")
    with pytest.raises(eqxrl.InputError, match="Give the whole observation"):
        policy({"state": jnp.ones(2)})
    eqxrl.save_policy(tmp_path / "policy", policy)
    loaded = eqxrl.load_policy(tmp_path / "policy", like=network)
    assert "cannot tell whether their code is the same" in caplog.text
    assert loaded(Obs(jnp.array([0.0, 1]), jnp.ones(2)))[0] == 1


def test_a_privileged_state_is_hidden_at_any_depth():
    class Wrapped(Secret):
        def reset(self, key):
            obs, state = super().reset(key)
            return {"obs": obs, "last": {"action": jnp.zeros(1)}}, state

    settings = eqxrl.PPO(Wrapped()).implied_settings
    assert (settings["actor_obs"], settings.get("critic_obs")) == (("last", "obs/state"), None)


@pytest.mark.parametrize(
    ("env", "settings", "cause"),
    [
        (Secret(), {"actor_obs": "stat"}, "Unknown actor_obs entry 'stat'. Did you mean 'state'"),
        (Secret(), {"critic_obs": []}, "critic_obs: leaves nothing to read"),
        ("CartPole-v1", {"critic_obs": "state"}, "one array, not a dict"),
    ],
)
def test_entries_that_are_not_there_are_refused(env, settings, cause):
    with pytest.raises(eqxrl.InputError, match=cause):
        eqxrl.PPO(env, **settings)


def test_entries_as_they_are_typed():
    assert eqxrl.PPO(Secret(), critic_obs="[state, privileged_state]").critic_obs == (
        "state",
        "privileged_state",
    )
    assert request(eqxrl.DQN, "actor_obs=all").agent.actor_obs == "all"
    assert eqxrl.PPO(Secret()).implied_settings["actor_obs"] == ("state",)
