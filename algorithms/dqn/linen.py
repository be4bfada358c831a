"""DQN in Flax/Linen, the PureJaxRL way: the baseline that eqxrl is held against.

It shares no code with eqxrl. Unlike the original it initialises the network from the run's own
seed, and it misses no update or sync where `NUM_ENVS` does not divide an interval. Several
updates may then fall in one vector step, so the rate decays over whichever there are more of.

`make_train(config)(key, start, draws)` runs the same loop on random draws that were made elsewhere.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax.training.train_state import TrainState
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from algorithms.linen_envs import EnvKeys, Start, VectorEnv

Config = dict[str, Any]

DEFAULTS: Config = {
    "ENV_NAME": "CartPole-v1",
    "NUM_ENVS": 10,
    "BUFFER_SIZE": 10_000,
    "BUFFER_BATCH_SIZE": 128,
    "TOTAL_TIMESTEPS": 500_000,
    "EPSILON_START": 1.0,
    "EPSILON_FINISH": 0.05,
    "EPSILON_ANNEAL_TIME": 250_000,
    "TARGET_UPDATE_INTERVAL": 500,
    "LR": 2.5e-4,
    "LR_LINEAR_DECAY": False,
    "LEARNING_STARTS": 10_000,
    "TRAINING_INTERVAL": 10,
    "GAMMA": 0.99,
    "TAU": 1.0,
}


class QNetwork(nn.Module):
    action_dim: int
    hidden_sizes: tuple[int, ...]

    @nn.compact
    def __call__(self, x: Float[Array, "*batch feature"]) -> Float[Array, "*batch action"]:
        for width in self.hidden_sizes:
            x = nn.relu(nn.Dense(width)(x))
        return nn.Dense(self.action_dim)(x)


class QTrainState(TrainState):
    target_params: Any


class Transition(NamedTuple):
    obs: Float[Array, "..."]
    action: Int[Array, "..."]
    reward: Float[Array, "..."]
    done: Bool[Array, "..."]
    next_obs: Float[Array, "..."]


class Draws(NamedTuple):
    """What a run, or one vector step of it, would otherwise draw from its key."""

    coin: Float[Array, "*step env"]
    random_action: Int[Array, "*step env"]
    env_keys: EnvKeys
    rows: Int[Array, "*step update sample"]


def num_vector_steps(config: Config) -> int:
    return int(config["TOTAL_TIMESTEPS"]) // config["NUM_ENVS"]


def create_train_state(config: Config, space: Any, obs: Array, key: PRNGKeyArray) -> QTrainState:
    network = QNetwork(space.n, tuple(config.get("HIDDEN_SIZES", (120, 84))))
    params = network.init(key, obs)
    horizon = num_vector_steps(config) * max(1, config["NUM_ENVS"] / config["TRAINING_INTERVAL"])

    def schedule(count: Any) -> Any:
        return config["LR"] * (1 - count / horizon)

    optimizer = optax.adam(schedule if config["LR_LINEAR_DECAY"] else config["LR"])
    return QTrainState.create(
        apply_fn=network.apply, params=params, target_params=params, tx=optimizer
    )


def loss_fn(params: Any, config: Config, state: QTrainState, batch: Transition) -> Float[Array, ""]:
    next_q = state.apply_fn(state.target_params, batch.next_obs).max(axis=-1)
    target = batch.reward + (1 - batch.done) * config["GAMMA"] * next_q
    q_values = state.apply_fn(params, batch.obs)
    chosen = jnp.take_along_axis(q_values, batch.action[:, None], axis=-1)[:, 0]
    return jnp.mean(jnp.square(chosen - target))


def exploration_rate(config: Config, timesteps: Int[Array, ""]) -> Float[Array, ""]:
    start, finish = config["EPSILON_START"], config["EPSILON_FINISH"]
    return jnp.maximum(start + (finish - start) / config["EPSILON_ANNEAL_TIME"] * timesteps, finish)


def explore(
    q_values: Float[Array, "env action"],
    epsilon: Array,
    key: PRNGKeyArray,
    draws: Draws | None = None,
) -> Array:
    action_key, coin_key = jax.random.split(key)
    num_envs, num_actions = q_values.shape
    random_action = jax.random.randint(action_key, (num_envs,), 0, num_actions)
    coin = jax.random.uniform(coin_key, (num_envs,))
    if draws:
        coin, random_action = draws.coin, draws.random_action
    return jnp.where(coin < epsilon, random_action, q_values.argmax(axis=-1))


def learn_and_sync(
    config: Config, state: QTrainState, timesteps: Int[Array, ""], sample: Callable[[int], Any]
) -> tuple[QTrainState, Float[Array, ""]]:
    """Do what falls due in the vector step that starts at `timesteps`."""

    def due(interval: int, after: int) -> list[Array]:
        reached = jnp.maximum(timesteps + config["NUM_ENVS"], after) // interval
        count = reached - jnp.maximum(timesteps, after) // interval
        return [count > index for index in range(-(-config["NUM_ENVS"] // interval))]

    loss = jnp.float32(0)
    for index, is_due in enumerate(due(config["TRAINING_INTERVAL"], config["LEARNING_STARTS"])):

        def learn(state: QTrainState, _: Array, index: int = index) -> Any:
            loss, grads = jax.value_and_grad(loss_fn)(state.params, config, state, sample(index))
            return state.apply_gradients(grads=grads), loss

        state, loss = jax.lax.cond(is_due, learn, lambda *same: same, state, loss)

    def sync(state: QTrainState) -> QTrainState:
        target = optax.incremental_update(state.params, state.target_params, config["TAU"])
        return state.replace(target_params=target)

    for is_due in due(config["TARGET_UPDATE_INTERVAL"], 0):
        state = jax.lax.cond(is_due, sync, lambda same: same, state)
    return state, loss


def make_train(
    config: Config, summarise: Callable[[Any], Any] = lambda metrics: metrics
) -> Callable[..., dict[str, Any]]:
    """`summarise` reduces each iteration's metrics before they are stored."""
    config = {**DEFAULTS, **config}
    env = VectorEnv(config)
    num_envs = config["NUM_ENVS"]
    capacity = int(config["BUFFER_SIZE"]) // num_envs * num_envs

    def vector_step(runner: Any, inputs: tuple[Int[Array, ""], Draws | None]) -> Any:
        timesteps, draws = inputs
        state, buffer, env_state, obs, key = runner
        key, action_key, step_key, sample_key = jax.random.split(key, 4)
        epsilon = exploration_rate(config, timesteps)
        action = explore(state.apply_fn(state.params, obs), epsilon, action_key, draws)
        step_key = draws.env_keys if draws else step_key
        next_obs, env_state, reward, done, info = env.step(step_key, env_state, action)
        buffer = jax.tree.map(
            lambda slots, new: jax.lax.dynamic_update_slice_in_dim(
                slots, new, timesteps % capacity, 0
            ),
            buffer,
            Transition(obs, action, reward.astype(jnp.float32), done, next_obs),
        )

        def sample(index: int) -> Transition:
            key = jax.random.fold_in(sample_key, index) if index else sample_key
            filled = jnp.minimum(timesteps + num_envs, capacity)
            rows = jax.random.randint(key, (config["BUFFER_BATCH_SIZE"],), 0, filled)
            rows = draws.rows[index] if draws else rows
            return jax.tree.map(lambda slots: slots[rows], buffer)

        state, loss = learn_and_sync(config, state, timesteps, sample)
        metrics = {"timesteps": timesteps + num_envs, "updates": state.step, "loss": loss}
        metrics["returns"] = info["returned_episode_returns"].mean()
        # For curves that weigh every episode alike.
        metrics["episodes"] = info["returned_episode"].sum()
        metrics["return_sum"] = (info["returned_episode_returns"] * info["returned_episode"]).sum()
        return (state, buffer, env_state, next_obs, key), summarise(metrics)

    def train(
        key: PRNGKeyArray, start: Start | None = None, draws: Draws | None = None
    ) -> dict[str, Any]:
        key, network_key, reset_key = jax.random.split(key, 3)
        obs, env_state = env.reset(start.env_keys if start else reset_key)
        state = create_train_state(config, env.action_space, obs[0], network_key)
        if start:
            state = state.replace(params=start.params, target_params=start.params)
        slots = jnp.zeros((capacity, *obs.shape[1:]), obs.dtype)
        scalars = (jnp.zeros(capacity, dtype) for dtype in (jnp.int32, jnp.float32, bool))
        runner = (state, Transition(slots, *scalars, slots), env_state, obs, key)  # pyright: ignore[reportCallIssue]
        timesteps = jnp.arange(num_vector_steps(config)) * num_envs
        runner, metrics = jax.lax.scan(vector_step, runner, (timesteps, draws))
        return {"runner_state": runner, "metrics": metrics}

    return train
