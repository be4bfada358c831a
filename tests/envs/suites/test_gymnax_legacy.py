"""Envs and wrappers in the style of gymnax 0.0.x."""

import functools

import chex
import gymnax
import jax
import jax.numpy as jnp
import pytest
from flax import struct
from gymnax.environments import environment, spaces
from gymnax.wrappers.purerl import GymnaxWrapper, LogWrapper

import eqxrl
from tests.blocks.test_blocks import roll_out
from tests.helpers import KEY, SMALL_AGENTS


@struct.dataclass
class Turn:
    turn: int


@struct.dataclass
class Empty:
    pass


@struct.dataclass
class Limited:
    max_steps_in_episode: int = 3


class Bare(environment.Environment):
    """It observes its steps and ends after three. It has no `time`, limit or optional hook."""

    state_class = Turn

    def action_space(self, params=None):
        return spaces.Discrete(2)

    def reset_env(self, key, params):
        return jnp.zeros(1), self.state_class(0)

    def step_env(self, key, state, action, params):
        turn = jax.tree.leaves(state)[0] + 1
        reward, done = self.pay(turn, action, params), self.ends(turn, params)
        return self.show(turn, params), self.state_class(turn), reward, done, {"level": "easy"}

    def show(self, turn, params):
        return jnp.full(1, turn, float)

    def pay(self, turn, action, params):
        return 1.0 * action

    def ends(self, turn, params):
        return turn >= 3


class Discounting(Bare):
    """`discount` used to ask `is_terminal`."""

    default_params = Empty()

    def is_terminal(self, state, params):
        return state.turn >= 3

    def step_env(self, key, state, action, params):
        obs, state, reward, done, _ = super().step_env(key, state, action, params)
        return obs, state, reward, done, {"discount": self.discount(state, params)}


class Timed(Bare):
    """Its parameters are gymnax's base class, whose limit is 1."""

    state_class = environment.EnvState


class Inheriting(Timed):
    @chex.dataclass(frozen=True)
    class Params(environment.EnvParams):
        gravity: float = 9.8

    default_params = property(lambda self: self.Params())


class Folding(Bare):
    default_params = Limited()

    def ends(self, turn, params):
        return turn >= params.max_steps_in_episode


class TimedFolding(Folding):
    state_class = environment.EnvState


class FoldingItsOwn(Discounting):
    def __init__(self):
        self.max_steps_in_episode = 3

    def ends(self, turn, params):
        return turn == self.max_steps_in_episode

    def pay(self, turn, action, params):
        return 1 / self.max_steps_in_episode

    @functools.partial(jax.jit, static_argnums=0)
    def step_env(self, key, state, action, params):
        return super().step_env(key, state, action, params)


class FailingAtTheLimit(Folding):
    def ends(self, turn, params):
        return super().ends(turn, params) | (turn == 3)


class PayingAtTheLimit(Folding):
    def pay(self, turn, action, params):
        return 5.0 * self.ends(turn, params)


class ShowingTheTimeLeft(Folding):
    def show(self, turn, params):
        return jnp.full(1, 3.0 * turn / params.max_steps_in_episode)


class SizedByTheLimit(FoldingItsOwn):
    def pay(self, turn, action, params):
        return jnp.ones(self.max_steps_in_episode)[turn]


@struct.dataclass
class Two:
    max_steps_in_episode: int = 2


class EndingPastTheLimit(TimedFolding):
    default_params = Two()

    def ends(self, turn, params):
        return turn > params.max_steps_in_episode


class PayingPastTheLimit(EndingPastTheLimit, PayingAtTheLimit):
    pass


class SizedAndPastTheLimit(EndingPastTheLimit):
    def __init__(self):
        self.max_steps = 2

    def pay(self, turn, action, params):
        return jnp.ones(self.max_steps).sum()


class StartingLate(TimedFolding):
    """Its `time` is a place in a series of data."""

    def reset_env(self, key, params):
        return jnp.zeros(1), self.state_class(100)

    def show(self, turn, params):
        return super().show(turn - 100, params)

    def ends(self, turn, params):
        return super().ends(turn - 100, params)


