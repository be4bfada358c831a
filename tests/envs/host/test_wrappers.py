"""What goes wrong in people's own Python envs, and what they are told of it."""

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium import spaces

import eqxrl
from tests.envs.host.helpers import by_env, play
from tests.helpers import KEY
from tests.python_envs import Cue


def changed(change):
    """`Cue`, whose steps give `change(*step)`."""

    class Changed(Cue):
        def step(self, action):
            return change(*super().step(action))

    return Changed


def showing(value, dtype):
    class Showing(Cue):
        observation_space = spaces.Box(0, np.iinfo(dtype).max, (1,), dtype)

        def cue(self):
            return (super().cue() > 0) * value

    return Showing


class MaskedAtFirst(Cue):
    mask = (1, 0)

    def reset(self, **how):
        return super().reset(**how)[0], {"action_mask": self.mask}


class ShortMask(MaskedAtFirst):
    mask = (1,)


class Reseeding(Cue):
    """Only its first episode, which is long, follows from the seed."""

    def reset(self, *, seed=None, options=None):
        self.np_random, self.time = np.random.default_rng(seed), -30
        return self.cue(), {}


class SeedingAll(Cue):
    def reset(self, *, seed=None, options=None):
        if seed is not None:
            np.random.seed(seed)  # noqa: NPY002
            self.np_random = np.random
        return super().reset()


@pytest.mark.parametrize(
    ("env", "finding"),
    [
        (changed(lambda *step: step[:4]), "step must return (observation, reward, terminated,"),
        (changed(lambda obs, _, *rest: (obs, [1, 2], *rest)), "one number, not of shape (2,)"),
        (changed(lambda *step: (*step[:4], {"action_mask": [1, 0]})), "action_mask only at times"),
        (MaskedAtFirst, "action_mask only at times"),
        (ShortMask, "each of the 2 actions, and has 1"),
        (showing(261, np.int8), "do not fit int8"),
        (showing(2**32 + 5, np.int64), "does not fit JAX's 32 bits"),
        (Reseeding, "not reproducible"),
        (SeedingAll, "all its copies share"),
    ],
)
def test_check_env_names_the_fault(env, finding):
    [found] = eqxrl.check_env(env)
    assert finding in found


def test_integers_that_fit_pass_in_a_wider_space():
    assert eqxrl.check_env(showing(2**31 - 1, np.int64)) == []


class Centred(gymnasium.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.seen = gymnasium.wrappers.utils.RunningMeanStd(shape=(1,))

    def observation(self, obs):
        self.seen.update(obs[None])
        return obs - self.seen.mean


@pytest.mark.parametrize(
    "wrap", [gymnasium.wrappers.NormalizeObservation, gymnasium.wrappers.NormalizeReward, Centred]
)
def test_a_wrapper_that_keeps_statistics_is_refused(wrap):
    message = f"its {wrap.__name__} keeps running statistics.* normalize_obs or normalize_reward"
    with pytest.raises(eqxrl.InputError, match=message):
        eqxrl.make_env(lambda: gymnasium.wrappers.TimeLimit(wrap(Cue()), 3))


def test_statistics_that_are_frozen_are_part_of_the_env():
    def frozen():
        env = gymnasium.wrappers.NormalizeObservation(Cue())
        env.obs_rms.mean[:], env.update_running_mean = -10, False
        return env

    steps, _ = play(eqxrl.make_env(frozen, info_keys=[]), by_env([0, 0]))
    assert (abs(steps.obs - 10) <= 1).all()


class Pixels(Cue):
    observation_space = spaces.Box(0, 255, (4, 4), np.uint8)

    def cue(self):
        super().cue()
        return self.np_random.integers(256, size=(4, 4), dtype=np.uint8)


def stacked():
    return gymnasium.wrappers.FrameStackObservation(Pixels(), 4)


class Declaring(gymnasium.Wrapper):
    def __init__(self, env, stacked_frames):
        super().__init__(env)
        self.stacked_frames = stacked_frames


class Reversed(gymnasium.Wrapper):
    def reset(self, **how):
        return self.env.reset(**how)[0][:, ::-1], {}

    def step(self, action):
        obs, *rest = self.env.step(action)
        return obs[::-1], *rest


def transposed(env):
    return gymnasium.wrappers.TransformObservation(env, np.transpose, env.observation_space)


@pytest.mark.parametrize(
    ("make", "depth"),
    [
        (Pixels, 1),
        (lambda: gymnasium.wrappers.TimeLimit(stacked(), 3), 4),
        (lambda: Declaring(transposed(transposed(stacked())), 4), 4),
        (lambda: Declaring(stacked(), 1), 1),
        (lambda: transposed(stacked()), 1),
        (lambda: transposed(Declaring(stacked(), 4)), 1),
        (lambda: Reversed(stacked()), 1),
        (lambda: gymnasium.wrappers.ClipReward(stacked(), 0, 1), 4),
        (lambda: gymnasium.wrappers.MaxAndSkipObservation(stacked(), 2), 1),
        (lambda: gymnasium.wrappers.MaxAndSkipObservation(Declaring(stacked(), 4), 2), 1),
    ],
)
def test_an_env_tells_of_its_stack_unless_a_wrapper_changes_it(make, depth):
    assert eqxrl.make_env(make).stacked_frames == depth


@pytest.mark.parametrize(
    "make", [lambda: Declaring(Reversed(stacked()), 4), lambda: Declaring(stacked(), 3)]
)
def test_a_stack_that_replay_could_not_give_back_is_refused(make):
    [found] = eqxrl.check_env(make)
    assert "frames, oldest first, and does not" in found


def test_replay_keeps_each_frame_of_a_stack_once():
    def replay_bytes(depth):
        agent = eqxrl.DQN(lambda: Declaring(stacked(), depth), buffer_size=20_000)
        leaves = jax.tree.leaves(jax.eval_shape(agent.init, KEY).replay)
        return sum(leaf.size for leaf in leaves if leaf.dtype == np.uint8)

    assert replay_bytes(4) < 1.2 * 20_000 * 16 < 20_000 * 4 * 16 <= replay_bytes(1)
