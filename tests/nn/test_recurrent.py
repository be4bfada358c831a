"""Recurrent PPO, and its cells."""

import chex
import distrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqxrl
from eqxrl import blocks, nn
from tests.helpers import KEY, SMALL_AGENTS, slow
from tests.own_networks import OwnRecurrent
from tests.toy_envs import Plateau, Recall

small_ppo = SMALL_AGENTS["ppo"]
XS = jax.random.normal(KEY, (7, 4))


def test_the_gated_cells_are_equinox_s():
    def transplant(theirs, ours):
        return eqx.tree_at(
            lambda cell: (cell.weight_ih, cell.weight_hh),
            theirs(4, 4, use_bias=False, key=KEY),
            (ours.from_input.weight.T, ours.from_memory.weight.T),
        )

    gru, lstm = nn.GRU(4, key=KEY), nn.LSTM(4, key=KEY)
    expected = transplant(eqx.nn.GRUCell, gru)(XS[0], XS[1])
    np.testing.assert_allclose(gru(XS[0], XS[1])[1], expected, atol=1e-6)
    expected = transplant(eqx.nn.LSTMCell, lstm)(XS[0], (XS[1], XS[2]))
    np.testing.assert_allclose(lstm(XS[0], XS[1:3])[1], expected, atol=1e-6)


def test_s5_starts_from_hippo_and_holds_its_input_over_a_step():
    [layer] = jax.jit(lambda: nn.S5(4, key=KEY, depth=1))().layers
    roots = np.sqrt(2 * np.arange(4) + 1)
    legs = -np.tril(np.outer(roots, roots), -1) - np.diag(np.arange(4) + 1)
    normal = np.linalg.eigvals(legs + np.outer(roots, roots) / 2)
    eigenvalues = np.asarray(-layer.decay + 1j * layer.frequency, complex)
    np.testing.assert_allclose(eigenvalues, sorted(normal, key=np.imag)[:2], rtol=1e-5)

    factor, drive = jax.jit(lambda: layer.discretised(XS[0]))()
    pushed, steps = (XS[0] @ layer.into_state).reshape(2, 2), np.exp(layer.log_step)
    times = (np.arange(1000)[:, None] + 0.5) / 1000 * steps
    integral = np.exp(eigenvalues * times).mean(axis=0) * steps
    np.testing.assert_allclose(factor, np.exp(eigenvalues * steps), rtol=1e-5)
    np.testing.assert_allclose(drive, integral * (pushed[0] + 1j * pushed[1]), rtol=1e-3)


def test_a_mingru_s_worked_values():
    # Gates of 3/4 and 1/4, and a candidate of twice the input.
    layer = (jnp.array([[0.0, 2.0, 0.0]]), jnp.log(jnp.array([3, 1, 1 / 3])))
    cell = eqx.tree_at(lambda x: tuple(jax.tree.leaves(x)), nn.MinGRU(1, key=KEY), layer)
    xs, ended = jnp.array([[2.0], [0.0], [4.0]]), jnp.array([False, True, False])
    memories = np.array([[8 / 4 + 3], [5 / 4], [6]])
    found = jax.jit(nn.MinGRU.unroll)(cell, xs, jnp.array([8.0]), ended)
    np.testing.assert_allclose(found, memories / 4 + 3 * xs / 4, rtol=1e-6)


@pytest.mark.parametrize("cell_class", [nn.GRU, nn.LSTM, nn.MinGRU, nn.S5])
def test_a_sequence_equals_its_steps_and_an_episode_forgets_the_last(cell_class):
    cell, ended = jax.jit(lambda: cell_class(4, key=KEY))(), jnp.arange(7) == 2
    step, unroll = jax.jit(cell_class.__call__), jax.jit(cell_class.unroll)
    start = memory = cell.initial_memory() + 0.5
    outputs = []
    for x, end in zip(XS, ended, strict=True):
        output, memory = step(cell, x, memory)
        outputs.append(output)
        memory = cell.initial_memory() if end else memory
    found = unroll(cell, XS, start, ended)
    np.testing.assert_allclose(found, outputs, atol=1e-5)
    other = unroll(cell, XS.at[:3].set(9), -start, ended)
    np.testing.assert_array_equal(other[3:], found[3:])


@pytest.mark.parametrize("cell_class", [nn.GRU, nn.LSTM])
def test_a_gpu_s_form_of_a_sequence_has_a_cpu_s_first_and_second_gradients(cell_class, monkeypatch):
    cell = jax.jit(lambda: cell_class(4, key=KEY))()
    xs, ended = jax.random.normal(KEY, (2, 19, 4)), jnp.arange(19) % 7 == 0  # 19 leaves a remainder

    def loss(cell):
        outputs = jax.vmap(lambda xs: cell.unroll(xs, cell.initial_memory() + 0.5, ended))(xs)
        return jnp.square(outputs).mean()

    def gradients(backend):
        monkeypatch.setattr(jax, "default_backend", lambda: backend)

        def after_a_step(cell):
            grads = jax.grad(loss)(cell)
            return loss(jax.tree.map(jnp.subtract, cell, grads)), grads

        return jax.jit(jax.value_and_grad(after_a_step, has_aux=True))(cell)

    chex.assert_trees_all_close(gradients("gpu"), gradients("cpu"), atol=1e-6)


