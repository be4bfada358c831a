"""PPO in Flax/Linen, the PureJaxRL way: the baseline that eqxrl is held against.

It shares no code with eqxrl. `make_train(config)(key)` is one `jit` of nested scans.
`make_train(config)(key, start, draws)` runs the same loop on random draws that were made elsewhere.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import distrax
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training.train_state import TrainState
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, Shaped

from algorithms.linen_envs import EnvKeys, Normalized, Start, VectorEnv

Config = dict[str, Any]
Env = VectorEnv | Normalized

DEFAULTS: Config = {
    "ENV_NAME": "CartPole-v1",
    "LR": 2.5e-4,
    "ANNEAL_LR": True,
    "NUM_ENVS": 4,
    "NUM_STEPS": 128,
    "TOTAL_TIMESTEPS": 500_000,
    "UPDATE_EPOCHS": 4,
    "NUM_MINIBATCHES": 4,
    "GAMMA": 0.99,
    "GAE_LAMBDA": 0.95,
    "CLIP_EPS": 0.2,
    "ENT_COEF": 0.01,
    "VF_COEF": 0.5,
    "MAX_GRAD_NORM": 0.5,
    "ACTIVATION": "tanh",
    "NORMALIZE_ENV": False,
}


def orthogonal(gain: float) -> Callable[..., Array]:
    init = nn.initializers.orthogonal(gain)
    if jax.__version_info__ >= (0, 11, 2) or jax.default_backend() != "cpu":
        return init
    # A batch of QR decompositions can deadlock the CPU threads of jaxlib 0.10.
    return lambda key, *shape: jax.custom_batching.sequential_vmap(lambda x: init(x, *shape))(key)


class ActorCritic(nn.Module):
    action_dim: int
    continuous: bool
    hidden_sizes: tuple[int, ...]
    activation: str

    @nn.compact
    def __call__(self, obs: Float[Array, "*batch feature"]) -> tuple[Any, Float[Array, "*batch"]]:
        def tower(name: str, outputs: int, gain: float) -> Array:
            x = obs
            for depth, width in enumerate(self.hidden_sizes):
                init = orthogonal(np.sqrt(2))
                x = nn.Dense(width, kernel_init=init, name=f"{name}_{depth}")(x)
                x = getattr(nn, self.activation)(x)
            name = f"{name}_{len(self.hidden_sizes)}"
            return nn.Dense(outputs, kernel_init=orthogonal(gain), name=name)(x)

        head, value = tower("actor", self.action_dim, 0.01), tower("critic", 1, 1.0)[..., 0]
        if not self.continuous:
            return distrax.Categorical(logits=head), value
        log_std = self.param("log_std", nn.initializers.zeros, (self.action_dim,))
        return distrax.MultivariateNormalDiag(head, jnp.exp(log_std)), value


class Transition(NamedTuple):
    obs: Float[Array, "..."]
    action: Shaped[Array, "..."]
    log_prob: Float[Array, "..."]
    value: Float[Array, "..."]
    reward: Float[Array, "..."]
    done: Bool[Array, "..."]


class Draws(NamedTuple):
    """What a run, or one iteration of it, would otherwise draw from its key."""

    noise: Float[Array, "*iteration step env action"]
    """Gumbel for discrete actions, and standard normal for continuous ones."""
    env_keys: EnvKeys
    orders: Int[Array, "*iteration epoch sample"]


def num_updates(config: Config) -> int:
    return int(config["TOTAL_TIMESTEPS"]) // config["NUM_STEPS"] // config["NUM_ENVS"]


def create_train_state(config: Config, space: Any, obs: Array, key: PRNGKeyArray) -> TrainState:
    continuous = not hasattr(space, "n")
    network = ActorCritic(
        space.shape[0] if continuous else space.n,
        continuous,
        tuple(config.get("HIDDEN_SIZES", (256, 256) if continuous else (64, 64))),
        config["ACTIVATION"],
    )

    def schedule(count: Any) -> Any:
        update = count // (config["NUM_MINIBATCHES"] * config["UPDATE_EPOCHS"])
        return config["LR"] * (1 - update / num_updates(config))

    optimizer = optax.chain(
        optax.clip_by_global_norm(config["MAX_GRAD_NORM"]),
        optax.adam(schedule if config["ANNEAL_LR"] else config["LR"], eps=1e-5),
    )
    return TrainState.create(apply_fn=network.apply, params=network.init(key, obs), tx=optimizer)


def compute_advantages(
    config: Config, rollout: Transition, last_value: Float[Array, " env"]
) -> Float[Array, "step env"]:
    def backwards(carry: Any, step: Transition) -> Any:
        advantage, next_value = carry
        alive = 1 - step.done
        delta = step.reward + config["GAMMA"] * next_value * alive - step.value
        advantage = delta + config["GAMMA"] * config["GAE_LAMBDA"] * alive * advantage
        return (advantage, step.value), advantage

    start = (jnp.zeros_like(last_value), last_value)
    return jax.lax.scan(backwards, start, rollout, reverse=True, unroll=16)[1]


def loss_fn(
    params: Any, config: Config, apply: Callable, minibatch: tuple[Transition, Array, Array]
) -> Float[Array, ""]:
    step, advantage, target = minibatch
    eps = config["CLIP_EPS"]
    pi, value = apply(params, step.obs)

    value_clipped = step.value + (value - step.value).clip(-eps, eps)
    value_loss = 0.5 * jnp.maximum(jnp.square(value - target), jnp.square(value_clipped - target))

    ratio = jnp.exp(pi.log_prob(step.action) - step.log_prob)
    advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
    actor_loss = -jnp.minimum(ratio * advantage, ratio.clip(1 - eps, 1 + eps) * advantage)
    return (
        actor_loss.mean()
        + config["VF_COEF"] * value_loss.mean()
        - config["ENT_COEF"] * pi.entropy().mean()
    )


def learn_minibatch(config: Config, state: TrainState, minibatch: Any) -> tuple[TrainState, Array]:
    loss, grads = jax.value_and_grad(loss_fn)(state.params, config, state.apply_fn, minibatch)
    return state.apply_gradients(grads=grads), loss


def learn(
    config: Config, state: TrainState, samples: Any, key: PRNGKeyArray, draws: Draws | None = None
) -> TrainState:
    size = config["NUM_STEPS"] * config["NUM_ENVS"]

    def epoch(state: TrainState, key_or_order: Array) -> Any:
        order = key_or_order if draws else jax.random.permutation(key_or_order, size)

        def shuffle(x: Array) -> Array:
            flat = x.reshape(size, *x.shape[2:])
            return flat[order].reshape(config["NUM_MINIBATCHES"], -1, *x.shape[2:])

        minibatches = jax.tree.map(shuffle, samples)
        return jax.lax.scan(lambda state, x: learn_minibatch(config, state, x), state, minibatches)

    epochs = draws.orders if draws else jax.random.split(key, config["UPDATE_EPOCHS"])
    return jax.lax.scan(epoch, state, epochs, config["UPDATE_EPOCHS"])[0]


def sample_with(pi: Any, noise: Float[Array, "env action"]) -> Shaped[Array, "env ..."]:
    if isinstance(pi, distrax.Categorical):
        return jnp.argmax(pi.logits + noise, axis=-1)
    return pi.mean() + pi.stddev() * noise


def collect(config: Config, env: Env, runner: Any, draws: Draws | None = None) -> Any:
    def env_step(runner: Any, drawn: Any) -> Any:
        state, env_state, obs, key = runner
        key, action_key, step_key = jax.random.split(key, 3)
        pi, value = state.apply_fn(state.params, obs)
        noise, step_key = drawn or (None, step_key)
        action = env_action = (
            pi.sample(seed=action_key) if noise is None else sample_with(pi, noise)
        )
        if not hasattr(env.action_space, "n"):
            env_action = jnp.clip(action, env.action_space.low, env.action_space.high)
        next_obs, env_state, reward, done, info = env.step(step_key, env_state, env_action)
        transition = Transition(obs, action, pi.log_prob(action), value, reward, done)
        return (state, env_state, next_obs, key), (transition, info)

    drawn = (draws.noise, draws.env_keys) if draws else None
    return jax.lax.scan(env_step, runner, drawn, config["NUM_STEPS"])


def update_step(config: Config, env: Env, runner: Any, draws: Draws | None = None) -> Any:
    (state, env_state, obs, key), (rollout, info) = collect(config, env, runner, draws)
    advantage = compute_advantages(config, rollout, state.apply_fn(state.params, obs)[1])
    key, learn_key = jax.random.split(key)
    state = learn(config, state, (rollout, advantage, advantage + rollout.value), learn_key, draws)
    return (state, env_state, obs, key), info


def create_env(config: Config) -> Env:
    env = VectorEnv(config)
    prior = config.get("MOMENTS_PRIOR", 1e-4)
    return Normalized(env, config["GAMMA"], prior) if config["NORMALIZE_ENV"] else env


def create_runner(config: Config, env: Env, key: PRNGKeyArray, start: Start | None = None) -> Any:
    key, network_key, reset_key = jax.random.split(key, 3)
    obs, env_state = env.reset(start.env_keys if start else reset_key)
    state = create_train_state(config, env.action_space, obs[0], network_key)
    return state.replace(params=start.params) if start else state, env_state, obs, key


def make_train(
    config: Config, summarise: Callable[[Any], Any] = lambda metrics: metrics
) -> Callable[..., dict[str, Any]]:
    """`summarise` reduces each iteration's metrics before they are stored."""
    config = {**DEFAULTS, **config}
    env = create_env(config)

    def iterate(runner: Any, draws: Draws | None) -> Any:
        runner, metrics = update_step(config, env, runner, draws)
        return runner, summarise(metrics)

    def train(
        key: PRNGKeyArray, start: Start | None = None, draws: Draws | None = None
    ) -> dict[str, Any]:
        runner = create_runner(config, env, key, start)
        runner, metrics = jax.lax.scan(iterate, runner, draws, num_updates(config))
        return {"runner_state": runner, "metrics": metrics}

    return train
