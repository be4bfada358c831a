"""DQN's family: its maths on worked values, and each agent on a toy whose values are known."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqxrl
from eqxrl import blocks, nn
from eqxrl.agents.dqn import munchausen_target
from eqxrl.nn.q_networks import cos_pi
from eqxrl.training.warm_start import Source, StateLayout
from eqxrl.trees import leaves_by_path
from tests.helpers import (
    KEY,
    MORE_AGENTS,
    SMALL_AGENTS,
    assert_identical,
    request,
    slow,
)
from tests.toy_envs import Match, Plateau


def batch_of(reward, discount, obs=None):
    one, no = jnp.zeros((1, 1)) if obs is None else obs, jnp.zeros(1, bool)
    return blocks.ReplayBatch(
        one, jnp.zeros(1, int), jnp.full(1, reward), one, no, no, discount=discount
    )


def test_projection_worked_values():
    atoms, masses = jnp.array([-1.0, 0, 1]), jnp.array([0.2, 0.5, 0.3])
    np.testing.assert_allclose(blocks.project(0.5 + 0.5 * atoms, masses, atoms), [0, 0.45, 0.55])
    np.testing.assert_allclose(blocks.project(9 * atoms, masses, atoms), masses)
    logits = jnp.log(masses)[None]
    [loss], metrics = blocks.categorical_loss(logits, logits, batch_of(0.5, 1.0), -1.0, 1.0)
    assert loss == pytest.approx(-np.log([0.2, 0.5, 0.3]) @ [0.1, 0.35, 0.55])
    assert (metrics["below_v_min"], metrics["above_v_max"]) == pytest.approx((0, 0.3))


def test_quantile_loss_worked_values():
    quantiles, targets = jnp.array([0.0, 1]), jnp.array([0.5, 3])
    assert blocks.quantile_huber_loss(quantiles, blocks.midpoints(2), targets) == 0.90625


def test_munchausen_worked_values():
    def target(q_values, next_q_values=(2.0, 2), obs=None):
        rows = jnp.array([q_values]), jnp.array([next_q_values])
        return munchausen_target(*rows, batch_of(1.0, 0.99, obs), 0.9, 0.03)[0]

    assert target([1, 1.03]) == pytest.approx(2.96513, abs=1e-5)
    assert target([1.0, 3]) == pytest.approx(2.10059, abs=1e-5)
    only_first = {"action_mask": jnp.array([[True, False]])}
    assert target([1.0, 3], [2.0, 50], only_first) == pytest.approx(2.98)


def test_a_noisy_layer_has_factored_noise_and_none_without_a_key():
    layer, x = nn.NoisyDense(4, 3, key=KEY), jnp.ones(4)
    np.testing.assert_allclose(layer(x), x @ layer.weight + layer.bias, atol=1e-6)
    noise = blocks.apply(layer, jnp.ones((20_000, 4)), key=KEY) - layer(x)
    # E|ε| is 0.7228 for a normal that is cut at ±2, and σ is 0.5/√4.
    np.testing.assert_allclose(noise.var(axis=0), 0.25**2 * 0.7228 * (4 * 0.7228 + 1), rtol=0.05)
    assert np.ptp(blocks.apply(layer, jnp.ones((2, 4)), key=KEY, shared=True), axis=0).max() == 0


class Gamble(Match):
    """Action 0 pays 1. Action 1 pays −1 or 5, which is more on average."""

    def step(self, state, action, key):
        reward = jnp.where(action == 0, 1.0, jnp.where(jax.random.bernoulli(key), 5, -1))
        return super().step(state, action, key)._replace(reward=reward)


@pytest.mark.parametrize("name", ["c51", "qrdqn", slow("iqn"), slow("rainbow")])
def test_the_distribution_of_returns_is_learned_and_saved(name, tmp_path):
    atoms = {"v_min": -1, "v_max": 5, "num_atoms": 7} if name in ("c51", "rainbow") else {}
    policy = eqxrl.train(MORE_AGENTS[name](Gamble(), **atoms), KEY).policy
    output, _ = blocks.forward(policy.network, jnp.ones(1), None)
    _, gamble = output[0] if name == "iqn" else output
    if atoms:
        np.testing.assert_allclose(jax.nn.softmax(gamble), [0.5, 0, 0, 0, 0, 0, 0.5], atol=0.1)
    else:
        np.testing.assert_allclose([gamble[0], gamble[-1]], [-1, 5], atol=0.5)
    eqxrl.save_policy(tmp_path / "policy", policy)
    loaded = eqxrl.load_policy(tmp_path / "policy")
    assert_identical(loaded, policy)
    assert (loaded([1.0])[0], loaded.categorical) == (1, bool(atoms))


def test_dqn_s_additions_learn_the_true_values():
    additions = {"loss": "huber", "munchausen": True, "noisy": True, "prioritized": True}
    settings = {x: y for x, y in SMALL_AGENTS["dqn"].keywords.items() if "epsilon" not in x}
    result = eqxrl.train(eqxrl.DQN(Plateau(), **settings, **additions, munchausen_tau=1e-3), KEY)
    values = jax.vmap(result.policy.network)(jnp.array([[0.0], [1.0]]))
    np.testing.assert_allclose(values.max(axis=1), [1, 2], atol=0.1)
    assert result.metrics["epsilon"].max() == 0
    assert "priorities" not in result.metrics


def test_each_part_of_rainbow_can_be_turned_off():
    def lines_of_program(**settings):
        agent = eqxrl.Rainbow(Match(), hidden_sizes=[], **settings)
        state = jax.eval_shape(agent.init, KEY)
        return str(jax.make_jaxpr(agent.step)(state, jnp.int32(0), KEY)).count("\n")

    whole, switches = (
        lines_of_program(),
        ("double", "dueling", "noisy", "prioritized", "distributional"),
    )
    for part in [{"n_step": 1}, *({name: False} for name in switches)]:
        assert lines_of_program(**part) < whole, part


def test_iqn_with_one_hidden_layer_mixes_its_fractions_into_that():
    spaces = eqxrl.Box(-1, 1, (4,)), eqxrl.Discrete(2)
    network = eqxrl.nn.ImplicitQuantileNetwork(*spaces, key=KEY, hidden_sizes=(16,))
    biased = eqx.tree_at(lambda x: x.encoder.layers[0].bias, network, jnp.ones(16))
    quantiles, _ = biased(jnp.zeros(4))
    assert quantiles.std(axis=1).min() > 0


def test_iqn_s_cosines_are_right_to_float32_precision():
    x = np.linspace(0, 64, 100_001, dtype=np.float32)
    exact = np.cos(np.pi * x.astype(np.float64))
    np.testing.assert_allclose(cos_pi(jnp.asarray(x)), exact, atol=5e-7)


def test_a_schedule_that_cannot_be_traced_is_named():
    agent = eqxrl.PPO(Match(), lr_schedule=lambda done: 1 if done < 0.5 else 0)
    with pytest.raises(eqxrl.InputError, match=r"lr_schedule=.* must use jax\.numpy"):
        jax.jit(lambda done: blocks.learning_rate(agent, done))(0.5)


class Stakes(Match):
    """Action 1 pays `high` and action 0 half of that, in episodes that may never end."""

    high: float = 400.0
    ends: bool = True

    def step(self, state, action, key):
        reward = self.high * (1 + action) / 2
        return eqxrl.EnvStep(*self.reset(key), reward, self.ends, False)


@pytest.mark.parametrize("name", ["c51", "rainbow"])
def test_a_support_that_was_not_given_comes_to_cover_the_returns(name):
    def train(high):
        agent = MORE_AGENTS[name](Stakes(high=high), v_min=None, v_max=None)
        result = eqxrl.train(agent, KEY)
        ends = [result.metrics[end][-1] for end in ("v_min", "v_max")]
        values = jax.nn.softmax(result.policy.network(jnp.ones(1))) @ jnp.linspace(*ends, 19)
        return ends, values

    for high in (400, -3000):
        ends, values = train(high)
        np.testing.assert_allclose(ends, [-2 * abs(high), 2 * abs(high)], rtol=1e-5)
        np.testing.assert_allclose(values, [high / 2, high], rtol=0.1)
    assert train(90)[0] == [-100, 100]


def test_the_support_covers_returns_that_outlast_replay_and_a_given_end_stays():
    settings = {"gamma": 0.99, "reward_scale": 0.1, "buffer_size": 40, "v_min": 0, "v_max": None}
    agent = MORE_AGENTS["c51"](Stakes(ends=False), **settings)
    result = eqxrl.train(agent, KEY)
    assert result.metrics["v_min"][-1] == 0
    assert 4000 <= result.metrics["v_max"][-1] <= 8001  # the best return is 40 / (1 - 0.99)
    taken = StateLayout(agent).take(Source("a run", result.policy, leaves_by_path(result.state)))
    assert taken["support"] == result.state.support


def test_returns_beyond_a_given_support_get_a_warning(caplog):
    agent = MORE_AGENTS["c51"](Gamble(), v_min=-1, v_max=2, num_atoms=7)
    eqxrl.train(agent, KEY)
    assert "of the targets' mass lay above v_max=2" in caplog.text
    assert "v_min" not in caplog.text
    caplog.clear()
    eqxrl.run(agent, eval_episodes=0)
    assert caplog.text.count("above v_max=2") == 1


@pytest.mark.parametrize(
    ("agent", "settings", "message"),
    [
        (eqxrl.DQN, {"priority_exponent": 1}, "no effect with prioritized=false"),
        (eqxrl.DQN, {"noisy": True, "epsilon_finish": 0.1}, "no effect with noisy=true"),
        (eqxrl.DQN, {"munchausen": True, "double": True}, "no effect with munchausen=true"),
        (eqxrl.Rainbow, {"distributional": False, "v_max": 5}, "with distributional=false"),
        (eqxrl.PQN, {"norm": "batch", "hidden_sizes": ()}, "norm=batch: would have no effect"),
        (eqxrl.PPO, {"lr_schedule": "cosine", "anneal_lr": False}, "with lr_schedule=cosine"),
        (
            eqxrl.DQN,
            {"noisy": True, "network": lambda *_, key: eqx.nn.MLP(1, 2, 2, 1, key=key)},
            "no noise",
        ),
        (eqxrl.Rainbow, {"dueling": False, "network": lambda *_, key: None}, "dueling=false"),
        (eqxrl.PQN, {"memory_window": 2}, "memory_window=2: would have no effect"),
        (eqxrl.PPO, {"layer_norm": True, "hidden_sizes": ()}, "layer_norm=true: would have no"),
        (eqxrl.PPO, {"target_kl": 0.1, "update_epochs": 1, "num_minibatches": 1}, "one update"),
        (eqxrl.SAC, {"target_entropy": -1}, "and at least 0"),
        (eqxrl.C51, {"v_min": 5, "v_max": 5}, "must be below v_max=5"),
        (eqxrl.C51, {"network": lambda *_, key: eqx.nn.Linear(1, 2, key=key)}, "a row of 51"),
        (eqxrl.IQN, {"network": lambda *_, key: eqx.nn.Linear(1, 2, key=key)}, "fractions"),
    ],
)
def test_what_cannot_be_meant_is_refused(agent, settings, message):
    with pytest.raises(eqxrl.InputError, match=message):
        jax.eval_shape(agent(Match(), **settings).init, KEY)


def test_a_recipe_leaves_out_what_a_switch_makes_idle():
    agent = request(eqxrl.DQN, "env=CartPole-v1", "noisy=true", "lr_schedule=cosine").agent
    assert (agent.noisy, agent.double, agent.anneal_lr) == (True, True, False)


def test_iqn_values_the_next_action_on_other_draws_than_chose_it():
    def network(obs, *, key):
        """Action 0 is worth 0. Action 1 is too, but a draw makes it ±1."""
        fractions = jax.random.uniform(key, (1,))
        return obs * jnp.array([[0.0], [1.0]]) * jnp.sign(fractions - 0.5), jnp.full(1, 0.5)

    def loss(value):
        def online(obs, *, key):
            return jnp.full((2, 1), value), jnp.full(1, 0.5)

        ones = jnp.ones(4000)
        batch = blocks.ReplayBatch(
            ones, jnp.zeros(4000, int), 0 * ones, ones, ones < 0, ones < 0, discount=1.0
        )
        return eqxrl.IQN(Match(), num_quantiles=1).compute_loss(online, network, batch, KEY)[0]

    # One draw for both would give targets of 0.5 on average, and a slope of −0.25.
    assert jax.jit(jax.grad(loss))(0.0) == pytest.approx(0, abs=0.02)
