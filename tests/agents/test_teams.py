import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqxrl
from eqxrl import blocks
from eqxrl.agents.ppo import Batch
from tests.team_envs import Endless, Recall, Roles, Sacrifice, TwoStepGame

KEY = jax.random.key(0)
SMALL = {"num_envs": 16, "num_steps": 8, "num_minibatches": 2, "hidden_sizes": (16,), "lr": 1e-2}


def trained(agent_class, env, steps, **settings):
    settings = ({"reward_scale": 1} | SMALL) | settings
    return eqxrl.train(agent_class(env, total_timesteps=steps, **settings), KEY)


def score(result, env):
    return eqxrl.evaluate(result.policy, env, KEY, 32).mean()


@pytest.fixture(scope="module")
def roles():
    agent = eqxrl.PPO(Roles(), total_timesteps=2560, normalize_obs=True, **SMALL)
    return eqxrl.run(agent, eval_episodes=4)


def test_each_agent_sees_its_index_and_a_step_counts_once(roles):
    run = roles[0, 0]
    assert run.eval_return == 3
    assert run.steps[-1] == run.metrics["episodes"].sum() == 2560


def test_a_policy_acts_for_the_team_or_for_one_agent(roles, tmp_path):
    eqxrl.save_policy(tmp_path / "team.safetensors", roles[0, 0].policy)
    policy = eqxrl.load_policy(tmp_path / "team.safetensors")
    obs, _ = Roles().reset(KEY)
    assert policy(obs)[0].tolist() == [0, 1, 2]
    assert [policy(np.ones(2), agent=index)[0] for index in range(3)] == [0, 1, 2]
    with pytest.raises(eqxrl.InputError, match="as in agent=0"):
        policy(obs[0])
    with pytest.raises(eqxrl.InputError, match="from 0 to 2"):
        policy(obs[0], agent=3)


@pytest.mark.slow
def test_an_exported_policy_takes_one_agents_observation(roles, tmp_path):
    import onnxruntime

    eqxrl.export_policy(tmp_path / "team.onnx", roles[0, 0].policy)
    session = onnxruntime.InferenceSession(tmp_path / "team.onnx")
    inputs = {"obs": np.ones((3, 2), np.float32), "agent_index": np.arange(3, dtype=np.int32)}
    assert session.run(None, inputs)[0].tolist() == [0, 1, 2]


@pytest.mark.parametrize(("mixer", "expected"), [("vdn", 7), ("qmix", 8)])
def test_only_qmix_finds_the_better_end_of_the_two_step_game(mixer, expected):
    result = trained(eqxrl.PQN, TwoStepGame(), 25_600, mixer=mixer, epsilon_finish=1, q_lambda=0)
    assert score(result, TwoStepGame()) == expected


def test_a_dead_agent_gets_the_teams_later_reward():
    assert score(trained(eqxrl.PPO, Sacrifice(), 5120), Sacrifice()) == 1


def test_a_dead_agents_steps_train_the_critic_and_not_the_policy():
    agent = eqxrl.PPO(Sacrifice(), **SMALL)
    network = agent.init_network(KEY)
    obs = {
        "obs": jnp.eye(4),
        "alive": jnp.array([True, True, True, False]),
        "agent_index": jnp.array([0, 1, 0, 1]),
    }
    ones, advantage = jnp.ones(4), jnp.array([1.0, -2.0, 0.5, 100.0])
    batch = Batch(obs, jnp.array([0, 1, 1, 0]), -0.7 * ones, 0 * ones, advantage, ones < 0, ones)
    metrics = jax.jit(lambda batch: agent.compute_loss(network, batch, KEY)[1])
    with_dead, without = metrics(batch), metrics(jax.tree.map(lambda x: x[:3], batch))
    for name in ("policy_loss", "entropy", "approx_kl"):
        np.testing.assert_allclose(with_dead[name], without[name], atol=1e-6)
    assert with_dead["value_loss"] > 1000 > without["value_loss"]


@pytest.mark.parametrize(
    ("agent_class", "settings"),
    [
        (eqxrl.PPO, {"clip_value": False}),
        pytest.param(eqxrl.PQN, {}, marks=pytest.mark.slow),
        pytest.param(eqxrl.PQN, {"mixer": "vdn"}, marks=pytest.mark.slow),
    ],
)
def test_values_are_of_an_agents_own_reward_and_pass_a_time_limit(agent_class, settings):
    result = trained(agent_class, Endless(), 25_600, gamma=0.8, **settings)
    obs = {"obs": jnp.ones((2, 1)), "agent_index": jnp.arange(2)}
    output = jax.vmap(lambda obs: jax.tree.leaves(result.policy.network(obs))[-1].max())(obs)
    if "mixer" in settings:
        assert output.sum() == pytest.approx(15, abs=0.2)
    else:
        assert output.tolist() == pytest.approx([5, 10], abs=0.2)


