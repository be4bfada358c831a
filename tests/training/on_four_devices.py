"""One run on several devices. `test_data_parallel.py` runs these in a process that has four."""

import dataclasses
import functools
import itertools
import re
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import eqxrl
from algorithms.benchmark.devices import collectives_per_update, memory_per_device
from algorithms.goals.envs import BitFlip
from algorithms.reinforce.reinforce import Reinforce
from eqxrl import blocks
from eqxrl.blocks import collectives, learner, minibatches, normalizers
from eqxrl.experiments.worker import BlockTrainer
from eqxrl.training import data_parallel
from eqxrl.trees import leaves_by_path
from tests.helpers import (
    KEY,
    MORE_AGENTS,
    ROOT,
    SMALL_AGENTS,
    assert_identical,
    assert_same_runs,
    compilations,
)
from tests.python_envs import Cue
from tests.toy_envs import ContinuousMatch, Match


def mesh(devices):
    return jax.make_mesh((devices,), ("envs",), devices=jax.devices()[:devices])


def assert_close(first, second):
    first, second = (leaves_by_path((each.state, each.metrics)) for each in (first, second))
    assert first.keys() == second.keys()
    for path, expected in first.items():
        if not path.endswith("mean_error"):  # which is the rounding itself
            np.testing.assert_allclose(second[path], expected, 1e-3, 1e-4, err_msg=path)


ONE_MINIBATCH = {"total_timesteps": 1024, "num_envs": 8, "num_steps": 32, "num_minibatches": 1}
ONE_MINIBATCH |= {"hidden_sizes": (8,), "normalize_obs": True, "normalize_reward": True}


class Slippery(eqxrl.AbstractEnv):
    """A walk whose steps are random, and now and then invalid. It has a `scan` of its own."""

    action_space = eqxrl.Discrete(2)

    def reset(self, key):
        place = jax.random.normal(key, (2,))
        return 100 + place, place

    def step(self, place, action, key):
        noise = jax.random.normal(key, (3, 2))
        drift, _ = jax.lax.scan(lambda total, row: (total + row / 3, None), jnp.zeros(2), noise)
        place = place + drift + action - 0.5
        reward = jnp.where(noise[0, 0] > 1.5, jnp.nan, place[0])
        return eqxrl.EnvStep(100 + place, place, reward, place[0] > 2, place[1] > 2)


class WithBatchNorm(eqx.Module):
    norm: eqx.nn.BatchNorm
    head: eqx.nn.Linear

    def __init__(self, observation_space, action_space, *, key):
        self.norm = eqx.nn.BatchNorm(4, "batch", mode="batch")
        self.head = eqx.nn.Linear(4, 2, key=key)

    def __call__(self, obs, state):
        features, state = self.norm(obs, state)
        return self.head(features), state


@functools.cache
def on_one_device(name):
    own_network = ONE_MINIBATCH | {"network": WithBatchNorm, "hidden_sizes": None}
    agent = {
        "ppo": lambda: eqxrl.PPO(Slippery(), **ONE_MINIBATCH, lr=0.01, target_kl=0.002),
        "continuous": lambda: eqxrl.PPO(
            eqxrl.randomize("Pendulum-v1", g="uniform(5,15)"), **ONE_MINIBATCH, memory="gru"
        ),
        "pqn": lambda: eqxrl.PQN(Slippery(), **ONE_MINIBATCH, norm="batch"),
        "window": lambda: eqxrl.PQN("CartPole-v1", **ONE_MINIBATCH, memory="gru", memory_window=4),
        "batch norm": lambda: eqxrl.PQN("CartPole-v1", **own_network),
    }[name]()
    return agent, eqxrl.train(agent, KEY)


class TestProof:
    @pytest.mark.parametrize(
        ("name", "devices"),
        [
            *itertools.product(["ppo", "pqn"], [2, 4]),
            ("continuous", 2),
            ("window", 2),
            ("batch norm", 2),
        ],
    )
    def test_one_minibatch_ends_as_on_one_device(self, name, devices):
        agent, expected = on_one_device(name)
        assert_close(expected, eqxrl.train(agent, KEY, mesh=mesh(devices)))

    @pytest.mark.parametrize(
        ("module", "name", "fault", "caught_by"),
        [
            (learner, "mean_over_devices", collectives.sum_over_devices, AssertionError),
            (jax.lax, "dynamic_slice_in_dim", None, AssertionError),
            (minibatches, "pooled_moments", lambda *own: own, AssertionError),
            (normalizers, "pooled_moments", lambda *own: own, eqxrl.InputError),
        ],
        ids=["summed gradient", "shared keys", "unpooled advantages", "unpooled statistics"],
    )
    def test_a_planted_fault_is_caught(self, module, name, fault, caught_by, monkeypatch):
        class Untraced(eqxrl.PPO):
            pass

        agent, expected = on_one_device("ppo")
        agent = Untraced(**{x.name: getattr(agent, x.name) for x in dataclasses.fields(agent)})
        if fault is None:  # every device takes the first envs' numbers
            fault = lambda x, _, size, axis: jax.lax.slice_in_dim(x, 0, size, axis=axis)  # noqa: E731
        monkeypatch.setattr(module, name, fault)
        with pytest.raises(caught_by, match=r"Not equal to tolerance|would differ between them"):
            assert_close(expected, eqxrl.train(agent, KEY, mesh=mesh(2)))