class ExtendingStep(Folding):
    def step(self, key, state, action, params=None):
        obs, state, reward, done, info = super().step(key, state, action, params)
        return obs, state, 2 * reward, done, info


class Negating(GymnaxWrapper):
    def step(self, key, state, action, params=None):
        obs, state, reward, done, info = self._env.step(key, state, action, params)
        return -obs, state, reward, done, info


ENDS = {
    "terminated": [
        *(Bare, Discounting, Timed, Inheriting),
        *(FailingAtTheLimit, PayingAtTheLimit, ShowingTheTimeLeft, SizedByTheLimit),
        *(PayingPastTheLimit, SizedAndPastTheLimit),
    ],
    "truncated": [
        *(Folding, TimedFolding, FoldingItsOwn, ExtendingStep),
        *(EndingPastTheLimit, StartingLate),
    ],
}


def assert_ends(env, how, sign=1):
    rollout, _ = roll_out(eqxrl.make_env(env), 4)
    assert list((rollout.terminated | rollout.truncated)[:, 0]) == [False, False, True, False]
    assert rollout.terminated[2, 0] == (how == "terminated")
    assert list(sign * rollout.obs[:, 0, 0]) == [0, 1, 2, 0]
    assert list(sign * rollout.next_obs[:, 0, 0]) == [1, 2, 3, 1]


@pytest.mark.parametrize(("env", "how"), [(x, how) for how in ENDS for x in ENDS[how]])
def test_an_episode_ends_where_it_did_and_a_mere_limit_is_a_truncation(env, how):
    assert_ends(env(), how)


@pytest.mark.parametrize(
    ("wrap", "sign"),
    [
        (LogWrapper, 1),
        (Negating, -1),
        (lambda env: Negating(LogWrapper(env)), -1),
        (lambda env: LogWrapper(Negating(env)), -1),
    ],
)
def test_old_and_new_wrappers_mix_and_keep_the_final_observation(wrap, sign):
    assert_ends(wrap(Discounting()), "terminated", sign)
    assert_ends(wrap(Folding()), "truncated", sign)


def test_an_old_wrapper_fits_around_gymnax_s_own_envs():
    raw, params = gymnax.make("CartPole-v1")
    rollout, _ = roll_out(eqxrl.make_env((Negating(raw), params), max_steps_in_episode=3), 3)
    assert rollout.truncated[2].all()
    assert (rollout.next_obs[2, :, 1] > 0.5).all()  # three pushes to the left, negated


def test_an_inherited_limit_counts_once_it_is_set_or_if_nothing_else_ends_an_episode():
    class Bandit(Timed):
        def ends(self, turn, params):
            return jnp.array(False)

    rollout, _ = roll_out(eqxrl.make_env(Timed(), max_steps_in_episode=2), 2)
    assert list(rollout.truncated[:, 0]) == [False, True]
    assert roll_out(eqxrl.make_env(Bandit()), 2)[0].truncated.all()


def test_an_old_env_is_checked_trained_and_scored():
    env = Negating(Folding())
    [finding] = eqxrl.check_env(env)
    assert "starts alike" in finding
    policy = eqxrl.train(SMALL_AGENTS["ppo"](env, total_timesteps=2560), KEY).policy
    assert eqxrl.evaluate(policy, env, KEY, 1) == 3


@pytest.mark.parametrize("space", [lambda self: spaces.Discrete(2), spaces.Discrete(2)])
def test_a_space_need_not_take_parameters(space):
    env = type("Plain", (Bare,), {"action_space": space})()
    assert eqxrl.make_env(env).action_space == eqxrl.Discrete(2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"action_space": environment.Environment.action_space}, "must define action_space"),
        ({"reset_env": environment.Environment.reset_env}, "must define reset_env"),
        ({"ends": lambda self, turn, params: turn > params.goal}, "reads params.goal"),
    ],
)
def test_what_cannot_be_left_out_is_named(changes, message):
    [finding] = eqxrl.check_env(type("Lacking", (Bare,), changes)())
    assert message in finding


def test_a_batched_env_is_refused():
    with pytest.raises(eqxrl.InputError, match="batched by VecEnv"):
        eqxrl.make_env(Negating(type("VecEnv", (GymnaxWrapper,), {})(Bare())))
