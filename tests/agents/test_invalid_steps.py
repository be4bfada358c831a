"""A step in which the env gives NaN or infinity ends its episode, and nothing learns from it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqxrl
from eqxrl import AbstractEnv, Box, Discrete, EnvStep, blocks
from eqxrl.blocks.normalizers import RunningMoments
from tests.agents.test_contract import is_continuous, plateau_value
from tests.helpers import KEY, SMALL_AGENTS, arrays, assert_identical, slow


class Shaky(AbstractEnv):
    """It pays 1 for ever, so at γ = 0.5 it is worth 2. A share of its steps blow up unannounced."""

    share: float = 0.25
    continuous: bool = False

    @property
    def action_space(self):
        return Box(-1, 1, ()) if self.continuous else Discrete(2)

    def reset(self, key):
        return jnp.ones(1), 0.0

    def step(self, state, action, key):
        draw = jax.random.uniform(key) / self.share
        obs = jnp.ones(1) + jnp.where(draw < 0.5, jnp.nan, state)
        reward = jnp.where((draw > 0.4) & (draw < 1), -jnp.inf, 1.0)
        state = jnp.where(draw < 1, jnp.nan, state)
        return EnvStep(obs, state, reward, False, False, {"height": state + 3})


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("ppo", {}),
        ("dqn", {}),
        *(slow(name, {}) for name in ("pqn", "sac", "td3", "recurrent_ppo")),
        ("dqn", {"n_step": 3, "bootstrap_truncation": False}),
    ],
)
def test_values_are_those_of_the_valid_steps(name, settings, caplog):
    make = SMALL_AGENTS[name]
    agent = make(Shaky(continuous=is_continuous(make)), reward_scale=3, **settings)
    result = eqxrl.train(agent, KEY)
    # Learning from a blown step as a reward of 0 would give 4.5, and as an end 3.6.
    assert plateau_value(agent, result) == pytest.approx(6, abs=0.15)
    assert all(np.isfinite(leaf).all() for leaf in arrays(result.state))
    metrics = result.metrics
    np.testing.assert_array_equal(metrics["invalid_steps"], metrics["episodes"])
    assert metrics["invalid_steps"].sum() == pytest.approx(3200, rel=0.05)
    np.testing.assert_allclose(metrics["episode_return"], metrics["episode_length"] - 1, rtol=1e-5)
    assert np.isnan(metrics["info/height"]).all()
    assert f"{metrics['invalid_steps'].sum():,} of 12,800 steps" in caplog.text


class Sunk(AbstractEnv):
    """Four steps that cost 1 each. A share of its starts are NaN, and it passes NaN actions on."""

    share: float = 0.25

    @property
    def action_space(self):
        return Box(-1, 1, ())

    def reset(self, key):
        height = jnp.where(jax.random.uniform(key) < self.share, jnp.nan, 1000.0)
        return jnp.full(9, 1000.0).at[5].set(height), (height, 0)

    def step(self, state, action, key):
        height, time = state[0] + 0 * action, state[1] + 1
        return EnvStep(jnp.full(9, height), (height, time), -1.0, False, time == 4)


class Pooled(Sunk):
    costly_reset = True


class ResettingItself(Sunk):
    """As a gymnax wrapper does, it finds the next start in `step`."""

    def reset(self, key):
        obs, state = super().reset(key)
        return obs, (*state, (obs, state))

    def step(self, state, action, key):
        step = super().step(state, action, key)
        return step._replace(state=(*step.state, super().reset(key)))

    def restart(self, state, fresh):
        return state[2][0], (*state[2][1], state[2])


@pytest.mark.parametrize(
    ("name", "env", "num_envs"),
    [("ppo", Sunk(), 8), slow("td3", Pooled(), 1), ("ppo", ResettingItself(), 8)],
)
def test_a_bad_start_costs_one_invalid_step_and_is_no_episode(name, env, num_envs):
    agent = SMALL_AGENTS[name](env, num_envs=num_envs, normalize_obs=True, total_timesteps=2600)
    result = eqxrl.train(agent, KEY, log_points=2)
    assert all(np.isfinite(leaf).all() for leaf in arrays(result.state.collector.normalizer))
    assert all(np.isfinite(leaf).all() for leaf in arrays(result.policy.network))
    assert list(result.metrics["episode_return"]) == [-4, -4]
    # A third of a bad start for each episode of four steps.
    assert result.metrics["invalid_steps"].sum() == pytest.approx(result.steps[-1] / 13, rel=0.25)
    moments = result.policy.normalizer.moments[0]
    np.testing.assert_allclose(moments.mean, 1000, atol=0.01)
    assert moments.variance.max() < 0.1


def test_an_env_whose_every_start_is_bad_fails_loudly():
    agent = SMALL_AGENTS["ppo"](Sunk(1.0), num_envs=8, normalize_obs=True, total_timesteps=2600)
    with pytest.raises(eqxrl.InputError, match=r"in ([\d,]+) of \1 steps"):
        eqxrl.train(agent, KEY, log_points=2)


def test_running_statistics_leave_out_invalid_steps_and_huge_numbers():
    class Growing(Shaky):
        def step(self, state, action, key):
            step = super().step(state, action, key)
            return step._replace(obs=jnp.nan_to_num(step.obs, nan=1e20))

    settings = {"normalize_obs": True, "normalize_reward": True, "gamma": 0}
    state = eqxrl.train(SMALL_AGENTS["ppo"](Growing(), **settings), KEY).state
    for moments in (*state.collector.normalizer.moments, state.reward_normalizer.moments):
        np.testing.assert_allclose(np.ravel([moments.mean, moments.variance]), [1, 0], atol=1e-4)
    assert any("beyond 1e+15" in finding for finding in eqxrl.check_env(Growing(), max_steps=2))


def test_moments_of_vectors_leave_out_whole_samples():
    batch, where = jnp.array([[1.0, 10], [jnp.nan, 7], [3, 30]]), jnp.array([True, False, True])
    moments = RunningMoments.init((2,)).update(batch, where)
    np.testing.assert_allclose([moments.mean, moments.variance], [[2, 20], [1, 100]], rtol=1e-3)


def test_a_trace_stops_before_an_invalid_step():
    reward, ended = jnp.array([1.0, 0, 100]), jnp.array([False, True, False])
    options = {
        "terminal": ended,
        "ended": ended,
        "invalid": ended,
        "gamma": 0.5,
        "trace_lambda": 1.0,
    }
    value, next_value = jnp.array([2.0, 10, 0]), jnp.array([10.0, 10, 0])
    assert list(blocks.gae(reward, value, next_value, **options)) == [4, 0, 100]
    assert blocks.lambda_returns(reward, next_value, **options)[0] == 6


def test_an_env_may_declare_a_step_invalid_and_then_starts_afresh():
    class Clipped(Shaky):
        def step(self, state, action, key):
            return EnvStep(jnp.full(1, 9.0), state + 5, 7.0, True, False, invalid=action == 1)

        def restart(self, state, fresh):
            return fresh[0], state

    env, envs = Clipped(), blocks.EnvBatch.reset(Clipped(), KEY, 2)
    chance = jax.tree.map(lambda leaf: leaf[0], envs.draw_randomness(env, KEY, 1))
    envs, step, episodes = envs.step(env, jnp.arange(2), chance)
    seen = [step.invalid, step.reward, step.next_obs[:, 0], step.terminated, step.truncated]
    np.testing.assert_array_equal(seen, [[0, 1], [7, 0], [9, 0], [1, 0], [0, 1]])
    np.testing.assert_array_equal([envs.state, episodes.returns], [[5, 0], [7, 0]])


def test_an_env_that_gives_little_else_fails_loudly():
    agent = SMALL_AGENTS["ppo"](Shaky(share=0.9), reward_scale=3)
    with pytest.raises(eqxrl.InputError, match=r"Shaky gave NaN or infinity in 11,\d+ of 12,800"):
        eqxrl.train(agent, KEY)
    traced = jax.jit(eqxrl.train)(agent, KEY)
    assert all(np.isnan(leaf).all() for leaf in arrays(traced.policy.network))


def test_evaluation_ends_there_and_has_no_score_if_most_episodes_do(caplog):
    policy = eqxrl.Policy(lambda obs: jnp.zeros(2), Shaky().observation_space, Discrete(2))
    returns = eqxrl.evaluate(policy, Shaky(), KEY, 4000, max_steps=2)
    assert returns.mean() == pytest.approx(0.75 + 0.75**2, abs=0.05)
    assert f"{(returns < 2).sum():,} of 4,000 evaluation episodes on Shaky ended" in caplog.text
    assert np.isnan(eqxrl.evaluate(policy, Shaky(share=0.35), KEY, 4000, max_steps=2)).all()


def test_evaluation_scores_no_bad_start(caplog):
    policy = eqxrl.Policy(lambda obs: obs[0], Sunk().observation_space, Sunk().action_space)
    assert set(eqxrl.evaluate(policy, Sunk(0.75), KEY).tolist()) == {-4}
    assert "of 128 evaluation episodes on Sunk began with NaN" in caplog.text
    assert np.isnan(eqxrl.evaluate(policy, Sunk(1.0), KEY)).all()


@pytest.mark.parametrize("config", [{"NUM_STEPS": 50}, {"BUFFER_SIZE": 100}])
def test_make_train_counts_warns_and_fails_as_train_does(config, caplog):
    config = {**config, "TOTAL_TIMESTEPS": 400, "NUM_ENVS": 4, "HIDDEN_SIZES": [4]}
    count = eqxrl.make_train(config | {"ENV_NAME": Shaky()})(KEY)["metrics"]["invalid_steps"].sum()
    assert count == pytest.approx(100, rel=0.25)
    assert f"{count} of 400 steps" in caplog.text
    hopeless = eqxrl.make_train(config | {"ENV_NAME": Shaky(share=0.9)})
    with pytest.raises(eqxrl.InputError, match="too few steps are valid"):
        hopeless(KEY)
    outs = jax.jit(hopeless)(KEY)
    [returns] = [values for name, values in outs["metrics"].items() if name.endswith("returns")]
    assert all(np.isnan(x).all() for x in [returns, *arrays(outs["runner_state"].policy.network)])


def test_a_diverged_policy_is_not_taken_for_a_faulty_env():
    env = eqxrl.make_env("Pendulum-v1")
    policy = eqxrl.Policy(lambda obs: jnp.full(1, jnp.nan), env.observation_space, env.action_space)
    envs = blocks.EnvBatch.reset(env, KEY, 1)
    chance = jax.tree.map(lambda leaf: leaf[0], envs.draw_randomness(env, KEY, 1))
    _, step, _ = envs.step(env, jnp.full((1, 1), jnp.nan), chance)
    assert np.isnan(step.reward).all()
    assert not step.invalid.any()
    assert np.isnan(eqxrl.evaluate(policy, env, KEY, 2)).all()


def test_replay_takes_a_transition_that_was_built_by_hand():
    env = Shaky()
    blank = blocks.EnvBatch.reset(env, KEY, 2).blank_transition(env)
    own = blocks.Transition(*blank[:2], jnp.array([4.0, 5]), *blank[3:6])
    replay = blocks.Replay.init(blank, 4).add(own)
    assert_identical(replay.take(jnp.arange(2)), own._replace(invalid=blank.invalid))


def test_replay_finds_a_written_and_valid_stand_in_for_a_batch_of_one():
    env = Shaky()
    blank = blocks.EnvBatch.reset(env, KEY, 3).blank_transition(env)
    step = blank._replace(reward=jnp.array([0.0, 5, 0]), invalid=jnp.array([True, False, True]))
    replay = blocks.Replay.init(blank, 12).add(step)
    taken = jax.vmap(replay.take)(jnp.arange(3)[:, None])
    assert (taken.reward.tolist(), taken.invalid.any()) == ([[5], [5], [5]], False)


def test_a_report_warns_and_a_hopeless_run_fails(command, tmp_path, caplog):
    agent = SMALL_AGENTS["ppo"](Shaky(), total_timesteps=1280)
    options = {"eval_episodes": 2, "block_width": 1}
    sweep = {"env_params.share": [0.1, 0.9]}
    sound, hopeless = eqxrl.run(agent, sweep=sweep, out=tmp_path / "both", **options)
    assert (sound.status, sound.error, hopeless.status) == ("finished", None, "failed")
    assert f"in {hopeless.metrics['invalid_steps'].sum():,} of 1,280 steps" in hopeless.error
    assert "of 2,560 steps" in caplog.text
    assert "evaluation episodes on Shaky ended" in caplog.text

    status, out, _ = command(f"compare {tmp_path / 'both'} out={tmp_path / 'both.png'}")
    assert status == 0
    assert f"had invalid_steps={sound.metrics['invalid_steps'].sum()} (" in out
    with pytest.raises(eqxrl.InputError, match="too few steps are valid"):
        eqxrl.run(agent, sweep={"env_params.share": [0.9]}, out=tmp_path / "one", **options)


def test_the_mishaps_of_evaluations_are_stored_and_reported(command, tmp_path):
    agent = SMALL_AGENTS["ppo"](Shaky(share=0.0), total_timesteps=256)
    eqxrl.run(agent, out=tmp_path / "run", eval_env=Shaky(), eval_episodes=3, eval_points=2)
    [run] = eqxrl.load_runs(tmp_path / "run")
    assert run.eval_mishaps == {"episodes": 3, "invalid": 3, "cut": 0, "replaced": 0, "earlier": 3}
    assert run.eval_return is None
    _, out, _ = command(f"compare {tmp_path / 'run'} out={tmp_path / 'table.md'}")
    assert "evaluation episodes, 3 ended where the env gave NaN" in " ".join(out.split())
    assert "1 with no score, 3 partial episodes" in (tmp_path / "table.md").read_text()
