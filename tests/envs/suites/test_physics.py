"""Playground's locomotion path and the suites' own randomisers, on the real simulators."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqxrl
from eqxrl import blocks
from tests.helpers import KEY, suites_may_warn

pytestmark = suites_may_warn
PUCK = "playground/Puck"


@pytest.fixture(autouse=True)
def _registered(monkeypatch, tmp_path):
    """Among the locomotion envs, with an empty folder where their models would be downloaded."""
    from mujoco_playground import locomotion
    from mujoco_playground._src import mjx_env

    from tests import mjx_envs

    monkeypatch.setattr(mjx_env, "MENAGERIE_PATH", tmp_path)
    monkeypatch.setitem(locomotion._envs, "Puck", mjx_envs.Puck)
    monkeypatch.setitem(locomotion._cfgs, "Puck", mjx_envs.default_config)
    monkeypatch.setitem(locomotion._randomizer, "Puck", mjx_envs.domain_randomize)


def pushed(env, key=KEY, envs=4, steps=9):
    """A rollout at full force."""

    def step(batch, randomness):
        return batch.step(env, jnp.ones((envs, *env.action_space.shape)), randomness)[:2]

    batch = blocks.EnvBatch.reset(env, key, envs)
    return jax.lax.scan(
        step, batch, batch.draw_randomness(env, jax.random.fold_in(key, 99), steps)
    )[1]


def masses_of(rollout):
    """Once it is known that the puck stayed on the floor, and sped up as Newton says."""
    rollout = jax.device_get(rollout)
    (before, _, mass, _), (after, _, later, height) = (
        np.moveaxis(obs["privileged_state"], -1, 0) for obs in (rollout.obs, rollout.next_obs)
    )
    np.testing.assert_array_equal(mass, later)
    np.testing.assert_allclose(after - before, 20 * 0.02 / mass, rtol=1e-3)
    assert abs(height).max() < 0.005  # it would fall 0.02
    return mass


@pytest.mark.slow
@pytest.mark.parametrize("impl", ["jax", "warp"])
def test_each_episode_is_simulated_with_a_model_of_its_own(impl):
    env = eqxrl.make_env(PUCK, domain_randomization="true", episode_length=3, impl=impl)
    assert env.params.get("impl", "jax") == env.raw.mjx_model.impl.value == impl
    seeds = jax.jit(jax.vmap(functools.partial(pushed, env)))(jax.random.split(KEY, 2))
    masses = masses_of(seeds).reshape(2, 3, 3, 4)  # seed, episode, step, env
    assert (masses == masses[:, :, :1]).all()
    assert len(np.unique(masses)) == 24
    assert 1 <= masses.min() < masses.max() <= 2
    assert env.raw.mjx_model.body_mass[1] == 1


@pytest.mark.slow
def test_an_env_in_playground_s_wrapper_takes_its_models_from_that_batch():
    from mujoco_playground import registry, wrapper

    raw, keys = eqxrl.make_env(PUCK).raw, jax.random.split(jax.random.PRNGKey(0), 3)
    randomizer = functools.partial(registry.get_domain_randomizer("Puck"), rng=keys)
    env = eqxrl.make_env(wrapper.wrap_for_brax_training(raw, 3, randomization_fn=randomizer))
    masses = masses_of(jax.jit(functools.partial(pushed, env, envs=8))())
    assert set(masses.ravel()) == set(np.asarray(randomizer(raw.mjx_model)[0].body_mass[:, 1]))
    assert (masses[0] != masses[3]).any()


@pytest.mark.slow
def test_brax_takes_a_randomization_fn_alone_or_in_its_wrapper():
    from brax import envs

    def regear(sys, rng):
        signs = jax.vmap(lambda key: jax.random.rademacher(key, (1,)))(rng)
        in_axes = jax.tree.map(lambda _: None, sys).tree_replace({"actuator.gear": 0})
        return sys.tree_replace({"actuator.gear": signs * sys.actuator.gear}), in_axes

    env = eqxrl.make_env("brax/inverted_pendulum", domain_randomization=regear, episode_length=1)
    rollout = jax.jit(functools.partial(pushed, env, envs=2, steps=16))()
    assert [set(x) for x in np.sign(rollout.next_obs[..., 2]).T.tolist()] == [{-1, 1}] * 2
    bound = functools.partial(regear, rng=jax.random.split(jax.random.PRNGKey(0), 5))
    wrapped = eqxrl.make_env(envs.training.wrap(env.raw, randomization_fn=bound))
    assert list(jax.eval_shape(wrapped.reset, KEY)[1].drawn) == ["actuator/gear"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scales", "message"),
    [
        (jax.vmap(jax.random.uniform), "never reads body_mass on this back end"),
        (lambda rng: jnp.linspace(0.5, 2, len(rng)), "must draw from rng"),
    ],
)
def test_a_randomiser_that_would_give_one_model_is_refused(scales, message):
    def reweigh(sys, rng):
        in_axes = jax.tree.map(lambda _: None, sys).tree_replace({"body_mass": 0})
        return sys.tree_replace({"body_mass": scales(rng)[:, None] * sys.body_mass}), in_axes

    with pytest.raises(eqxrl.InputError, match=message):
        eqxrl.make_env("brax/inverted_pendulum", domain_randomization=reweigh)


@pytest.mark.slow
@pytest.mark.parametrize("impl", ["jax", "warp"])
def test_the_commands_train_a_randomised_robot_and_score_it(impl, command, tmp_path):
    words = f"env={PUCK} env_params.domain_randomization=true env_params.impl={impl} recipe=none"
    words += " total_timesteps=6144 num_envs=16 num_steps=16 hidden_sizes=[16] lr=0.02 gamma=0.8"
    status, _, err = command(f"ppo {words} eval_episodes=16 out={tmp_path / 'run'}")
    assert status == 0, err
    [run] = eqxrl.load_runs(tmp_path / "run")
    assert run.eval_return > 17  # of 20, and standing still earns 10
    assert list(run.policy.observation_space) == ["state"]
    assert run.settings["env_params"]["domain_randomization"] is True
    assert "info/reward/tracking" in run.metrics
    nominal = "env_params.domain_randomization=false env_params.impl=jax"
    status, _, err = command(f"evaluate {tmp_path / 'run'} episodes=2 {nominal}")
    assert status == 0, err


@pytest.mark.slow
def test_a_config_takes_floats_and_its_own_record():
    env = eqxrl.make_env(PUCK, ctrl_dt="0.05", **{"reward_config.scales.tracking": 2})
    assert (env.raw.n_substeps, env.raw._config.reward_config.scales.tracking) == (5, 2)
    assert eqxrl.make_env(PUCK, **env.params) == env


@pytest.mark.slow
def test_what_is_off_is_not_recorded_and_keeps_nothing():
    env = eqxrl.make_env(PUCK, domain_randomization=False)
    assert env == eqxrl.make_env(PUCK)
    assert not {"domain_randomization", "impl", "njmax"} & env.params.keys()
    assert jax.eval_shape(env.reset, KEY)[1].drawn is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "params", "message"),
    [
        (PUCK, {"randomize.sim_dt": "uniform(1,2)"}, "sim_dt is fixed when.*domain_randomization"),
        (PUCK, {"impl": "cuda"}, "Unknown back end 'cuda'"),
        (PUCK, {"domain_randomization": "maybe"}, "must be null, or true or false, or a callable"),
        (PUCK, {"domain_randomization": lambda model: model}, r"must be a function fn\(model, rng"),
        ("brax/fast", {"domain_randomization": True}, "has no randomiser of its own"),
    ],
)
def test_bad_input_is_named(name, params, message):
    with pytest.raises(eqxrl.InputError, match=message):
        eqxrl.make_env(name, **params)
