"""What goes wrong in people's own Python envs, and what they are told of it."""

import contextlib
import functools
import itertools
import multiprocessing
import threading

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium import spaces

import eqxrl
from eqxrl.envs.host import calls
from eqxrl.envs.host.calls import own_errors
from eqxrl.envs.host.session import Row, play_unguarded
from tests.envs.host.test_python_envs import by_env, play
from tests.helpers import KEY
from tests.python_envs import FAULTS, LIVE, Counted, Cue, Echo, Homebound, SimulatorError, give_up


@pytest.fixture(autouse=True)
def _nothing_stays_open():
    yield
    assert not LIVE
    assert not multiprocessing.active_children()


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
        (Reseeding, "no run will repeat"),
        (SeedingAll, "all its copies share"),
    ],
)
def test_check_env_names_the_fault(env, finding):
    [found] = eqxrl.check_env(env)
    assert finding in found


def test_integers_that_fit_pass_in_a_wider_space():
    assert eqxrl.check_env(showing(2**31 - 1, np.int64)) == []


class Replaying(Counted):
    """Shows these observations in turn, across episodes of two steps."""

    action_space = spaces.Discrete(1)

    def __init__(self, space, shown, terminates=False):
        super().__init__()
        self.terminates = terminates
        self.observation_space, self.shown = space, itertools.cycle(shown)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return next(self.shown), {}

    def step(self, action):
        self.time += 1
        over = self.time == 2
        return next(self.shown), 0.0, over and self.terminates, over and not self.terminates, {}


@pytest.mark.parametrize("place", range(4), ids=["start", "step", "truncated", "later_start"])
@pytest.mark.parametrize(
    ("space", "inside", "outside", "message"),
    [
        (spaces.Discrete(3, start=1), 3, 4, r"Discrete\(3, start=1\): it holds 4"),
        (spaces.Discrete(3, start=1), 1, 0, "it holds 0"),
        (spaces.Discrete(3), 2, 2**32, "it holds 4294967296"),
        (
            spaces.Dict(x=spaces.Discrete(9), y=spaces.Tuple([spaces.MultiDiscrete([4, 2])])),
            {"x": 8, "y": ([3, 1],)},
            {"x": 8, "y": ([3, 2],)},
            r"observation's y/0 leaves its space, MultiDiscrete\(\[4 2\]\): it holds 2",
        ),
    ],
    ids=["above", "below", "wrapping", "nested"],
)
def test_a_category_outside_its_space_is_refused(space, inside, outside, message, place):
    def play_an_episode(shown):
        env = eqxrl.make_env(functools.partial(Replaying, space, shown), info_keys=[])
        with contextlib.closing(play_unguarded(env, [0], 1, lambda *_: np.int32([0]))) as steps:
            return len(list(itertools.islice(steps, 4)))

    assert play_an_episode([inside]) == 4
    with pytest.raises(eqxrl.InputError, match=message):
        play_an_episode([inside] * place + [outside] + [inside] * 4)


def test_a_compiled_program_stops_at_a_stray_category():
    env = eqxrl.make_env(lambda: Replaying(spaces.Discrete(3), [0] * 7 + [3]), info_keys=[])
    with pytest.raises(eqxrl.InputError, match="leaves its space"), own_errors():
        jax.block_until_ready(play(env, by_env([0] * 6)))


def test_a_terminated_step_may_reach_any_category():
    def showing(*shown):
        return eqxrl.make_env(lambda: Replaying(spaces.Discrete(3), shown, True), info_keys=[])

    assert np.sum(play(showing(0, 1, 3), by_env([0] * 6))[0].terminated) == 3
    with contextlib.closing(
        play_unguarded(showing(0, 1, 3), [0], 1, lambda *_: np.int32([0]))
    ) as steps:
        assert [seen.obs.item() for seen in itertools.islice(steps, 4)] == [0, 1, 3, 1]
    with pytest.raises(eqxrl.InputError, match="leaves its space"), own_errors():
        jax.block_until_ready(play(showing(0, 3, 1), by_env([0] * 6)))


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


class Screen(Cue):
    observation_space = spaces.Box(0, 255, (4, 4), np.uint8)

    def cue(self):
        super().cue()
        return self.np_random.integers(256, size=(4, 4), dtype=np.uint8)


def stacked():
    return gymnasium.wrappers.FrameStackObservation(Screen(), 4)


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
        (Screen, 1),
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


class Masked(Echo):
    def action_masks(self):
        return np.array([[1, 0, 1], [0, 1, 1]])


