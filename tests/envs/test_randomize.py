"""Parameters that each episode draws anew."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

import eqxrl
from eqxrl import blocks
from tests.helpers import KEY, SMALL_AGENTS, assert_same_runs, request
from tests.toy_envs import Match

TINY = "total_timesteps=64 num_envs=2 num_steps=8 hidden_sizes=[] eval_episodes=2 recipe=none"


class Echo(eqxrl.AbstractEnv):
    """Observes `level` from its start, and pays it at each step. An episode lasts 1 to 3 steps."""

    level: float = eqxrl.setting(1.0, "What a step pays.", above=0)
    tilt: tuple[float, ...] = (0.0, 0.0)
    longest: int = 3

    action_space = eqxrl.Discrete(2)

    def observe(self):
        return jnp.array([self.level, *self.tilt])

    def reset(self, key):
        return self.observe(), jax.random.randint(key, (), 1, self.longest + 1)

    def step(self, state, action, key):
        return eqxrl.EnvStep(self.observe(), state - 1, self.level, False, state <= 1)


class Pooled(Echo):
    costly_reset = True


class Counting(Echo):
    """Its `restart` carries the number of episodes over, and shows it."""

    def reset(self, key):
        obs, left = super().reset(key)
        return obs, (left, 0)

    def step(self, state, action, key):
        step = super().step(state[0], action, key)
        return step._replace(state=(step.state, state[1]))

    def restart(self, state, fresh):
        return fresh[0].at[1].set(state[1] + 1), (fresh[1][0], state[1] + 1)


class ResetsItself:
    """In gymnax's older style."""

    @dataclasses.dataclass
    class Params:
        level: float = 1.0

    default_params = Params()

    def action_space(self, params):
        return eqxrl.Discrete(2)

    def reset(self, key, params):
        return jnp.full(3, params.level), 0

    def step(self, key, state, action, params):
        return jnp.full(3, params.level), (state + 1) % 2, params.level, state == 1, {}


def rollout_of(env, steps=24):
    def step(envs, randomness):
        return envs.step(env, jnp.zeros(8, int), randomness)[:2]

    @jax.jit
    def play():
        envs = blocks.EnvBatch.reset(env, KEY, 8)
        return jax.lax.scan(step, envs, envs.draw_randomness(env, jax.random.key(1), steps))[1]

    return jax.device_get(play())


def starts_of(env, count=2048):
    return jax.device_get(jax.jit(jax.vmap(env.reset))(jax.random.split(KEY, count)))


@pytest.mark.parametrize("inner", [Echo, Pooled, Counting, ResetsItself])
def test_each_episode_has_a_value_of_its_own_from_start_to_end(inner):
    env = eqxrl.randomize(inner(), level="uniform(5,15)", privileged=True)
    assert env.costly_reset == (inner is Pooled)
    rollout = rollout_of(env)
    paid, ended = rollout.reward, rollout.terminated | rollout.truncated
    for obs in (rollout.obs, rollout.next_obs):
        np.testing.assert_array_equal(obs["state"][..., 0], paid)
        np.testing.assert_array_equal(obs["privileged_state"][..., 0], paid)
    np.testing.assert_array_equal(paid[1:] != paid[:-1], ended[:-1])
    assert len(set(paid[ended])) == ended.sum() > 64
    if inner is Counting:
        counts = rollout.obs["state"][1:, :, 1]
        np.testing.assert_array_equal(counts[ended[:-1]], ended.cumsum(axis=0)[:-1][ended[:-1]])


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("uniform(5,15)", scipy.stats.uniform(5, 10)),
        ("LogUniform(0.1, 10)", scipy.stats.loguniform(0.1, 10)),
        (scipy.stats.norm(10, scale=2), scipy.stats.norm(10, 2)),
    ],
)
def test_values_follow_their_distributions_and_not_each_other(given, expected):
    obs, _ = starts_of(eqxrl.randomize(Echo(), level=given, tilt="choice(-1,0,0,3)"))
    assert scipy.stats.kstest(obs[:, 0], expected.cdf).pvalue > 0.01
    values, counts = np.unique(obs[:, 1:], return_counts=True)
    assert list(values) == [-1, 0, 3]
    np.testing.assert_allclose(counts / counts.sum(), [0.25, 0.5, 0.25], atol=0.03)
    np.testing.assert_allclose(np.corrcoef(obs.T), np.eye(3), atol=0.07)


