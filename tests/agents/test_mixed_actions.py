"""PPO in a dict or tuple of discrete and continuous actions."""

import distrax
import equinox as eqx
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces as gym
from gymnax.environments import spaces as gymnax

import eqxrl
from eqxrl import Box, Discrete, EnvStep, MultiDiscrete, blocks, nn
from eqxrl.envs.masks import masks_by_part
from eqxrl.trees import leaves_by_path
from tests.helpers import KEY, SMALL_AGENTS, assert_identical, slow
from tests.onnx_files import exported, names

PPO = SMALL_AGENTS["ppo"]


class Workshop(eqxrl.AbstractEnv):
    """One step, which shows a side. Each part pays up to 1, and a forbidden action pays 100.

    The best are the tool `1 + side`, the dials `[side, 1]`, and a force of `4 + 2·side`.
    """

    most_force: float = 7.0

    @property
    def action_space(self):
        arm = (MultiDiscrete([2, 3]), Box(3, self.most_force, (1,)))
        return {"tool": Discrete(3, start=1), "arm": arm}

    def reset(self, key):
        side = jax.random.bernoulli(key).astype(int)
        mask = {"tool": jnp.array([1, 1, 0]), "arm": (jnp.array([[1, 1, 0], [1, 1, 0]]), None)}
        return {"action_mask": mask, "side": jnp.array([2.0 * side - 1])}, side

    def step(self, side, action, key):
        tool, (dials, [force]) = action["tool"], action["arm"]
        reward = 1.0 * (tool == 1 + side) + (dials == jnp.array([side, 1])).mean()
        reward += 1 - abs(force - 4 - 2 * side) / 2
        is_allowed = (tool <= 2) & (dials <= 1).all() & (force >= 3) & (force <= self.most_force)
        return EnvStep(self.reset(key)[0], side, jnp.where(is_allowed, reward, 100), True, False)


class Own(eqx.Module):
    layer: nn.Dense
    log_std: jax.Array

    def __init__(self, observation_space, action_space, *, key):
        self.layer, self.log_std = nn.Dense(1, 11, key=key), jnp.zeros(1)

    def __call__(self, obs):
        tool, dials, force, value = jnp.split(self.layer(obs["side"]), [3, 9, 10])
        dials = distrax.Independent(distrax.Categorical(dials.reshape(2, 3)), 1)
        force = distrax.MultivariateNormalDiag(force, jnp.exp(self.log_std))
        return distrax.Joint({"tool": distrax.Categorical(tool), "arm": (dials, force)}), value


class PythonWorkshop(gymnasium.Env):
    """The same task and a pair of switches. Its mask is in `info`, as Gymnasium samples by one."""

    observation_space = gym.Box(-1, 1, (1,))

    def __init__(self):
        self.action_space = gym.Dict(
            tool=gym.Discrete(3, start=1),
            arm=gym.Tuple([gym.MultiDiscrete([2, 3]), gym.Box(3, 7, (1,), float)]),
            switches=gym.MultiBinary([1, 2]),
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side = int(self.np_random.integers(2))
        mask = {"tool": [1, 1, 0], "arm": ((np.ones(2), np.array([1, 1, 0])), None)}
        return np.float32([2 * self.side - 1]), {"action_mask": mask}

    def step(self, action):
        tool, (dials, [force]), side = action["tool"], action["arm"], self.side
        assert action in self.action_space
        assert max(tool - 1, *dials) <= 1
        reward = (tool == 1 + side) + np.mean(dials == [side, 1]) + 1
        reward += np.mean(action["switches"] == side) - abs(force - 4 - 2 * side) / 2
        return np.zeros(1, np.float32), reward, True, False, {"force": force}


def reloaded(tmp_path, policy, like=None):
    eqxrl.save_policy(tmp_path / "policy", policy)
    return eqxrl.load_policy(tmp_path / "policy", like=like)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        slow({"memory": "gru", "memory_size": 8}),
        slow({"network": Own, "hidden_sizes": None, "lr": 0.03}),
        slow(
            {"squash": True, "state_dependent_std": True, "frame_stack": 2, "normalize_obs": True}
            | {"lr": 3e-3}  # at 0.01, a state-dependent spread leaves some seeds short
        ),
    ],
    ids=["default", "memory", "own", "squashed"],
)
def test_every_part_is_learned_within_its_mask_and_bounds(settings, tmp_path):
    env = Workshop()
    agent = PPO(env, **settings)
    result = eqxrl.train(agent, KEY)
    assert np.nanmax(result.metrics["episode_return"]) <= 3
    policy = reloaded(tmp_path, result.policy, agent if "network" in settings else None)
    returns = eqxrl.evaluate(policy, env, KEY, 16)
    assert 2.8 < returns.min() <= returns.max() <= 3

    played = set()
    for key in jax.random.split(KEY, 8):
        obs, side = env.reset(key)
        action, _ = policy(jax.device_get(obs))
        assert_identical(action, result.policy(jax.device_get(obs))[0])
        played.add(float(env.step(side, action, key).reward))
    np.testing.assert_allclose(sorted(played), np.unique(returns), rtol=1e-5)


