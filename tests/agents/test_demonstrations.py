import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import eqxrl
from eqxrl import blocks, nn
from eqxrl.agents.off_policy import Moment
from eqxrl.blocks.actions import to_env_action
from tests.helpers import KEY, SMALL_AGENTS, assert_identical
from tests.toy_envs import ContinuousMatch, Match


class Lock(eqxrl.AbstractEnv):
    """Pays 1 for 8 right choices in a row, among 8 each. A wrong one ends the episode."""

    action_space = eqxrl.Discrete(8, start=1)
    observation_space = eqxrl.Discrete(9)

    def reset(self, key):
        return 0, 0

    def step(self, state, action, key):
        right = action == 1 + 3 * state % 8
        return eqxrl.EnvStep(
            state + 1, state + 1, right & (state == 7), ~right | (state == 7), False
        )


def opening():
    place = np.arange(8)
    return {
        "obs": place,
        "action": 1 + 3 * place % 8,
        "reward": 1.0 * (place == 7),
        "next_obs": place + 1,
        "terminated": place == 7,
    }


def counting(count=6, **changes):
    """Steps of `Match` or `ContinuousMatch` in which row `i` goes from `10 + i` to `11 + i`."""
    rows = np.arange(count)
    obs = 10.0 + rows[:, None]
    data = {"obs": obs, "action": rows % 2, "reward": 2.0**rows, "next_obs": obs + 1}
    return data | {"terminated": np.zeros(count, bool)} | changes


def test_one_demonstration_opens_a_lock_long_after_replay_has_wrapped():
    def final_return(share):
        settings = {"demonstrations": opening(), "demonstration_share": share, "gamma": 0.9}
        policy = eqxrl.train(SMALL_AGENTS["dqn"](Lock(), **settings), KEY).policy
        return eqxrl.evaluate(policy, Lock(), KEY).mean()

    assert (final_return(0.25), final_return(0)) == (1, 0)


class Offset(ContinuousMatch):
    action_space = eqxrl.Box(1, 9, ())


def test_a_fixed_share_of_a_batch_is_demonstrations_as_replay_would_give_them():
    data = counting(action=np.array([1, 3, 5, 7, 9, 9]))
    settings = {"normalize_obs": True, "reward_scale": 3, "prioritized": True}
    agent = SMALL_AGENTS["td3"](Offset(), demonstrations=data, demonstration_share=0.25, **settings)

    @jax.jit
    def first_batch():
        state, _ = agent.step(agent.init(KEY), jnp.int32(0), KEY)
        batch = agent.sample_batch(state, jnp.arange(32), Moment(KEY, None))
        return (
            batch,
            batch.priorities(jnp.ones(32)),
            state.collector.normalizer(jnp.asarray(data["obs"])),
        )

    batch, priorities, normalised = jax.device_get(first_batch())
    assert batch.is_demonstration.tolist() == [False] * 24 + [True] * 8
    assert set(batch.reward[:24]) <= {0, 3}
    rows = np.log2(batch.reward[24:] / 3).astype(int)
    np.testing.assert_array_equal(batch.action[24:], np.array([-1, -0.5, 0, 0.5, 1, 1])[rows])
    np.testing.assert_allclose(batch.obs[24:], normalised[rows])
    np.testing.assert_array_equal(np.isnan(priorities["priorities"]), batch.is_demonstration)


def test_spans_and_stacks_stay_within_an_episode():
    # Episodes end at a terminal row 1, and at row 4, since row 5 begins elsewhere.
    data = counting(terminated=np.arange(6) == 1)
    data["obs"][5] = 20
    demonstrations = blocks.Demonstrations.read(data)
    batch = demonstrations.sample(Match(), KEY, 100, gamma=0.5, n_step=2, frame_stack=3)
    found = np.c_[batch.obs[..., 0], batch.next_obs[..., 0], batch.reward, batch.discount]
    assert np.unique(np.c_[found, batch.terminated], axis=0).tolist() == [
        [10, 10, 10, 10, 11, 12, 2, 0.25, True],
        [10, 10, 11, 10, 11, 12, 2, 0.5, True],
        [12, 12, 12, 12, 13, 14, 8, 0.25, False],
        [12, 12, 13, 13, 14, 15, 16, 0.25, False],
        [12, 13, 14, 13, 14, 15, 16, 0.5, False],
        [20, 20, 20, 20, 20, 16, 32, 0.5, False],
    ]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"obs": np.zeros((6, 2)), "next_obs": np.zeros((6, 2))}, r"obs does not fit.*\(2,\)"),
        ({"next_obs": np.zeros((6, 2))}, "next_obs must be like obs"),
        ({"next_obs": [[0], [1], [np.nan]] * 2}, r"next_obs\[2\] is \[nan\], which is not finite"),
        ({"reward": [0, 1e300] * 3}, r"reward\[1\] is 1e\+300, which is not finite"),
        ({"reward": np.zeros((6, 1))}, "reward must be an array with one number per step"),
        ({"action": [0, 1, 2] * 2}, r"action\[2\] is 2, which is not in Discrete\(2\)"),
        ({"action": [0, 0.5] * 3}, r"action\[1\] is 0.5, which is not in Discrete\(2\)"),
        ({"action": [0, 1]}, "action has shape .* a row for each of the 6 rewards"),
        ({"action": ["left"] * 6}, "action must be an array of numbers"),
        ({"terminated": [0, 0.99] * 3}, r"terminated\[1\] is 0.99, which is not true or false"),
        ({"rewards": np.zeros(6)}, "Did you mean 'reward'"),
    ],
)
def test_data_that_does_not_fit_is_refused_by_entry(changes, message):
    with pytest.raises(eqxrl.InputError, match=message):
        eqxrl.DQN(Match(), demonstrations=counting(**changes))


