import functools

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import eqxrl
from algorithms.goals.envs import BitFlip, Reach
from eqxrl import blocks
from eqxrl.envs.goals import outcomes
from tests.helpers import KEY, MORE_AGENTS, SMALL_AGENTS, slow

NUM_ENVS, ROWS, GAMMA = 3, 7, 0.5


class Counter(eqxrl.AbstractEnv):
    """Only its rules are used. A goal is a number that names one step of one env."""

    action_space = eqxrl.Discrete(2)

    def reset(self, key):
        return {"achieved_goal": jnp.zeros(1), "desired_goal": jnp.zeros(1)}, 0

    def step(self, state, action, key):
        raise NotImplementedError

    def compute_reward(self, achieved, desired, info):
        return desired - achieved + 1


class EndingCounter(Counter):
    def compute_terminated(self, achieved, desired, info):
        return achieved == desired


def made_up_steps(count):
    """Episodes of all lengths. The last env's outlasts the ring."""
    random = np.random.default_rng(0)
    number = (1000 * np.arange(NUM_ENVS) + np.arange(count)[:, None]).astype(np.float32)
    terminated, truncated, invalid = random.random((3, count, NUM_ENVS)) < [0.3, 0.1, 0]
    obs, next_obs = (
        {"achieved_goal": x[..., None], "desired_goal": np.full((count, NUM_ENVS, 1), -1, "f")}
        for x in (number - 1, number)
    )
    action = np.zeros(number.shape, np.int32)
    return blocks.Transition(
        obs, action, 0 * number, next_obs, terminated, truncated, None, invalid
    )


def possible_samples(steps, added, n_step, ends_at_goal):
    """In plain Python, all that a relabelled sample may be."""
    possible, ended = set(), steps.terminated | steps.truncated
    for env in range(NUM_ENVS):
        for start in range(max(added - ROWS, 0), added):
            if steps.invalid[start, env]:
                continue
            last = start
            while last + 1 < added and not (ended[last, env] or steps.invalid[last + 1, env]):
                last += 1
            for goal in range(start, last + 1):
                stop = min(start + n_step - 1, goal if ends_at_goal else last)
                span = range(start, stop + 1)
                reward = sum(GAMMA ** (at - start) * (goal - at + 1) for at in span)
                terminated = stop == goal if ends_at_goal else steps.terminated[stop, env]
                numbers = (1000 * env + at for at in (start, goal, stop))
                possible.add((*numbers, reward, bool(terminated), GAMMA ** len(span)))
    return possible


@pytest.mark.parametrize(
    ("env", "n_step", "prioritized"),
    [(EndingCounter(), 1, False), (EndingCounter(), 3, True), slow(Counter(), 3, False)],
)
def test_relabelled_samples_are_those_that_plain_python_gives(env, n_step, prioritized):
    steps = made_up_steps(25)
    replay = blocks.Replay.init(jax.tree.map(lambda x: jnp.asarray(x[0]), steps), ROWS * NUM_ENVS)
    replay = blocks.PrioritizedReplay.init(replay) if prioritized else replay
    replay, span = blocks.HindsightReplay.init(replay), {"gamma": GAMMA, "n_step": n_step}

    @jax.jit
    def add_and_sample(replay, step):
        replay = replay.add(step)
        batch = replay.sample(KEY, 4000, **span)
        return replay, batch, replay.relabel(batch, env, jax.random.key(1), **span)

    for added in range(1, 26):
        replay, plain, batch = add_and_sample(replay, jax.tree.map(lambda x: x[added - 1], steps))  # noqa: B023
        plain, batch = jax.device_get((plain, batch))
        goal = batch.obs["desired_goal"][:, 0]
        np.testing.assert_array_equal(batch.next_obs["desired_goal"][:, 0], goal)
        start, stop = batch.obs["achieved_goal"][:, 0] + 1, batch.next_obs["achieved_goal"][:, 0]
        found = np.c_[start, goal, stop, batch.reward, batch.terminated, batch.discount][goal >= 0]
        expected = possible_samples(steps, added, n_step, isinstance(env, EndingCounter))
        assert set(map(tuple, found.tolist())) == expected
        assert np.mean(goal >= 0) == pytest.approx(0.8, abs=0.03)
        for name in ("reward", "terminated", "truncated"):
            np.testing.assert_array_equal(*(getattr(x, name)[goal < 0] for x in (plain, batch)))
        np.testing.assert_array_equal(batch.weight, plain.weight)