@pytest.mark.parametrize(
    "space",
    [
        spaces.MultiDiscrete([2, 3]),
        spaces.Tuple([spaces.Discrete(2), spaces.Discrete(3)]),
        spaces.Box(0, np.array([1, 2]), dtype=np.int16),
    ],
)
def test_a_mask_binds_any_discrete_actions_and_may_be_padded(space):
    class Strict(Masked):
        def step(self, action):
            assert tuple(action) in [(0, 1), (0, 2)]
            return *super().step(action)[:4], {"legal": True}

    env = eqxrl.make_env(lambda: Strict(space))
    steps, _ = play(env, np.array([[[0, 1]]], np.int32))
    assert steps.obs["action_mask"][0, 0].tolist() == [[1, 0, 0], [0, 1, 1]]
    assert env.info_names == ("legal",)  # so the trial episode kept to the mask


def test_a_mask_that_cannot_bind_is_told_of(caplog):
    eqxrl.make_env(lambda: Masked(spaces.Box(0, 1, (3,))))
    assert "its mask is ignored, since its actions are continuous" in caplog.text
    with pytest.raises(eqxrl.InputError, match="mask for a Dict of actions"):
        eqxrl.make_env(lambda: Masked(spaces.Dict(b=spaces.Discrete(2), a=spaces.Discrete(3))))


def test_a_mask_in_the_info_of_envpool_binds():
    pytest.importorskip("envpool")
    env = eqxrl.make_env("envpool/Taxi-v4", max_episode_steps=2)
    steps, _ = play(env, by_env([0, 1, 2], [3, 2, 1]))
    taxi = gymnasium.make("Taxi-v4").unwrapped
    for obs in (steps.obs, steps.next_obs):
        masks = [taxi.action_mask(int(state)) for state in obs["obs"].ravel()]
        np.testing.assert_array_equal(obs["action_mask"].reshape(-1, 6), masks)


def test_an_action_at_a_bound_stays_in_a_box_of_float64():
    space = spaces.Box(-0.1, 0.1, (1,), np.float64)
    env = eqxrl.make_env(functools.partial(Echo, space), info_keys=[])  # which asserts that
    bounds = np.float32([[[-0.1], [0.1]]])
    np.testing.assert_array_equal(play(env, bounds)[0].next_obs, bounds)
    with contextlib.closing(play_unguarded(env, [0], 2, lambda *_: bounds[0])) as steps:
        assert list(itertools.islice(steps, 2))[1].obs.tolist() == [[-0.1], [0.1]]


def test_the_other_copies_are_closed_if_one_cannot_be_built():
    env = eqxrl.make_env(lambda: give_up() if len(LIVE) == 2 else Cue(), info_keys=[])
    with pytest.raises(SimulatorError), own_errors():
        jax.block_until_ready(play(env, by_env([0], [0], [0])))


@pytest.mark.slow
def test_a_constructor_that_raises_in_a_subprocess_is_heard():
    env = eqxrl.make_env(Homebound, subprocesses=True, info_keys=[])
    with pytest.raises(LookupError, match="no licence is left"), own_errors():
        jax.block_until_ready(play(env, by_env([0])))


def test_two_threads_that_step_one_start_get_envs_of_their_own():
    steward = calls.Steward(eqxrl.make_env(Cue), 1, None)
    start, entropy = np.zeros(calls.WORDS, np.uint32), np.zeros(2, np.uint32)
    obs, table = [np.zeros((1, 1), np.float32)], np.zeros((len(Row), 1), np.float32)
    steward.open(start, entropy, obs)
    both = start.copy(), start.copy()

    def step(ticket):
        steward.step(ticket, entropy, [np.zeros(1, int)], None, obs, obs, table)

    other = threading.Thread(target=step, args=[both[1]])
    FAULTS[Counted.steps + 1] = lambda: (other.start(), other.join())  # in the midst of a step
    step(both[0])
    sessions = {ticket[calls.Word.SESSION] for ticket in both}
    calls.close(sessions)
    assert len(sessions) == 2


def make(Size, code: str = "", part: int | str = 1, limit=5, m=1.0, M=2.0, table=None):
    return Cue()


def test_a_parameter_takes_what_its_signature_allows():
    env = eqxrl.make_env(make, size="3", code="0700", part="torso", limit="null")
    assert env.changes.values == {"Size": 3, "code": "0700", "part": "torso", "limit": None}
    assert eqxrl.make_env(make, **env.params) == env
    assert eqxrl.make_env("gymnasium/FrozenLake-v1", map_name=None).params["map_name"] is None


def test_a_parameter_may_be_an_object_that_cannot_be_compared():
    class Frame:
        def __eq__(self, other):
            return np.ones(2, bool)

    env = eqxrl.make_env(make, size=1, table=Frame())
    assert eqxrl.make_env(env) == env != env.with_params(table=Frame())


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"m": 3}, "m and M differ only in letter case"),
        ({"table.rows": 3}, "cannot be set entry by entry"),
        ({"table": "<DataFrame>"}, "label of an object"),
        ({"limit": "many"}, "must be a whole number"),
    ],
)
def test_a_parameter_that_could_be_misread_is_refused(params, message):
    with pytest.raises(eqxrl.InputError, match=message):
        eqxrl.make_env(make, size=1, **params)