@pytest.mark.parametrize("squash", [False, True])
def test_log_probabilities_and_entropies_add_up_over_the_legal_actions(squash):
    env = Workshop()
    dials = distrax.Independent(distrax.Categorical(jnp.zeros((2, 3))), 1)
    force = distrax.Independent(distrax.Normal(jnp.zeros(1), 1e-3), 1)
    joint = distrax.Joint({"tool": distrax.Categorical(jnp.zeros(3)), "arm": (dials, force)})
    action = {"tool": jnp.int32(1), "arm": (jnp.array([0, 1]), jnp.zeros(1))}

    @jax.jit
    def read():
        output, (obs, _) = (joint, jnp.zeros(())), env.reset(KEY)
        return blocks.read_output(env.action_space, output, obs, action, squash=squash)[:2]

    log_density = -np.log(1e-3 * np.sqrt(2 * np.pi))
    expected = [log_density - np.log(8), np.log(8) + 0.5 - log_density]
    np.testing.assert_allclose(read(), expected, rtol=1e-5)


@pytest.mark.slow
def test_the_ratio_is_1_before_the_first_update():
    agent = PPO(Workshop(), total_timesteps=128, update_epochs=1, num_minibatches=1, initial_std=9)
    metrics = eqxrl.train(agent, KEY).metrics
    np.testing.assert_allclose(metrics["approx_kl"], 0, atol=1e-7)


@pytest.mark.slow
def test_a_gymnasium_env_is_learned_and_played_in_a_plain_loop(tmp_path):
    result = eqxrl.train(PPO(PythonWorkshop, total_timesteps=6400), KEY)
    assert "info/force" in result.metrics  # so the trial episode kept to the mask
    policy, env, played = reloaded(tmp_path, result.policy), PythonWorkshop(), set()
    for seed in range(8):
        obs, info = env.reset(seed=seed)
        played.add(env.step(policy({"obs": obs, **info})[0])[1])
    returns = eqxrl.evaluate(policy, PythonWorkshop, KEY, 16)
    np.testing.assert_allclose(sorted(played), np.unique(returns), rtol=1e-5)
    assert returns.min() > 3.7


@pytest.mark.slow
def test_a_gymnax_env_is_swept_over_a_bound_and_one_array_masks_its_one_discrete_part(tmp_path):
    class Throw:
        default_params = {"reach": 1.0}  # noqa: RUF012

        def action_space(self, params):
            return gymnax.Tuple([gymnax.Box(0, params["reach"], ()), gymnax.Discrete(3)])

        def reset(self, key, params):
            return {"action_mask": jnp.array([True, True, False])}, 0

        def step(self, key, state, action, params):
            return *self.reset(key, params), action[0] + action[1], True, {}

    agent = PPO(Throw(), total_timesteps=2560)
    eqxrl.run(agent, sweep={"env_params.reach": [1.0, 2.0]}, out=tmp_path / "run")
    assert [run.eval_return for run in eqxrl.load_runs(tmp_path / "run")] == [2, 3]


@pytest.mark.slow
def test_an_export_has_an_output_for_each_part(tmp_path):
    env = Workshop()
    agent = PPO(env, memory="gru", memory_size=8)
    policy = jax.jit(lambda: agent.policy(agent.init(KEY)))()
    session = exported(tmp_path, reloaded(tmp_path, policy))
    outputs = ["action/arm/0", "action/arm/1", "action/tool", "next_memory"]
    assert names(session.get_outputs()) == outputs
    obs, _ = jax.vmap(env.reset)(jax.random.split(KEY, 8))
    obs["action_mask"]["tool"] = jnp.eye(3, dtype=int)[np.arange(8) % 3]
    found = session.run(None, jax.device_get(leaves_by_path(obs) | {"memory": jnp.zeros((8, 8))}))
    assert found[2].tolist() == [1, 2, 3, 1, 2, 3, 1, 2]
    for ours, theirs in zip(jax.tree.leaves(jax.vmap(policy)(obs)), found, strict=True):
        np.testing.assert_allclose(theirs, ours, atol=1e-5, strict=True)