class Pictured(eqxrl.AbstractEnv):
    """A walk that shows its time and place in an image, and has goals of two discrete entries."""

    action_space = eqxrl.Discrete(2)
    observation_space = property(
        lambda _: {
            "achieved_goal": eqxrl.MultiDiscrete([6, 6]),
            "desired_goal": eqxrl.MultiDiscrete([6, 6]),
            "image": eqxrl.Box(0, 255, (2, 2), np.uint8),
        }
    )

    def observe(self, place):
        image = jnp.stack([place, place]).astype(jnp.uint8)
        return {"achieved_goal": place, "desired_goal": jnp.array([0, 5]), "image": image}

    def reset(self, key):
        return self.observe(jnp.zeros(2, int)), jnp.zeros(2, int)

    def step(self, state, action, key):
        place = state + jnp.array([1, action])
        return eqxrl.EnvStep(self.observe(place), place, 0, False, place[0] == 5)

    def compute_reward(self, achieved, desired, info):
        assert achieved.shape == desired.shape == (2,)
        return jnp.all(achieved == desired)


@pytest.mark.slow
def test_a_new_goal_fills_every_frame_of_a_stack():
    settings = {"hindsight": True, "frame_stack": 3, "total_timesteps": 800}
    agent = SMALL_AGENTS["dqn"](Pictured(), **settings)
    state = eqxrl.train(agent, KEY).state
    assert isinstance(state.replay.steps, blocks.FrameReplay)
    batch = state.replay.relabel(state.replay.sample(KEY, 200), agent.env, KEY)
    goals = np.reshape(batch.obs["desired_goal"], (200, 3, 2))
    reached = np.asarray(batch.next_obs["image"][:, -1, 0])
    assert (goals == goals[:, :1]).all()
    relabelled = goals[:, 0, 0] > 0
    assert (goals[relabelled, 0] >= reached[relabelled]).all()
    np.testing.assert_array_equal(batch.reward, (goals[:, 0] == reached).all(axis=1))
    assert 0.2 < batch.reward.mean() < 0.6


class Walk(Counter):
    """It never ends, and each step's goal has the sign of `stride`."""

    stride: float = 1.0

    def step(self, state, action, key):
        obs = {"achieved_goal": jnp.full(1, self.stride), "desired_goal": jnp.zeros(1)}
        return eqxrl.EnvStep(obs, state, 0, False, False)


@pytest.mark.slow
def test_no_goal_comes_from_a_later_piece_on_another_env():
    state = None
    for piece, stride in enumerate([1.0, -1.0]):
        agent = SMALL_AGENTS["dqn"](Walk(stride=stride), hindsight=True, total_timesteps=800)
        state = eqxrl.train(agent, KEY, state=state, piece=piece, pieces=2).state
    batch = jax.jit(lambda: state.replay.relabel(state.replay.sample(KEY, 200), agent.env, KEY))()
    reached, goal = (np.ravel(batch.next_obs[x]) for x in ("achieved_goal", "desired_goal"))
    assert set(reached) == {-1, 1}
    assert set(reached * goal) == {0, 1}


def test_dqn_flips_bits_with_hindsight_and_not_without():
    def success(**settings):
        agent = SMALL_AGENTS["dqn"](BitFlip(bits=10), hidden_sizes=(64,), gamma=0.8, **settings)
        return np.nanmean(eqxrl.train(agent, KEY).metrics["info/success"][-4:])

    assert success(hindsight=True) > 0.8
    assert success() < 0.2


@pytest.mark.slow
@pytest.mark.parametrize("name", ["rainbow", "sac", "prioritized_td3"])
def test_every_family_trains_with_hindsight_and_normalised_observations(name):
    env = BitFlip(bits=4) if name == "rainbow" else Reach()
    make = (SMALL_AGENTS | MORE_AGENTS)[name]
    agent = make(env, hindsight=True, normalize_obs=True, total_timesteps=800)
    result = eqxrl.train(agent, KEY)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(result.policy.network))
    assert isinstance(result.state.replay, blocks.HindsightReplay)