def test_other_misuse_is_refused():
    with pytest.raises(eqxrl.InputError, match=r"action\[0\] is 0, which is not in Box\(1.0, 9.0"):
        eqxrl.SAC(Offset(), demonstrations=counting())
    with pytest.raises(eqxrl.InputError, match="no effect with demonstrations=null"):
        eqxrl.DQN(Match(), demonstration_share=0.1)
    for name in ("../elsewhere/data-v0", "x/data-v0"):
        with pytest.raises(eqxrl.InputError, match="An id looks like"):
            eqxrl.DQN(Match(), demonstrations=name)
    with pytest.raises(eqxrl.InputError, match="is traced"):
        jax.eval_shape(blocks.Demonstrations.read, counting())


def test_observations_may_be_a_list_of_dicts():
    rows = [{"goal": [time, 1], "arm": {"angle": -time}} for time in range(7)]
    data = blocks.Demonstrations.read(counting(obs=rows[:-1], next_obs=rows[1:]))
    assert data.obs["goal"].shape == (6, 2)
    assert data.next_obs["arm/angle"].tolist() == [-1, -2, -3, -4, -5, -6]
    with pytest.raises(eqxrl.InputError, match="obs/arm must be an array of numbers"):
        blocks.Demonstrations.read(counting(obs=[*rows[:5], {"goal": [5, 1]}], next_obs=rows[1:]))


def test_a_sampled_action_leads_back_to_the_recorded_one_in_a_box_without_bounds():
    class HalfOpen(ContinuousMatch):
        action_space = eqxrl.Box(2, np.inf, ())

    data = blocks.Demonstrations.read(counting(1, action=[5.0]))
    action = jax.jit(lambda: data.sample(HalfOpen(), KEY, 1).action)()
    assert to_env_action(HalfOpen().action_space, action) == 5


@pytest.mark.slow
def test_a_folder_knows_its_demonstrations_and_holds_no_copy(tmp_path):
    def run(data, **options):
        agent = SMALL_AGENTS["dqn"](Lock(), demonstrations=data, total_timesteps=800)
        sweep = {"demonstration_share": [0.25, 0.5]}
        return eqxrl.run(agent, sweep=sweep, out=tmp_path / "run", progress=False, **options)

    runs = run(opening())
    assert runs[0, 0].settings["demonstrations"] == "<8 steps>"
    assert_identical(eqxrl.load_runs(tmp_path / "run")[1, 0].policy, runs[1, 0].policy)
    with pytest.raises(eqxrl.InputError, match=r"demonstrations\.reward"):
        run(opening() | {"reward": np.ones(8)}, resume=True)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::ResourceWarning")
def test_a_command_learns_from_a_minari_dataset(tmp_path, monkeypatch, command):
    import minari

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    env, seen = minari.DataCollector(gymnasium.make("CartPole-v1", max_episode_steps=5)), []
    for seed in range(2):
        seen.append(env.reset(seed=seed)[0])
        seen += [env.step(time % 2)[0] for time in range(5)]
    env.create_dataset("mine/cartpole-v0")

    data = eqxrl.DQN("CartPole-v1", demonstrations="mine/cartpole-v0").demonstrations
    np.testing.assert_array_equal(data.obs[""], seen[:5] + seen[6:11])
    np.testing.assert_array_equal(data.next_obs[""], seen[1:6] + seen[7:])
    assert data.later_steps.tolist() == [4, 3, 2, 1, 0] * 2

    words = f"dqn recipe=none total_timesteps=1000 out={tmp_path}/run demonstrations=mine/cartpole"
    assert "minari download mine/cartpole-v1" in command(f"{words}-v1")[2]
    assert command(f"{words}-v0")[0] == 0
    assert "demonstrations: mine/cartpole-v0" in (tmp_path / "run/config.yaml").read_text()
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "another_machine"))
    assert command(f"evaluate {tmp_path}/run")[0] == 0


class Cloning(eqxrl.AbstractAgent):
    data: blocks.DemonstrationsLike | None = None
    total_timesteps: int = 100
    steps_per_iteration = 1

    def init(self, key):
        spaces = self.env.observation_space, self.env.action_space
        return blocks.Learner.init(nn.QNetwork(*spaces, key=key), optax.adam)

    def step(self, learner, iteration, key):
        batch = self.data.sample(self.env, key, 32)

        def loss(network):
            logits = blocks.apply(network, batch.obs)
            return optax.softmax_cross_entropy_with_integer_labels(logits, batch.action).mean(), {}

        learner, metrics = learner.update(loss, 0.01)
        return learner, eqxrl.Report(None, metrics)

    def policy(self, learner):
        return eqxrl.Policy(learner.network, self.env.observation_space, self.env.action_space)


def test_an_agent_that_takes_no_env_steps_trains_and_logs(tmp_path):
    chunks, agent = [], Cloning(Lock(), data=opening())
    eqxrl.run(agent, out=tmp_path / "run", eval_points=2, callback=chunks.append)
    [run] = eqxrl.load_runs(tmp_path / "run")
    assert run.eval_return == 1
    assert run.metrics["loss"][-1] < 0.1 < run.metrics["loss"][0]
    assert chunks[-1].step == 100