@pytest.mark.parametrize(
    ("agent_class", "settings"),
    [
        (eqxrl.PPO, {"memory": "gru", "memory_size": 16}),
        pytest.param(eqxrl.PPO, {"frame_stack": 3}, marks=pytest.mark.slow),
        pytest.param(
            eqxrl.PQN,
            {"memory": "gru", "mixer": "qmix", "memory_window": 2, "normalize_reward": True},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_each_agent_has_its_own_memory_and_masks_hold(agent_class, settings):
    result = trained(agent_class, Recall(), 12_800, **settings)
    assert score(result, Recall()) == 2
    assert not result.metrics["info/illegal"].any()


def test_memories_are_reset_right_after_an_episodes_last_step():
    class Counter(eqx.Module):
        def initial_memory(self):
            return jnp.zeros(())

        def __call__(self, obs, memory):
            return jnp.zeros(2), memory + 1 + obs["agent_index"]

    @jax.jit
    def roll_out():
        collector = blocks.Collector.init(Endless(), KEY, 1, network=Counter())
        noise = jnp.zeros((5, 2), int)
        return collector.roll_out(Endless(), Counter(), lambda *x: x[-1], noise, KEY)

    _, rollout, episodes = roll_out()
    assert rollout.memory.T.tolist() == [[0, 1, 2, 0, 1], [0, 2, 4, 0, 2]]
    assert episodes.returns[episodes.ended].tolist() == [9]


def test_reports_say_that_returns_are_summed(roles, command, tmp_path):
    agent = eqxrl.PPO(Roles(), total_timesteps=2560, normalize_obs=True, **SMALL)
    eqxrl.run(agent, eval_episodes=4, out=tmp_path / "run")
    status, out, _ = command(f"compare {tmp_path / 'run'} out={tmp_path / 'figure.svg'}")
    assert status == 0
    assert "A return is summed over 3 agents." in out


class NoAxis(Roles):
    def reset(self, key):
        return jnp.ones(5), ()


class OneReward(Roles):
    def step(self, state, action, key):
        return super().step(state, action, key)._replace(reward=1.0)


class OwnFlags(Roles):
    def step(self, state, action, key):
        return super().step(state, action, key)._replace(terminated=action > 0)


class RowsOfTheWorld(Roles):
    def reset(self, key):
        return {"obs": jnp.ones((3, 2)), "privileged_state": jnp.eye(3)}, ()

    def step(self, state, action, key):
        return super().step(state, action, key)._replace(obs=self.reset(key)[0])


class UnequalShares(Roles):
    shared_reward = True


@pytest.mark.parametrize(
    ("env", "words"),
    [
        (NoAxis(), "must begin with an axis of num_agents=3"),
        (OneReward(), "set shared_reward = True"),
        (OwnFlags(), "ends for the whole team at once"),
        (RowsOfTheWorld(), "critic sees only the agent's own"),
        (UnequalShares(), "rewards differ, though shared_reward is set"),
    ],
)
def test_check_env_names_what_is_wrong_with_a_team(env, words):
    assert any(words in finding for finding in eqxrl.check_env(env))


def test_what_cannot_apply_is_refused():
    with pytest.raises(eqxrl.InputError, match="DQN trains a single agent"):
        eqxrl.DQN(Roles())
    with pytest.raises(eqxrl.InputError, match="CartPole-v1 has no num_agents"):
        eqxrl.PQN("CartPole-v1", mixer="vdn")
    with pytest.raises(eqxrl.InputError, match=r"num_envs \* num_steps = 128"):
        dataclasses.replace(eqxrl.PQN(Roles(), **SMALL | {"num_minibatches": 3}), mixer="vdn")


def test_the_mixer_reads_every_agents_row_and_rises_with_each_value():
    env = RowsOfTheWorld()
    mixer = eqxrl.nn.QMixer(blocks.observed_space(env), 3, key=KEY)
    obs = env.reset(KEY)[0] | {"agent_index": jnp.arange(3)}
    slopes = jax.jit(jax.grad(lambda x, state: mixer(x, obs | {"privileged_state": state}), (0, 1)))
    by_value, by_state = slopes(jnp.array([-3.0, 0.0, 2.0]), obs["privileged_state"])
    assert (by_value > 0).all()
    assert by_state.any(axis=1).all()


def test_drawn_parameters_leave_a_teams_entries_where_they_are():
    class Paid(Roles):
        pay: float = 1.0

        def step(self, state, action, key):
            return super().step(state, action, key)._replace(reward=jnp.full(3, self.pay))

    agent = eqxrl.PQN(eqxrl.randomize(Paid(), pay="uniform(1,2)", privileged=True), mixer="qmix")
    state = jax.eval_shape(lambda: eqxrl.train(agent, KEY).state)
    assert set(state.collector.envs.obs) == {"obs", "randomized"}
    assert state.learner.network.unpack()[1].torso.out_size == 3