def split(agent, devices=2):
    """Traces the run, which is when it would be refused."""
    return jax.eval_shape(functools.partial(eqxrl.train, agent, mesh=mesh(devices)), KEY)


class TestAgents:
    @pytest.mark.parametrize("name", [*SMALL_AGENTS, *MORE_AGENTS])
    def test_each_can_be_split(self, name):
        continuous = re.search("td3|^sac|droq|simba|tqc|crossq", name)
        agent = (SMALL_AGENTS | MORE_AGENTS)[name](ContinuousMatch() if continuous else Match())
        assert split(agent).state.collector.envs.returns.shape == (agent.num_envs,)

    def test_so_can_the_manuals_changed_algorithms(self):
        text = (ROOT / "docs/research.md").read_text(encoding="utf-8")
        examples = {"__name__": __name__}
        for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
            if "class " in block:
                exec(re.split(r"\n(?:agent|result) = ", block)[0], examples)
        for name in ("RND", "Resetting", "Combined"):
            assert "loss" in split(examples[name]("CartPole-v1")).metrics

    @pytest.mark.parametrize(
        ("make", "env"),
        [
            (SMALL_AGENTS["ppo"], Match()),
            (SMALL_AGENTS["dqn"], Match()),
            (SMALL_AGENTS["sac"], ContinuousMatch()),
            (functools.partial(Reinforce, total_timesteps=12_800, num_steps=16), Match()),
        ],
        ids=["ppo", "dqn", "sac", "own"],
    )
    def test_it_learns(self, make, env):
        result = eqxrl.train(make(env), KEY, mesh=mesh(2))
        assert result.metrics["episodes"].sum() == 12_800
        assert eqxrl.evaluate(result.policy, env, KEY).mean() == 1

    def test_schedules_count_the_steps_of_all_devices(self):
        agent = SMALL_AGENTS["dqn"](Match(), training_interval=3, learning_starts=8000)
        one, four = (eqxrl.train(agent, KEY, mesh=each) for each in (None, mesh(4)))
        np.testing.assert_allclose(four.metrics["epsilon"], one.metrics["epsilon"], 1e-5)
        updates = [optax.tree.get(x.state.learner.optimizer_state, "count") for x in (one, four)]
        assert updates == [1600, 1600]

    def test_a_small_share_of_demonstrations_is_not_rounded_away(self):
        zeros, flags = jnp.zeros(8), jnp.zeros(8, bool)
        batch = blocks.ReplayBatch(zeros, zeros, zeros, zeros, flags, flags, invalid=flags)

        def mix(_):
            return blocks.with_demonstrations(batch, batch, 0.05).is_demonstration

        assert jax.vmap(mix, axis_name=collectives.DEVICES)(jnp.arange(4)).sum() == 2

    def test_devices_draw_their_own_noise(self):
        class Noting(Reinforce):
            def init(self, key):
                return super().init(key), jnp.zeros(self.num_envs)

            def step(self, state, iteration, key):
                state, report = super().step(state[0], iteration, key)
                return (state, jax.random.uniform(key, (self.num_envs,))), report

            def policy(self, state):
                return super().policy(state[0])

        result = eqxrl.train(Noting(Match(), total_timesteps=1024), KEY, mesh=mesh(4))
        assert len(np.unique(result.state[1])) == 8


class Counting(NamedTuple):
    inner: tuple
    total: float


class WithTotal(Reinforce):
    pools: bool = False

    def init(self, key):
        return Counting(super().init(key), 0.0)

    def step(self, state, iteration, key):
        inner, report = super().step(state.inner, iteration, key)
        seen = report.episodes.returns.sum()
        seen = blocks.sum_over_devices(seen) if self.pools else seen
        return Counting(inner, state.total + seen), report

    def policy(self, state):
        return super().policy(state.inner)


class OwnSchedule(Reinforce):
    def step(self, state, iteration, key):
        lr = jnp.where(iteration * self.steps_per_iteration < 10_000, 0.0, self.lr)
        return Reinforce.step(dataclasses.replace(self, lr=lr), state, iteration, key)