@pytest.mark.slow
@pytest.mark.parametrize("env", [Workshop(), PythonWorkshop])
def test_check_env_finds_nothing(env):
    assert eqxrl.check_env(env) == []


def test_demonstrations_keep_their_parts():
    env = Workshop()
    obs, _ = jax.vmap(env.reset)(KEY[None])
    data = {"obs": obs, "next_obs": obs, "reward": np.ones(1), "terminated": np.ones(1, bool)}

    def read(force):
        action = {"tool": np.array([2]), "arm": (np.array([[0, 1]]), np.array([[force]]))}
        demonstrations = blocks.Demonstrations.read(data | {"action": action})
        demonstrations.check(env)
        return demonstrations

    demonstrations = read(6.0)
    action = jax.jit(lambda: demonstrations.sample(env, KEY, 1, frame_stack=2).action)()
    assert jax.tree.map(lambda x: x[0].tolist(), action) == {"tool": 1, "arm": ([0, 1], [0.5])}
    with pytest.raises(eqxrl.InputError, match=r"action.*arm/1.*in Box"):
        read(8.0)


ORDERED = (Discrete(2), Box(0, 1, (1,)), MultiDiscrete([1, 2]))


@pytest.mark.parametrize(
    "mask",
    [
        ([1, 0], None, [[1, 0], [0, 1]]),
        (np.array([1, 0]), None, (np.array([1]), np.array([0, 1]))),
        {"0": np.array([1, 0]), "2": np.array([1, 0, 1])},
        np.array([1, 0, 1, 0, 1]),
        [True, False, True, False, True],
    ],
)
def test_every_form_of_a_mask_reads_alike(mask):
    found = {path: flags.tolist() for path, flags in masks_by_part(mask, ORDERED).items()}
    assert found == {"0": [1, 0], "2": [[1, 0], [0, 1]]}


@pytest.mark.parametrize(
    ("mask", "actions", "message"),
    [
        ({"tol": np.ones(2)}, {"tool": Discrete(2)}, "has an entry tol"),
        ((None, np.ones(1)), ORDERED, "has an entry 1"),
        ((np.ones(3),), ORDERED, r"shape \(3,\) for the action 0, which needs \(2,\)"),
        (np.ones(4), ORDERED, "is one array"),
        (np.ones(4), {"b": Discrete(2), "a": Discrete(2)}, "Make the mask a dict or tuple"),
    ],
)
def test_a_mask_that_does_not_fit_is_refused(mask, actions, message):
    with pytest.raises(eqxrl.InputError, match=message):
        masks_by_part(mask, actions)


@pytest.mark.parametrize("agent", [eqxrl.DQN, eqxrl.PQN, eqxrl.SAC, eqxrl.TD3])
def test_other_agents_refuse_by_name(agent):
    with pytest.raises(eqxrl.InputError, match=rf"{agent.__name__} needs .* can act there: PPO\."):
        agent(Workshop())


@pytest.mark.parametrize(
    ("space", "settings", "message"),
    [
        ({}, {}, "a plain dict or tuple"),
        ([Discrete(2)], {}, "a plain dict or tuple"),
        ({"a": gym.Discrete(2)}, {}, r"equivalent is eqxrl.Discrete\(2\)"),
        ((Box(0, 3, (1,), int),), {}, "use MultiDiscrete"),
        ((Discrete(2), Box(0, np.inf, (1,))), {"squash": True}, "needs bounds"),
        ((Discrete(2), Discrete(2)), {"initial_std": 2}, "would have no effect"),
    ],
)
def test_a_space_that_cannot_be_meant_is_refused(space, settings, message):
    env = type("Other", (Workshop,), {"action_space": property(lambda _: space)})()
    with pytest.raises(eqxrl.InputError, match=message):
        PPO(env, **settings)


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"spare": Discrete(2)}, "must be a distrax.Joint with the structure"),
        ({"tool": Discrete(4)}, r"actions of Other\[tool\] need \(4,\)"),
    ],
)
def test_a_network_or_a_policy_for_other_parts_is_refused(changed, message):
    space = Workshop().action_space | changed
    env = type("Other", (Workshop,), {"action_space": property(lambda _: space)})()
    with pytest.raises(eqxrl.InputError, match=message):
        jax.eval_shape(eqxrl.PPO(env, network=Own).init_network, KEY)
    policy = eqxrl.Policy(Own(None, None, key=KEY), env.observation_space, Workshop().action_space)
    with pytest.raises(eqxrl.InputError, match=r"its actions are \{arm: .* the policy's are \{arm"):
        eqxrl.evaluate(policy, env, KEY)
