import jax
import numpy as np
import pytest

import eqxrl
from algorithms.general.envs import HELD_OUT, TUNING, Rescaled
from eqxrl import recipes
from eqxrl.agent import describe_agent
from tests.helpers import KEY, request, slow
from tests.python_envs import Cue
from tests.toy_envs import ContinuousMatch, Match

AGENTS = [eqxrl.PPO, eqxrl.PQN, eqxrl.DQN, eqxrl.SAC]


@pytest.mark.parametrize("agent", AGENTS)
def test_an_env_with_no_recipe_gets_the_general_one(agent, capsys):
    env = "Catch-bsuite"
    [variant] = request(agent, f"env={env}").variants
    assert f"General recipe for {env} (recipe=none drops it)" in capsys.readouterr().err
    recipe = eqxrl.load_recipe(agent, env)
    assert (variant.recipe, variant.settings) == ("general", describe_agent(agent(env, **recipe)))
    assert eqxrl.load_recipe(agent, Match()) == recipe != eqxrl.load_recipe(agent, "CartPole-v1")
    assert eqxrl.load_recipe(agent, "CartPole-v1", general=True) == recipe
    assert request(agent, "env=CartPole-v1", "recipe=General").agent.lr == variant.agent.lr
    assert describe_agent(request(agent, f"env={env}", "recipe=none").agent) == describe_agent(
        agent(env)
    )


def test_a_file_of_settings_gets_no_general_recipe(tmp_path, capsys):
    (tmp_path / "mine.yaml").write_text("env: Catch-bsuite")
    agent = request(eqxrl.PPO, f"config={tmp_path}/mine.yaml").agent
    assert describe_agent(agent) == describe_agent(eqxrl.PPO("Catch-bsuite"))
    assert capsys.readouterr().err == ""


class Unbounded(ContinuousMatch):
    action_space = eqxrl.Box(-np.inf, np.inf, ())


class Pixels(Match):
    def reset(self, key):
        return jax.numpy.zeros((48, 48, 3), np.uint8), 0


def test_it_follows_the_kinds_of_spaces_and_where_the_env_runs():
    def ppo(env):
        return eqxrl.PPO(env, **eqxrl.load_recipe(eqxrl.PPO, env))

    assert [ppo(x()).squash for x in (Match, ContinuousMatch, Unbounded)] == [False, True, False]
    assert ppo(Cue).update_epochs > ppo(Match()).update_epochs
    for agent in AGENTS:
        made = agent(Pixels(), **eqxrl.load_recipe(agent, Pixels()))
        assert (made.network, made.normalize_obs) == ("nature", False)


@pytest.mark.parametrize(
    ("obs", "network", "normalized"),
    [
        ({"camera": np.zeros((64, 64, 3), "u1"), "speed": np.zeros(3, "f4")}, "nature", True),
        (np.zeros((3, 2, 8), "f4"), "mlp", True),
    ],
    ids=["a vector beside a camera", "too small for a convolution"],
)
def test_it_suits_odd_observations(obs, network, normalized):
    class Odd(Match):
        def reset(self, key):
            return jax.tree.map(jax.numpy.asarray, obs), 0

        def step(self, state, action, key):
            return eqxrl.EnvStep(*self.reset(key), 0.0, True, False)

    made = eqxrl.PPO(Odd(), **eqxrl.load_recipe(eqxrl.PPO, Odd()))
    assert (made.network, made.normalize_obs) == (network, normalized)


def test_an_env_object_keeps_its_own_recipe_and_other_agents_have_no_general_one():
    own = eqxrl.load_recipe(eqxrl.PPO, "Pendulum-v1")
    assert eqxrl.load_recipe(eqxrl.PPO, eqxrl.make_env("Pendulum-v1", g=5)) == own
    with pytest.raises(eqxrl.InputError, match=r"TQC has no general recipe.*Pendulum-v1"):
        eqxrl.load_recipe(eqxrl.TQC, ContinuousMatch())
    with pytest.raises(eqxrl.InputError, match="Did you mean 'CartPole-v1'"):
        eqxrl.load_recipe(eqxrl.PPO, "CartPole")


@pytest.mark.parametrize("agent", [eqxrl.DQN, eqxrl.SAC])
def test_the_length_that_schedules_are_fitted_to_is_that_of_any_env(agent):
    kinds = recipes._read(agent, "general")
    assert [kind for kind, recipe in kinds.items() if "total_timesteps" in recipe] == ["any env"]


def test_a_command_fits_the_schedules_of_the_env_s_own_kind():
    words = ("env=Catch-bsuite,Asterix-MinAtar", "recipe=general")
    for length, expected in (("2e5", [10_000, 100_000]), ("2e4", [1000, 10_000])):
        variants = request(eqxrl.DQN, *words, f"total_timesteps={length}").variants
        assert [each.agent.epsilon_anneal_time for each in variants] == expected


def test_no_env_is_both_tuned_and_scored_on():
    tuned, scored = ({task.name for task in each.values()} for each in (TUNING, HELD_OUT))
    assert not tuned & scored


def test_images_are_scaled_by_their_range_and_vectors_are_standardised():
    spaces = {"image": eqxrl.Box(0, 9, (2, 2, 1)), "vector": eqxrl.Box(0, 9, (1,))}
    normalizer = eqxrl.blocks.ObservationNormalizer(spaces)
    for pixels in ([5, 5, 5, 5], [5, 7, 5, 5], [3, 5, 5, 5], [5, 5, 5, 5]):
        image = jax.numpy.array(pixels, float).reshape(1, 2, 2, 1)
        obs = {"image": image, "vector": image[:, 0, 0]}
        normalizer = normalizer.update(obs, scale_images=True)
    scaled = normalizer({"image": image.at[0, 1].add(2), "vector": obs["vector"]})
    np.testing.assert_allclose(scaled["image"].ravel(), [0.5, 0.5, 1, 1])
    np.testing.assert_allclose(scaled["vector"], 0.5 / np.std([5, 5, 3, 5]), rtol=1e-6)


@pytest.mark.parametrize(
    ("agent", "toy", "steps", "loss"),
    [
        (eqxrl.PQN, Match, 10_240, "mean_q"),
        slow(eqxrl.PPO, ContinuousMatch, 20_480, "value_loss"),
        slow(eqxrl.DQN, Match, 2400, "mean_q"),
        slow(eqxrl.SAC, ContinuousMatch, 1000, "critic_loss"),
    ],
)
def test_units_change_nothing(agent, toy, steps, loss):
    large = {"obs_scale": 1000, "obs_shift": 5000, "reward_scale": 1000, "action_shift": 100}
    # Rewards of 0.001 that are seldom paid vary by less than this.
    small = {"obs_scale": 1e-4, "obs_shift": 0.001, "reward_scale": 1e-4, "action_scale": 0.01}
    curves = []
    for units in ({}, large, small):
        env = Rescaled(toy(), **units)
        settings = eqxrl.load_recipe(agent, env) | {"total_timesteps": steps}
        settings |= dict.fromkeys(agent.shortened_with_run, 200)
        result = eqxrl.train(agent(env, **settings), KEY, log_points=2)
        assert eqxrl.evaluate(result.policy, env, KEY).mean() == pytest.approx(env.reward_scale)
        curves.append(result.metrics[loss][0])
    np.testing.assert_allclose(curves, curves[0], rtol=0.05)