class CountsSteps(Reinforce):
    of_all_devices: bool = False

    def step(self, state, iteration, key):
        state, report = super().step(state, iteration, key)
        steps = (iteration * self.num_steps + jnp.arange(self.num_steps)) * self.num_envs
        steps *= blocks.device_count() if self.of_all_devices else 1
        return state, eqxrl.Report(report.episodes, {"steps": steps})


class FixedRollout(Reinforce):
    steps_per_iteration = 1024

    def step(self, state, iteration, key):
        longer = dataclasses.replace(self, num_steps=1024 // self.num_envs)
        return Reinforce.step(longer, state, iteration, key)


class Branching(Reinforce):
    by_when: bool = False

    def step(self, state, iteration, key):
        state, report = super().step(state, iteration, key)
        ended, returns = report.episodes.ended, report.episodes.returns
        mean, nan = lambda _: blocks.valid_mean(returns, ~ended), jnp.float32(jnp.nan)
        if self.by_when:
            seen = blocks.when(ended.any(), mean, nan)
        else:
            seen = jax.lax.cond(ended.any(), mean, lambda same: same, nan)
        return state, eqxrl.Report(report.episodes, {"seen": seen})


class FixedShape(Reinforce):
    def step(self, state, iteration, key):
        state, report = super().step(state, iteration, key)
        return state, eqxrl.Report(report.episodes, {"x": report.episodes.returns.reshape(1024)})


class TestRefusals:
    @pytest.mark.parametrize(
        ("make", "cause"),
        [
            (lambda: eqxrl.PPO(Match(), num_envs=5), "num_envs=5 is their total, and must be a"),
            (lambda: eqxrl.DQN(Match(), batch_size=33), "batch_size=33 is their total"),
            (lambda: eqxrl.DQN(Match(), buffer_size=999), "buffer_size=999 is their total"),
            (lambda: eqxrl.PPO(Match(), memory="gru"), "must divide each device's batch"),
            (lambda: eqxrl.PPO(Cue), "runs in Python"),
            (lambda: WithTotal(Match()), "its state's 'total' would differ between them"),
            (lambda: OwnSchedule(Match()), r"a schedule at .*on_four_devices.py:\d+"),
            (lambda: CountsSteps(Match()), r"a schedule at .*on_four_devices.py:\d+"),
            (lambda: FixedRollout(Match()), "must be in proportion to num_envs"),
            (lambda: Branching(Match()), r"the branch or loop at .*on_four_devices.py:\d+"),
            (lambda: FixedShape(Match()), "with num_envs=4 on each, it raises: cannot reshape"),
        ],
    )
    def test_an_agent_is_refused_by_name_before_it_compiles(self, make, cause, tmp_path):
        agent = make()
        refusal = f"{type(agent).__name__} cannot be split over 2 devices: .*{cause}"
        with compilations() as seen, pytest.raises(eqxrl.InputError, match=refusal):
            eqxrl.run(agent, devices_per_run=2, out=tmp_path / "run")
        assert not {"jit(_start)", "jit(_advance)"} & set(seen)
        assert not (tmp_path / "run").exists()

    def test_a_pooled_statistic_is_accepted(self):
        result = eqxrl.train(
            WithTotal(Match(), total_timesteps=1024, pools=True), KEY, mesh=mesh(2)
        )
        assert result.state.total == pytest.approx(1024 * result.metrics["episode_return"][0])

    def test_what_the_errors_advise_is_accepted(self):
        assert "steps" in split(CountsSteps(Match(), of_all_devices=True)).metrics
        assert "loss" in split(Reinforce(Match()), devices=1).metrics
        agent = Branching("CartPole-v1", num_envs=2, num_steps=4, total_timesteps=400, by_when=True)
        metrics = eqxrl.train(agent, KEY, mesh=mesh(2)).metrics
        np.testing.assert_allclose(metrics["seen"], metrics["episode_return"])

    def test_too_few_devices_and_a_population(self):
        agent = SMALL_AGENTS["ppo"](Match())
        with pytest.raises(eqxrl.InputError, match="devices_per_run=8: JAX has only 4 devices"):
            eqxrl.run(agent, devices_per_run=8)
        with pytest.raises(eqxrl.InputError, match="pbt_rounds: needs devices_per_run=1"):
            eqxrl.run(agent, devices_per_run=2, sweep={"lr": [0.1, 0.2]}, pbt_rounds=2)
        with pytest.raises(eqxrl.InputError, match="mesh=2: must be a mesh"):
            eqxrl.train(agent, KEY, mesh=2)
        with jax.set_mesh(mesh(2)), pytest.raises(eqxrl.InputError, match="outside of jax"):
            eqxrl.train(agent, KEY, mesh=mesh(2))


class Camera(eqxrl.AbstractEnv):
    """Its pixels count up from a random start. It is large enough for a pool of resets."""

    action_space = eqxrl.Discrete(2)

    def reset(self, key):
        state = jax.random.randint(key, (), 0, 200), jax.random.key(0)
        return jnp.full((9, 9), state[0], jnp.uint8), state

    def step(self, state, action, key):
        obs, ends = jnp.full((9, 9), state[0] + 1, jnp.uint8), jax.random.bernoulli(key, 0.03)
        return eqxrl.EnvStep(obs, (state[0] + 1, key), 1.0 * action, ends, state[0] > 250)


WITH_ALL_BLOCKS = SMALL_AGENTS["dqn"](
    Camera(), total_timesteps=4000, frame_stack=2, prioritized=True, hidden_sizes=(4,), lr=1e-4
)


def stopped(step, **options):
    def interrupt(chunk):
        if chunk.step >= step:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        eqxrl.run(WITH_ALL_BLOCKS, callback=interrupt, **options)


def assert_replay_is_whole(replay):
    batch = replay.sample(KEY, 500)
    assert len(np.unique(batch.slots % 8)) == 8
    np.testing.assert_array_equal(batch.next_obs[:, 0], batch.obs[:, 1])
    np.testing.assert_array_equal(batch.next_obs[:, 1], batch.obs[:, 1] + 1)
    np.testing.assert_array_equal(batch.reward, batch.action)


class TestStates:
    def test_spreading_a_state_and_gathering_it_changes_nothing(self):
        hindsight = SMALL_AGENTS["dqn"](BitFlip(4), total_timesteps=2000, hindsight=True)
        for agent in (WITH_ALL_BLOCKS, hindsight):
            state = eqxrl.train(agent, KEY, mesh=mesh(4)).state
            on_two = data_parallel.mesh_of(jax.devices()[:2])
            sharded = data_parallel.start(agent, state, KEY, 1, on_two).state
            assert_identical(sharded.whole().replay.ring, state.replay.ring)
            assert state.replay.ring.slots.reward.addressable_data(0).shape == (250,)

    def test_a_state_goes_on_with_any_number_of_devices(self):
        result = None
        for piece, devices in enumerate([mesh(4), mesh(2), None]):
            state = result and result.state
            result = eqxrl.train(
                WITH_ALL_BLOCKS, KEY, state=state, piece=piece, pieces=5, mesh=devices
            )
            assert_replay_is_whole(result.state.replay)

    def test_a_run_resumes_bit_for_bit_and_on_other_devices(self, tmp_path, caplog):
        options = {"seeds": 2, "block_width": 2, "eval_episodes": 2, "eval_points": 5}
        options |= {"snapshots": 1, "keep_state": True, "devices_per_run": 2}
        unbroken = eqxrl.run(WITH_ALL_BLOCKS, out=tmp_path / "unbroken", **options)
        for name in ("same", "other"):
            stopped(1600, out=tmp_path / name, **options)
        resumed = eqxrl.run(WITH_ALL_BLOCKS, out=tmp_path / "same", resume=True, **options)
        assert_same_runs(resumed, unbroken)
        assert "bit-identical" not in caplog.text

        options |= {"devices_per_run": 1, "out": tmp_path / "other", "resume": True}
        moved = eqxrl.run(WITH_ALL_BLOCKS, **options)
        assert "will not be bit-identical" in caplog.text
        assert_identical(moved[0, 1].metrics["loss"][:4], unbroken[0, 1].metrics["loss"][:4])
        assert np.isfinite(moved[0, 1].metrics["loss"][4:]).all()

    def test_blocks_use_the_devices_that_are_left(self, monkeypatch):
        meshes, advance = set(), BlockTrainer.advance

        def noting(trainer):
            meshes.add(tuple(device.id for device in trainer._mesh.devices))
            advance(trainer)

        monkeypatch.setattr(BlockTrainer, "advance", noting)
        agent, expected = on_one_device("ppo")
        runs = eqxrl.run(agent, sweep={"lr": [0.01, 0.02]}, devices_per_run=2)
        assert meshes == {(0, 1), (2, 3)}
        np.testing.assert_allclose(runs[0, 0].metrics["loss"], expected.metrics["loss"], 1e-3)

    def test_a_run_that_is_not_evaluated_finishes_on_any_device(self):
        agent = SMALL_AGENTS["ppo"](Match(), total_timesteps=128, hidden_sizes=())
        assert [run.status for run in eqxrl.run(agent, seeds=2)] == ["finished"] * 2


class TestCosts:
    def test_an_update_of_ppo_takes_two_collectives(self):
        assert len(collectives_per_update(eqxrl.PPO("CartPole-v1"), 2)) == 2

    def test_each_device_holds_its_share(self):
        agent = eqxrl.DQN("CartPole-v1", num_envs=8, buffer_size=10**6)
        assert memory_per_device(agent, 4) < 1.1 / 4 * memory_per_device(agent, 1)