def test_a_value_takes_the_place_of_a_distribution_and_changes_nothing_else():
    both = eqxrl.randomize(Echo(), level="uniform(5,15)", tilt="uniform(0,1)")
    (obs, state), (fixed, fixed_state) = starts_of(both), starts_of(eqxrl.make_env(both, level=20))
    assert set(fixed[:, 0]) == {20}
    np.testing.assert_array_equal(fixed[:, 1:], obs[:, 1:])
    np.testing.assert_array_equal(fixed_state.inner, state.inner)
    assert eqxrl.make_env(both, level=2, tilt=(1, 1)) == Echo(2, (1, 1))
    assert eqxrl.randomize(both, level=None, tilt=None) == Echo()


def test_its_parameters_give_the_same_env_back():
    torque = eqxrl.make_env("Pendulum-v1", max_torque=9, m=2)
    env = eqxrl.randomize(torque, max_torque="uniform( 1.0, 3e0 )", privileged=True)
    assert env.params["randomize.max_torque"] == "uniform(1,3)"
    assert env.action_space.high == 3
    assert eqxrl.make_env(env.name, **env.params) == env
    assert eval(repr(env), vars(eqxrl)) == env
    assert eqxrl.check_env(env) == []


@pytest.mark.slow
def test_the_critic_is_shown_the_values_and_the_policy_needs_none():
    env = eqxrl.randomize(Match(), prize="uniform(1,3)", privileged=True)
    result = eqxrl.train(SMALL_AGENTS["ppo"](env), KEY)
    # A critic that could not see the prize would be left with its variance, 1/3.
    assert result.metrics["value_loss"][-1] < 0.02
    assert eqxrl.evaluate(result.policy, Match(prize=7), KEY).mean() == 7
    assert eqxrl.make_env(env, prize=7).reset(KEY)[0]["privileged_state"] == 7


def test_a_dict_keeps_its_entries_and_its_mask():
    class Entries(Echo):
        def observe(self):
            return {"action_mask": jnp.array([False, True]), "privileged_state": jnp.ones(4)}

    env = eqxrl.randomize(Entries(), level="choice(2)", privileged=["tilt", "level"])
    obs, _ = env.reset(KEY)
    assert obs.pop("randomized")["privileged_state"].tolist() == [0, 0, 2]
    assert obs.keys() == Entries().observe().keys()


@pytest.mark.slow
@pytest.mark.parametrize("agent", ["dqn", "pqn", "sac", "recurrent_ppo"])
def test_other_agents_trace(agent):
    make = SMALL_AGENTS[agent]
    name = "CartPole-v1" if eqxrl.Discrete in make.func.acts_in else "Pendulum-v1"
    drawn = {"gravity" if name == "CartPole-v1" else "g": "uniform(5,15)"}
    result = jax.eval_shape(eqxrl.train, make(eqxrl.randomize(name, privileged=True, **drawn)), KEY)
    assert list(result.policy.observation_space) == ["state"]


def test_other_parameters_can_still_be_traced():
    def first(tilt):
        return eqxrl.randomize(Echo(tilt=(tilt, 0)), level="choice(4)").reset(KEY)[0]

    assert jax.vmap(first)(jnp.arange(2.0)).tolist() == [[4, 0, 0], [4, 1, 0]]


def test_a_parameter_that_python_branches_on_is_named():
    class Branching(Echo):
        def observe(self):
            return jnp.ones(1) if self.level > 1 else jnp.zeros(1)

    with pytest.raises(eqxrl.InputError, match="cannot be compiled with level varying"):
        eqxrl.randomize(Branching(), level="uniform(1,2)")
    with pytest.raises(eqxrl.InputError, match=r"can give level=-1\.0: must be a positive number"):
        eqxrl.randomize(Echo(), level="uniform(-1,2)")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("randomize.gravty=uniform(5,15)", "Did you mean 'gravity'?"),
        ("randomize.gravity=5", "randomize.gravity=5: must be a distribution"),
        ("randomize.gravity=uniform(15,5)", "needs two bounds, the lower one first"),
        ("randomize.gravity=normal(0,1)", "Unknown distribution 'normal'"),
        ("randomize.gravity=choice(1,a)", "its values must be finite numbers"),
        ("randomize.gravity=uniform(0,1e39)", "it can give env_params.gravity=1e+39"),
        ("randomize=uniform(5,15)", "as in randomize.gravity=uniform(5,15)"),
        ("randomize.max_steps_in_episode=uniform(5,9)", "max_steps_in_episode is fixed when"),
        ("randomize.masscart=uniform(1,2)", "CartPole-v1 never reads masscart"),
        ("randomize.gravity=choice(1) env_params.gravity=3", "would have no effect beside"),
        ("randomize.privileged=true", "no parameter is randomised"),
        ("randomize.gravity=uniform(5,15) trials=4", "no setting has a distribution"),
        ("env=gymnasium/CartPole-v1 randomize.max_episode_steps=choice(5)", "None of this env's"),
    ],
)
def test_bad_input_is_named(command, words, message):
    status, _, err = command(f"ppo {words}")
    assert (status, message in err) == (2, True), err


