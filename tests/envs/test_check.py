"""`check_env` finds each planted fault, and `info` becomes metrics."""

import random
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import eqxrl
from eqxrl import EnvStep
from tests.helpers import KEY, SMALL_AGENTS
from tests.python_envs import Cue
from tests.toy_envs import Aim, Lock, Match


class Drift(eqxrl.AbstractEnv):
    """A correct env, but for its `fault`."""

    fault: str = "none"

    action_space = eqxrl.Discrete(2)

    @property
    def observation_space(self):
        high = 1 if self.fault == "bounds" else 9
        shape = (2,) if self.fault == "shape" else ()
        return {"action_mask": eqxrl.Box(0, 1, (2,), bool), "x": eqxrl.Box(0, high, shape)}

    def reset(self, key):
        x = jnp.float32(0.5) if self.fault == "start" else jax.random.uniform(key)
        mask = jnp.ones(3 if self.fault == "mask shape" else 2, bool)
        return {"action_mask": mask, "x": x.astype(int) if self.fault == "dtype" else x}, (x, 0)

    def step(self, state, action, key):
        x, time = state[0] + 0.1 * action, state[1] + 1
        late = time >= 5
        if self.fault == "python" and late:
            x = 0
        reward = jnp.log(-x) if self.fault == "reward" else x
        obs = {
            "action_mask": jnp.full(3 if self.fault == "mask shape" else 2, self.fault != "mask"),
            "x": x / 0 if self.fault == "obs" else x,
        }
        if self.fault == "resets":
            time = jnp.where(late, 0, time)
        flags = {"limit": (late, False), "endless": (False, False)}.get(self.fault, (False, late))
        if self.fault == "gymnax":
            return obs, (x, time), reward, late, {"discount": 1.0}
        return EnvStep(obs, [x, time] if self.fault == "list" else (x, time), reward, *flags)


FINDINGS = {
    "start": "Every episode starts alike",
    "shape": "does not suit observation_space: 'x' has shape (), not (2,)",
    "bounds": "The observation's x leaves its space",
    "dtype": "x is int32 from reset, and float32 from step",
    "obs": "x holds NaN or infinity",
    "reward": "A reward is NaN",
    "mask": "action_mask allows nothing",
    "mask shape": "'action_mask' has shape (3,), not (2,)",
    "limit": "terminated at step 5, and none lasts longer",
    "endless": "16 of 16 episodes had not ended after 20 steps",
    "resets": "the final observation is lost",
    "gymnax": "step must return EnvStep(obs, state, reward, terminated, truncated)",
    "list": "step must match reset, but it gives",
    "python": "The env cannot be compiled",
}


@pytest.mark.parametrize("fault", FINDINGS)
def test_a_fault_is_found_and_nothing_else(fault):
    [finding] = eqxrl.check_env(Drift(fault), max_steps=20)
    assert FINDINGS[fault] in finding


def test_sound_envs_pass():
    assert eqxrl.check_env(Drift()) == eqxrl.check_env(Match()) == []
    for fixed_start in (Aim(), Lock(masked=True)):
        [finding] = eqxrl.check_env(fixed_start)
        assert "starts alike" in finding


DRAWS = {
    "np.random": lambda: np.random.randint(2),  # noqa: NPY002
    "random": lambda: 0 * random.random(),
    "a generator": np.random.default_rng(0).random,
}


@pytest.mark.parametrize("method", ["reset", "step"])
@pytest.mark.parametrize("source", DRAWS)
def test_randomness_from_outside_jax_is_found_even_in_what_is_compiled_already(source, method):
    noise = jax.jit(lambda: DRAWS[source]())
    noise()

    class Frozen(Match):
        def reset(self, key):
            obs, state = super().reset(key)
            return obs + (noise() if method == "reset" else 0), state

        def step(self, state, action, key):
            step = super().step(state, action, key)
            return step._replace(reward=noise()) if method == "step" else step

    [finding] = eqxrl.check_env(Frozen())
    assert finding.startswith(f"{method} draws random numbers outside JAX")


@pytest.mark.parametrize(("start", "findings"), [(-1, 0), (0, 1), (-2, 1)])
def test_a_discrete_observation_is_held_to_its_start(start, findings):
    class Signed(Match):
        observation_space = eqxrl.Discrete(3, start=start)

        def reset(self, key):
            return jax.random.rademacher(key, ()), 0

        def step(self, state, action, key):
            return EnvStep(jnp.int32(0), state, 0.0, True, False)

    assert len(eqxrl.check_env(Signed())) == findings


