"""The same agents and driver on envs in Python: results, failures, and what is closed."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

import eqxrl
from tests.helpers import KEY, SMALL_AGENTS, assert_identical, assert_same_runs, differ, pick
from tests.python_envs import (
    FAULTS,
    LIVE,
    Counted,
    Cue,
    Push,
    SimulatorError,
    give_up,
    press_ctrl_c,
)

PPO = SMALL_AGENTS["ppo"](Cue, total_timesteps=2560)
DQN = SMALL_AGENTS["dqn"](Cue, total_timesteps=4000, n_step=2, epsilon_anneal_time=1000)


@pytest.fixture(autouse=True)
def _count_from_zero():
    _ = PPO.env.info_names  # the trial episode, whose steps no test should count
    Counted.steps = 0
    yield
    FAULTS.clear()


@functools.cache
def trained():
    return eqxrl.train(PPO, KEY)


def test_train_learns_repeats_and_takes_each_step_once():
    result = eqxrl.train(PPO, KEY)
    assert Counted.steps == 2560
    assert_identical(result, trained())
    assert differ(result.policy, eqxrl.train(PPO, jax.random.key(1)).policy)
    assert result.metrics["episodes"].sum() == 2560 / 4
    assert result.metrics["episode_return"][-1] > 3.5
    assert result.metrics["info/last"][-1] > 0.8


@pytest.mark.slow
def test_sac_learns_under_jit_and_vmap():
    agent = SMALL_AGENTS["sac"](Push, total_timesteps=2400)

    def last_return(lr):
        return eqxrl.train(dataclasses.replace(agent, lr=lr), KEY).metrics["episode_return"][-1]

    idle, learned = jax.jit(jax.vmap(last_return))(jnp.array([1e-9, 0.01]))
    assert idle < 2.5 < 3.5 < learned


def test_evaluate_plays_whole_episodes_in_each_vmapped_run(caplog):
    policy = trained().policy
    assert eqxrl.evaluate(policy, eqxrl.make_env(Cue, prize=2), KEY, 11).tolist() == [8] * 11
    play = functools.partial(eqxrl.evaluate, policy, Cue, episodes=11, greedy=False, max_steps=3)
    keys = jax.random.split(KEY)
    assert_identical(pick(jax.vmap(play)(keys), 1), returns := play(keys[1]))
    assert returns.max() == 3
    assert "11 of 11 evaluation episodes on Cue were cut off after 3 steps" in caplog.text


def test_render_records_one_episode(tmp_path):
    assert eqxrl.render(tmp_path / "video.gif", trained().policy, Cue, KEY) == 4
    with Image.open(tmp_path / "video.gif") as video:
        assert video.n_frames == 5
    with pytest.raises(eqxrl.InputError, match="must take render_mode"):
        eqxrl.render(tmp_path / "video.gif", trained().policy, lambda: Cue(), KEY)


def test_a_result_continues_with_new_episodes_but_not_in_pieces():
    more = eqxrl.train(PPO, KEY, state=trained())
    assert more.metrics["episode_return"][0] > 3.5
    assert set(more.metrics["episode_length"].tolist()) == {4}
    assert not more.metrics["invalid_steps"].any()
    with pytest.raises(eqxrl.InputError, match="pieces=2: Cue runs in Python"):
        eqxrl.train(PPO, KEY, piece=0, pieces=2)


@pytest.mark.parametrize(
    ("fault", "error"), [(give_up, SimulatorError), (press_ctrl_c, KeyboardInterrupt)]
)
def test_train_stops_at_once(fault, error):
    FAULTS[1000] = fault
    with pytest.raises(error):
        eqxrl.train(PPO, KEY)
    assert Counted.steps < 1100


OPTIONS = {"seeds": 2, "block_width": 2, "eval_episodes": 3, "eval_points": 2, "progress": False}


@pytest.mark.slow
def test_run_repeats_over_seeds_and_a_sweep_in_threads():
    options = OPTIONS | {"sweep": {"gamma": [0.1, 0.5]}}
    runs = eqxrl.run(DQN, **options)
    assert_same_runs(runs, eqxrl.run(DQN, **options))
    assert [run.eval_return for run in runs] == [4] * 4
    assert differ(runs[0, 0].metrics["episode_return"], runs[0, 1].metrics["episode_return"])


@pytest.mark.parametrize(
    ("fault", "error"), [(give_up, SimulatorError), (press_ctrl_c, KeyboardInterrupt)]
)
def test_a_run_that_stops_keeps_what_it_learned(fault, error, tmp_path, caplog):
    options = OPTIONS | {"out": tmp_path}
    FAULTS[1500] = fault
    with pytest.raises(error):
        eqxrl.run(DQN, **options)
    assert not LIVE
    before, Counted.steps = Counted.steps, 0
    runs = eqxrl.run(DQN, resume=True, **options)
    assert before + Counted.steps < 2 * 4000 + 100  # nothing was trained twice
    assert "not bit-identical" in caplog.text
    for run in runs:
        assert (run.status, run.eval_return) == ("finished", 4)
        assert not run.metrics["invalid_steps"].any()
        assert set(run.metrics["episode_length"].tolist()) == {4}
        assert np.isfinite(run.metrics["episode_return"]).all()


def test_an_evaluation_that_was_cut_short_is_made_up_for(tmp_path):
    options = OPTIONS | {"out": tmp_path}
    FAULTS[2 * 2000 + 5] = give_up
    with pytest.raises(SimulatorError):
        eqxrl.run(DQN, **options)
    for run in eqxrl.run(DQN, resume=True, **options):
        assert run.steps[np.isfinite(run.metrics["eval_return"])].tolist() == [2000, 4000]


def test_the_commands_train_and_play_an_env_by_name(command, tmp_path):
    words = "total_timesteps=512 hidden_sizes=[] eval_episodes=0 env_params.max_episode_steps=5"
    assert command(f"ppo env=gymnasium/CartPole-v1 {words} out={tmp_path}")[0] == 0
    status, out, _ = command(f"evaluate {tmp_path} episodes=2")
    assert status == 0
    assert out.split("gymnasium/CartPole-v1")[1].replace("│", " ").split()[:2] == ["2", "5"]


@pytest.mark.slow
def test_a_population_and_an_extension_play_their_own_envs(tmp_path):
    short = dataclasses.replace(PPO, total_timesteps=512)
    options = {"sweep": {"lr": [1e-9, 1e-2]}, "block_width": 2, "eval_episodes": 0}
    bred = eqxrl.run(short, pbt_rounds=4, **options)
    assert (Counted.steps, np.nanmax(bred[0, 0].metrics["pbt_copied"])) == (1024, 1)
    eqxrl.run(short, out=tmp_path, keep_state=True, **options)
    extended = eqxrl.run(PPO, out=tmp_path, resume=True, **options)
    assert extended[1, 0].last_tenth() > extended[0, 0].last_tenth()