def gravities(*words):
    params = [each.settings["env_params"] for each in request(eqxrl.PPO, *words).variants]
    return [each.get("gravity", each.get("randomize.gravity")) for each in params]


def test_it_is_no_search_and_only_a_list_of_distributions_is_a_sweep(tmp_path):
    assert gravities("randomize.gravity=choice(5,15)") == ["choice(5,15)"]
    search = ("lr=loguniform(1e-4,1e-2)", "trials=2")
    assert gravities("Randomize.Gravity=uniform(5,15)", *search) == ["uniform(5,15)"] * 2
    assert gravities("randomize.gravity=uniform(5,15),null") == ["uniform(5,15)", 9.8]
    (file := tmp_path / "a.yaml").write_text("randomize:\n  gravity: uniform(5, 15)\n")
    assert gravities(f"config={file}") == ["uniform(5,15)"]
    assert gravities(f"config={file}", "env_params.gravity=3") == [3]
    file.write_text("env_params:\n  gravity: 3\n")
    assert gravities(f"config={file}", "randomize.gravity=choice(1)") == ["choice(1)"]
    file.write_text("sweep:\n  randomize.gravity: choice(1,2)\n")
    assert gravities(f"config={file}") == ["choice(1,2)"]
    scored_on = request(
        eqxrl.PPO, f"config={file}", "eval_env=CartPole-v1", "eval_randomize.tau=choice(1)"
    ).eval_env
    assert scored_on == eqxrl.randomize("CartPole-v1", tau="choice(1)")


@pytest.mark.slow
def test_a_run_keeps_its_distributions(command, tmp_path):
    words = "randomize.force_mag=uniform(5,15),choice(1,2) randomize.privileged=true"
    words += f" env_params.max_steps_in_episode=30 {TINY} anneal_lr=false keep_state=true"
    first, again = tmp_path / "first", tmp_path / "again"
    assert command(f"ppo {words} out={first}")[0] == 0
    assert command(f"ppo config={first / 'config.yaml'} out={again}")[0] == 0
    assert_same_runs(eqxrl.load_runs(first), eqxrl.load_runs(again))
    assert command(f"resume {first} total_timesteps=128")[0] == 0
    recorded = [x.settings["env_params"]["randomize.force_mag"] for x in eqxrl.load_runs(first)]
    assert recorded == ["uniform(5,15)", "choice(1,2)"]
    other = words.replace("15", "16")
    assert "uniform(5,15)" in command(f"ppo {other} out={again} resume=true")[2]

    def scores(changes):
        status, out, err = command(f"evaluate {first} episodes=4 {changes}")
        assert status == 0, err
        return out

    assert (
        scores("") != scores("env_params.force_mag=99") == scores("randomize.force_mag=choice(99)")
    )
    assert command(f"render {first} max_steps=2")[0] == 0
    assert command(f"compare {first} out={tmp_path / 'a.csv'}")[0] == 0


@pytest.mark.slow
def test_a_run_in_python_is_resumed_only_with_its_distributions(tmp_path):
    def run(prize):
        agent = SMALL_AGENTS["ppo"](eqxrl.randomize(Match(), prize=prize), total_timesteps=256)
        return eqxrl.run(
            agent, out=tmp_path, resume=True, eval_env=eqxrl.make_env(agent.env, prize=0)
        )

    assert run(scipy.stats.norm(5, 1))[0, 0].eval_return == 0
    assert (
        run(scipy.stats.norm(5, 1))[0, 0].settings["env_params"]["randomize.prize"] == "<norm(5,1)>"
    )
    with pytest.raises(eqxrl.InputError, match=r"begun with env_params.randomize.prize=<norm\(5,1"):
        run(scipy.stats.norm(5, 2))