class PythonBits(gymnasium.Env):
    """As in Gymnasium-Robotics's mazes, its reward takes a batch and its termination does not."""

    action_space = spaces.Discrete(6)
    observation_space = spaces.Dict(
        achieved_goal=spaces.MultiBinary(6), desired_goal=spaces.MultiBinary(6)
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        (self.bits, self.goal), self.time = self.np_random.integers(2, size=(2, 6)), 0
        return {"achieved_goal": self.bits, "desired_goal": self.goal}, {}

    def step(self, action):
        self.bits[action] ^= 1
        self.time += 1
        goals = (self.bits, self.goal, {})
        obs, success = {"achieved_goal": self.bits, "desired_goal": self.goal}, {}
        success["is_success"] = self.compute_terminated(*goals)
        return obs, self.compute_reward(*goals), success["is_success"], self.time >= 6, success

    def compute_reward(self, achieved_goal, desired_goal, info):
        return 1.0 * np.all(achieved_goal == desired_goal, axis=-1)

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return bool(np.all(achieved_goal == desired_goal))


@pytest.mark.parametrize("count", [6, 20])
def test_a_python_env_answers_for_each_pair_of_goals(count):
    achieved = jnp.zeros((2, count, 6), jnp.int8)
    desired = achieved.at[0, 1:, 0].set(1).at[1, 2].set(1)
    ask = functools.partial(outcomes, eqxrl.make_env(PythonBits))
    reward, terminated = jax.jit(jax.vmap(ask))(achieved, desired)
    np.testing.assert_array_equal(terminated, (desired == 0).all(axis=-1))
    np.testing.assert_array_equal(reward, terminated)


class WithBonus(PythonBits):
    """Given a batch, its reward has a number for each pair, but the bonus is all or none."""

    def compute_reward(self, achieved_goal, desired_goal, info):
        bonus = 10 * np.array_equal(achieved_goal, desired_goal)
        return bonus - np.sum(achieved_goal != desired_goal, axis=-1)


class NeverEnding(PythonBits):
    def step(self, action):
        obs = {"achieved_goal": self.bits, "desired_goal": self.goal}
        return obs, self.compute_reward(self.bits, self.goal, {}), False, True, {}

    def compute_terminated(self, achieved_goal, desired_goal, info):
        raise NotImplementedError


def test_a_python_method_gets_a_batch_only_if_it_answers_one_rightly():
    achieved, desired = np.zeros((3, 6), np.int8), np.tri(3, 6, -1, np.int8)
    assert outcomes(eqxrl.make_env(WithBonus), achieved, desired)[0].tolist() == [10, -1, -2]
    assert outcomes(eqxrl.make_env(NeverEnding), achieved, desired)[1] is None


def test_a_gymnax_style_env_judges_goals_by_its_present_params():
    class Near:
        default_params = {"radius": 1.0}  # noqa: RUF012

        def action_space(self, params):
            return spaces.Discrete(2)

        def reset(self, key, params):
            return {"achieved_goal": jnp.zeros(()), "desired_goal": jnp.ones(())}, 0

        def step(self, key, state, action, params):
            return *self.reset(key, params), self.compute_reward(0, 1, {}, params), True, {}

        def compute_reward(self, achieved, desired, info, params=default_params):
            return abs(achieved - desired) < params["radius"]

    env = eqxrl.make_env(Near(), radius=3.0)
    assert outcomes(env, np.zeros(2), np.array([2.0, 4.0]))[0].tolist() == [1, 0]


@pytest.mark.slow
def test_values_stay_below_the_prize_on_a_python_env_whose_success_ends_it():
    agent = SMALL_AGENTS["dqn"](PythonBits, hindsight=True, hidden_sizes=(64,), gamma=0.9)
    for run in eqxrl.run(agent, seeds=2, block_width=2, progress=False):
        assert run.last_tenth("info/is_success") > 0.8
        assert run.last_tenth("mean_q") < 1


class ReadsInfo(BitFlip):
    def compute_reward(self, achieved, desired, info):
        return super().compute_reward(achieved, desired, info) - (info or {}).get("cost", 0)


class Tolerant(Reach):
    radius: float = 0.1

    def compute_reward(self, achieved, desired, info):
        return (jnp.linalg.norm(achieved - desired) < self.radius) - 1.0


class WithoutReward(Counter):
    compute_reward = property()


def shifted_bits():
    return gymnasium.wrappers.TransformReward(PythonBits(), lambda reward: reward - 1)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (lambda: "CartPole-v1", "must observe a dict that has achieved_goal and desired_goal"),
        (WithoutReward, r"needs a method compute_reward\(achieved_goal, desired_goal, info\)"),
        (ReadsInfo, r"reads info\['cost'\]"),
        (lambda: shifted_bits, "paid -1.0, and its compute_reward gives 0.0"),
        (lambda: eqxrl.randomize(Tolerant(), radius="uniform(0.1,0.2)"), "radius is drawn anew"),
    ],
)
def test_an_env_whose_goals_cannot_be_swapped_is_refused(env, message):
    def trace():
        agent = SMALL_AGENTS["sac"](env(), hindsight=True)
        jax.eval_shape(lambda: eqxrl.train(agent, KEY).metrics)

    with pytest.raises(eqxrl.InputError, match=message):
        trace()