@pytest.mark.parametrize("steps", [1, 7])
def test_unrolled_returns_are_the_same_with_no_loop(steps):
    def returns(unroll):
        ended = XS[:steps, 2] > 0.5
        options = {"terminal": ended, "ended": ended, "gamma": 0.9, "trace_lambda": 0.8}
        return blocks.lambda_returns(XS[:steps, 0], XS[:steps, 1], **options, unroll=unroll)

    returns = jax.jit(returns, static_argnums=0)
    np.testing.assert_allclose(returns(True), returns(False), rtol=1e-6)
    assert "stablehlo.while" not in returns.lower(True).as_text()


@pytest.mark.parametrize(
    "settings",
    [
        slow({"memory": "lstm", "memory_size": 8}),
        {"memory": "mingru", "memory_size": 8},
        slow({"memory": "s5", "memory_size": 8}),
        {"network": OwnRecurrent, "hidden_sizes": None},
    ],
    ids=["lstm", "mingru", "s5", "own"],
)
def test_every_ratio_is_one_before_the_first_update(settings):
    agent = small_ppo(Recall(), **settings)  # 16 steps: both rollouts end within an episode

    @jax.jit
    def second_rollout():
        state = agent.init(KEY)
        network = state.learner.network
        collector, _, _ = agent.collect_rollout(network, state.collector, KEY)
        collector, judged, _ = agent.collect_rollout(network, collector, jax.random.key(1))
        batch = agent.compute_advantages(network, collector, judged)
        return batch, agent.evaluate_actions(network, batch, KEY)[0]

    batch, (log_prob, _, value) = second_rollout()
    np.testing.assert_allclose(log_prob, batch.log_prob, atol=1e-5)
    np.testing.assert_allclose(value, batch.value, atol=1e-5)


class StepCounter(eqx.Module):
    """Its value is the number of observations that it has seen before this one."""

    def initial_memory(self):
        return jnp.zeros(())

    def __call__(self, obs, memory):
        return distrax.Categorical(logits=jnp.zeros(2)), memory, memory + 1


def test_a_bootstrap_remembers_its_own_episode():
    settings = {"network": lambda *_, key: StepCounter(), "hidden_sizes": None}
    agent = small_ppo(Plateau(), num_steps=5, gae_lambda=0, **settings)

    @jax.jit
    def first_batch():
        collector = agent.init(KEY).collector
        collector, judged, _ = agent.collect_rollout(StepCounter(), collector, KEY)
        return agent.compute_advantages(StepCounter(), collector, judged)

    batch = first_batch()
    # Step 3 is cut off by the time limit, and step 5 by the rollout's end.
    rewards, next_values = np.array([0, 1, 1, 0, 1]), np.array([1, 2, 3, 1, 2])
    np.testing.assert_allclose((batch.value + batch.advantage)[0], rewards + 0.5 * next_values)


@pytest.mark.parametrize(
    ("memory", "continuous"),
    [("gru", True), slow("lstm", False), slow("mingru", False), slow("s5", False)],
)
def test_memory_is_learned_and_carried_through_saving_and_evaluation(memory, continuous, tmp_path):
    env = Recall(continuous)
    agent = small_ppo(env, memory=memory, memory_size=16, gamma=0.9, total_timesteps=25_600)
    eqxrl.save_policy(tmp_path / "policy", eqxrl.train(agent, KEY).policy)
    assert eqxrl.evaluate(eqxrl.load_policy(tmp_path / "policy"), env, KEY).mean() == 1


@pytest.mark.parametrize("name", ["ppo", slow("pqn")])
def test_a_mingru_learns_memory_chain(name):
    settings = {"memory": "mingru", "hidden_sizes": (32,), "gamma": 0.99}
    agent = SMALL_AGENTS[name]("MemoryChain-bsuite", **settings)
    policy = eqxrl.train(agent, KEY).policy
    assert eqxrl.evaluate(policy, agent.env, KEY).mean() >= 0.9  # 0 without a memory


def test_settings_that_do_not_fit_a_memory_are_refused():
    with pytest.raises(eqxrl.InputError, match="with a memory, num_envs = 6"):
        eqxrl.PPO(Recall(), memory="gru", num_envs=6)
    with pytest.raises(eqxrl.InputError, match="memory_size=8: would have no effect"):
        eqxrl.PPO(Recall(), memory_size=8)
    with pytest.raises(eqxrl.InputError, match="memory=gru: would have no effect"):
        eqxrl.PPO(Recall(), memory="gru", network=OwnRecurrent)
    with pytest.raises(eqxrl.InputError, match="must be even"):
        eqxrl.train(eqxrl.PPO(Recall(), memory="s5", memory_size=7), KEY)
    with pytest.raises(eqxrl.InputError, match="only PPO and PQN train those"):
        eqxrl.train(eqxrl.DQN(Recall(), network=OwnRecurrent), KEY)