class Falling(eqxrl.AbstractEnv):
    action_space = eqxrl.Discrete(1)

    def reset(self, key):
        return 0.0, (0, 0, 0)

    def step(self, state, action, key):
        place, speed, time = state
        return EnvStep(0.0, (place + speed, speed + 0.5, time + 1), place, False, time >= 3)


def test_a_state_that_starts_as_integers_is_never_rounded():
    policy = eqxrl.Policy(jnp.atleast_1d, Falling().observation_space, Falling.action_space)
    assert eqxrl.evaluate(policy, Falling(), KEY, 1) == 0 + 0 + 0.5 + 1.5


@pytest.mark.parametrize(
    ("space", "phrase"),
    [(lambda self: eqxrl.Discrete(2), "a property"), (eqxrl.Box(0, 3, (2,), int), "MultiDiscrete")],
)
def test_a_wrong_action_space_is_named(space, phrase):
    [finding] = eqxrl.check_env(type("Wrong", (Drift,), {"action_space": space})())
    assert phrase in finding


class Informative(Drift):
    def step(self, state, action, key):
        step = super().step(state, action, key)
        info = {"success": True, "clock": {"time": step.state[1]}, "image": jnp.ones((2, 2))}
        return step._replace(info=info)


def test_the_scalars_of_an_episode_s_last_info_are_metrics(tmp_path, capsys):
    runs = eqxrl.run(SMALL_AGENTS["dqn"](Informative(), total_timesteps=800), out=tmp_path)
    metrics = eqxrl.load_runs(tmp_path)[0, 0].metrics
    info = {name: list(curve) for name, curve in metrics.items() if name.startswith("info/")}
    assert info == {"info/clock/time": [5, 5], "info/success": [1, 1]}
    eqxrl.report.tables.print_results("DQN", runs)
    assert ["info/success", "1"] in map(str.split, capsys.readouterr().out.splitlines())


class Costly(Drift):
    costly_reset = True
    calls: ClassVar[list] = []

    def reset(self, key):
        jax.debug.callback(lambda _: self.calls.append(1), jax.random.key_data(key))
        return super().reset(key)


def test_a_costly_reset_runs_about_once_an_episode():
    agent = SMALL_AGENTS["ppo"](Costly(), total_timesteps=1280)
    episodes = np.sum(eqxrl.train(agent, KEY).metrics["episodes"])
    jax.effects_barrier()
    assert episodes == 256 <= len(Costly.calls) <= 2 * episodes


class Odometer(Drift):
    offset: float = 0.0
    whole: bool = False

    observation_space = eqxrl.Box(-np.inf, np.inf, (2,))

    def observe(self, state):
        if self.whole:
            return jnp.array([0, jnp.int32(self.offset) + state[1]])
        return jnp.array([state[0], self.offset + state[0]])

    def reset(self, key):
        _, state = super().reset(key)
        return self.observe(state), state

    def step(self, state, action, key):
        step = super().step(state, action, key)
        return step._replace(obs=self.observe(step.state))


@pytest.mark.parametrize("whole", [False, True])
def test_an_entry_whose_changes_float32_cannot_hold_is_named(whole):
    assert eqxrl.check_env(Odometer(offset=1e4, whole=whole)) == []
    for offset in (1e9, 1e8 if whole else 1e6):
        [finding] = eqxrl.check_env(Odometer(offset=offset, whole=whole))
        assert finding.startswith(f"The observation at [1] is about {offset:.3g}")


@pytest.mark.parametrize(("offset", "scale", "lost"), [(1.7e9, 9, 1), (1, 1e-8, 1), (1, 1e-15, 0)])
def test_the_changes_of_a_python_env_s_doubles_are_seen_before_they_are_lost(offset, scale, lost):
    class Stamped(Cue):
        observation_space = spaces.Dict(clock=spaces.Box(-np.inf, np.inf, (2,), np.float64))

        def cue(self):
            [cue] = super().cue().astype(float)
            return {"clock": np.array([offset + scale * cue, cue])}

    findings = eqxrl.check_env(Stamped)
    assert [x.partition(" is ")[0] for x in findings] == ["The observation's clock at [0]"] * lost
