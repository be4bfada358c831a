import chex
import distrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqxrl
from eqxrl import Box, Discrete, nn
from eqxrl.blocks.actions import FewCategories
from eqxrl.nn.layers import matmul
from tests.helpers import KEY, python


def test_discrete_leaves_are_one_hot_and_the_rest_is_flattened():
    torso = nn.FlatTorso({"cell": Discrete(3), "image": Box(0, 255, (2, 1), np.uint8)})
    features = torso({"cell": jnp.array(1), "image": jnp.array([[7], [9]], jnp.uint8)})
    assert list(features) == [0, 1, 0, 7, 9]
    assert torso.out_size == 5


def test_many_seeds_get_orthogonal_weights_without_a_deadlock():
    script = """
import jax, numpy as np, eqxrl
def build(key):
    return eqxrl.nn.ActorCritic(eqxrl.Box(0, 1, (64,)), eqxrl.Discrete(2), key=key)
build, keys = jax.jit(jax.vmap(build)), jax.random.split(jax.random.key(0), 4)
for _ in range(200):
    weights = np.asarray(build(keys).actor.layers[0].weight)
np.testing.assert_allclose(weights @ weights.mT, np.tile(2 * np.eye(64), (4, 1, 1)), atol=1e-4)
assert len(set(weights[:, 0, 0])) == 4
"""
    python("-c", script, timeout=600)  # a deadlocked thread cannot be stopped in this process


def test_the_convolutional_torso_is_a_convolution():
    torso = nn.ConvTorso({"image": Box(0, 1, (10, 9, 4)), "lives": Box(0, 9, ())}, key=KEY)
    image = jax.random.normal(KEY, (10, 9, 4))
    kernel, layout = torso.filters.weight.reshape(3, 3, 4, 16), ("NHWC", "HWIO", "NHWC")
    maps = jax.lax.conv_general_dilated(image[None], kernel, (1, 1), "VALID", None, None, layout)
    features = torso({"image": image, "lives": jnp.array(3.0)})
    np.testing.assert_allclose(features, [*np.maximum(maps, 0).ravel(), 3], atol=1e-5)
    assert torso.out_size == len(features)


def test_a_convolutional_agent_trains_on_minatar_and_is_saved(tmp_path):
    agent = eqxrl.PPO("Breakout-MinAtar", network="conv", hidden_sizes=[8], total_timesteps=1024)
    result = eqxrl.train(agent, KEY)
    assert np.isfinite(result.metrics["loss"]).all()
    eqxrl.save_policy(tmp_path / "conv", result.policy)
    assert eqx.tree_equal(eqxrl.load_policy(tmp_path / "conv").network, result.policy.network)


def test_actor_critic_gains():
    network = jax.jit(lambda: nn.ActorCritic(Box(0, 1, (4,)), Discrete(2), key=KEY))()
    for tower, final_gain in ((network.actor, 0.01), (network.critic, 1)):
        for layer, gain in zip(tower.layers, (2**0.5, 2**0.5, final_gain), strict=True):
            np.testing.assert_allclose(
                np.linalg.svd(layer.weight, compute_uv=False), gain, rtol=1e-4
            )
            assert not np.any(layer.bias)


def returning(make_output):
    return lambda observation_space, action_space, *, key: eqx.nn.Lambda(lambda obs: make_output())


@pytest.mark.parametrize(
    ("agent", "env", "make_output", "message"),
    [
        (eqxrl.PPO, "CartPole-v1", lambda: jnp.zeros(2), "distrax distribution, scalar value"),
        (
            eqxrl.PPO,
            "CartPole-v1",
            lambda: (distrax.Categorical(jnp.zeros(3)), jnp.zeros(())),
            r"logits of shape \(3,\).*need \(2,\)",
        ),
        (
            eqxrl.PPO,
            "Pendulum-v1",
            lambda: (distrax.Normal(jnp.zeros(1), 1.0), jnp.zeros(())),
            "Independent",
        ),
        (eqxrl.PPO, "CartPole-v1", lambda: (distrax.Normal(0.0, 1.0), jnp.zeros(())), "continuous"),
        (eqxrl.DQN, "CartPole-v1", lambda: jnp.zeros(3), r"Q-value per action.*not \(3,\)"),
    ],
)
def test_a_network_with_the_wrong_output_is_refused(agent, env, make_output, message, tmp_path):
    with pytest.raises(eqxrl.InputError, match=message):
        eqxrl.run(agent(env, network=returning(make_output)), out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_instances_and_idle_settings_are_refused():
    with pytest.raises(
        eqxrl.InputError, match=r"every seed the same weights.*lambda observation_space"
    ):
        eqxrl.DQN("CartPole-v1", network=eqx.nn.MLP(4, 2, 8, 1, key=KEY))
    with pytest.raises(
        eqxrl.InputError, match=r"network\(observation_space, action_space, \*, key\)"
    ):
        eqxrl.DQN("CartPole-v1", network=lambda key: None)
    with pytest.raises(eqxrl.InputError, match=r"hidden_sizes=\[8\]: would have no effect"):
        eqxrl.DQN("CartPole-v1", network=nn.QNetwork, hidden_sizes=(8,))
    with pytest.raises(eqxrl.InputError, match="activation=relu: would have no effect"):
        eqxrl.PPO("CartPole-v1", network=nn.ActorCritic, activation="relu")


@pytest.mark.parametrize("shape", [(3, 20), (20, 2), (1, 1), (20, 20)])
def test_dense_layers_have_the_values_and_gradients_of_a_plain_product(shape):
    def loss(product, x, weight):
        return jnp.sin(jax.vmap(product, (0, None))(x, weight)).sum()

    inputs = jax.random.normal(KEY, (5, shape[0])), jax.random.normal(jax.random.key(1), shape)

    def derivatives(product):
        def slope(*inputs):
            value, grads = jax.value_and_grad(loss, (1, 2))(product, *inputs)
            return sum(jnp.sin(grad).mean() for grad in grads), (value, grads)

        return jax.jit(jax.grad(slope, (0, 1), has_aux=True))(*inputs)  # second order too

    found, expected = derivatives(matmul), derivatives(jnp.matmul)
    chex.assert_trees_all_close(found, expected, rtol=1e-4, atol=1e-5)


def test_few_categories_is_distrax_s_categorical():
    def figures(make, logits):
        distribution = make(logits=logits)
        log_probs = jax.vmap(distribution.log_prob)(jnp.array([0, 1, 2, 3]))
        return distribution.entropy() + log_probs[0], (log_probs, distribution.mode())

    logits, differentiate = (
        jnp.array([100.0, -jnp.inf, 101.0]),
        jax.value_and_grad(figures, 1, True),
    )
    expected = differentiate(distrax.Categorical, logits)
    chex.assert_trees_all_close(differentiate(FewCategories, logits), expected, rtol=1e-5)


def test_a_dense_layer_takes_integers_and_checks_their_number():
    layer = nn.Dense(4, 16, key=KEY)
    grads = eqx.filter_grad(lambda layer: jax.vmap(layer)(jnp.ones((5, 4), jnp.uint8)).sum())(layer)
    assert (grads.weight == 5).all()
    with pytest.raises(AssertionError, match="dimension"):
        layer(jnp.ones(3))
