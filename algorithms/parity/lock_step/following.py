"""Run the Linen reference on a record's draws, and pair what both sides end with."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from algorithms.dqn import linen as dqn
from algorithms.linen_envs import EnvKeys, Start, VectorEnv
from algorithms.parity.lock_step.cases import CASES, SEEDS
from algorithms.parity.lock_step.compiling import quick_jit
from algorithms.parity.lock_step.recording import Record
from algorithms.parity.weights import change, linen_params
from algorithms.ppo import linen as ppo

Pairs = dict[str, tuple[PyTree[np.ndarray], PyTree[np.ndarray]]]


def follow(name: str, record: Record) -> Pairs:
    """Quantities as pairs of (eqxrl, Linen), each with the seeds as its first axis."""
    return {"ppo": _follow_ppo, "dqn": _follow_dqn}[CASES[name].agent](name, record)


@functools.cache
def own_initial_params(name: str) -> PyTree[np.ndarray]:
    """The weights that the reference would begin with, if it were given none."""
    return jax.device_get(_initialiser(name)(np.arange(SEEDS)))


def lower_reference(name: str) -> list[jax.stages.Lowered]:
    """The programs that initialise the reference and that follow a record, without a record."""
    config, seeds = CASES[name].config, np.arange(SEEDS)
    envs, space = config["NUM_ENVS"], VectorEnv(config).action_space

    def blank(*shape: int, dtype: Any = jnp.float32) -> Any:
        return jax.ShapeDtypeStruct((SEEDS, *shape), dtype)

    def keys(*time: int) -> Any:
        return blank(*time, envs, dtype=jax.random.key(0).dtype)

    if CASES[name].agent == "ppo":
        time = (ppo.num_updates(config), config["NUM_STEPS"])
        noise = blank(*time, envs, space.n if hasattr(space, "n") else space.shape[0])
        orders = blank(time[0], config["UPDATE_EPOCHS"], time[1] * envs, dtype=jnp.int32)
        draws = ppo.Draws(noise, EnvKeys(keys(*time), keys(*time)), orders)
    else:
        steps, updates = dqn.num_vector_steps(config), math.ceil(envs / config["TRAINING_INTERVAL"])
        coin, action = blank(steps, envs), blank(steps, envs, dtype=jnp.int32)
        rows = blank(steps, updates, config["BUFFER_BATCH_SIZE"], dtype=jnp.int32)
        draws = dqn.Draws(coin, action, EnvKeys(keys(steps), keys(steps)), rows)
    start = Start(jax.eval_shape(_initialiser(name), seeds), EnvKeys(keys()))
    return [_initialiser(name).lower(seeds), _reference(name).lower(start, draws)]


@functools.cache
def _initialiser(name: str) -> jax.stages.Wrapped:
    config, reference = CASES[name].config, {"ppo": ppo, "dqn": dqn}[CASES[name].agent]
    env = VectorEnv(config)

    def params(seed: Int[Array, ""]) -> PyTree:
        key = jax.random.key(seed)
        return reference.create_train_state(config, env.action_space, env.reset(key)[0], key).params

    return quick_jit(functools.partial(jax.lax.map, params))


@functools.cache
def _reference(name: str) -> jax.stages.Wrapped:
    case = CASES[name]
    train = {"ppo": ppo, "dqn": dqn}[case.agent].make_train(case.config | {"MOMENTS_PRIOR": 0.0})

    def train_seed(start: Start, draws: Any) -> Any:
        result = train(jax.random.key(0), start, draws)
        return result["runner_state"][:-1], result["metrics"]

    return quick_jit(jax.vmap(train_seed))


def _run(name: str, record: Record, draws: Any) -> Any:
    first_keys = EnvKeys(jax.random.wrap_key_data(jnp.asarray(record.start_keys[:, 0])))
    return jax.device_get(_reference(name)(Start(record.initial_params, first_keys), draws))


def _env_keys(record: Record, *time: int) -> EnvKeys:
    """An env that ends an episode gets the start that eqxrl's env is in one step later."""
    shape = (SEEDS, *time, *record.step_keys.shape[-2:])
    keys = (record.start_keys[:, 1:], record.step_keys)
    return EnvKeys(*(jax.random.wrap_key_data(jnp.reshape(data, shape)) for data in keys))


def _follow_ppo(name: str, record: Record) -> Pairs:
    config, ours = CASES[name].config, record.result
    iterations = ppo.num_updates(config)
    draws = ppo.Draws(
        jnp.asarray(record.drawn["action noise"]),
        _env_keys(record, iterations, config["NUM_STEPS"]),
        jnp.reshape(record.drawn["shuffles"], (SEEDS, iterations, config["UPDATE_EPOCHS"], -1)),
    )
    (state, env_state, _), metrics = _run(name, record, draws)
    ended = metrics["returned_episode"]
    returns, lengths = (metrics[f"returned_episode_{x}"] * ended for x in ("returns", "lengths"))
    pairs = {
        "weight changes": _changes(record, ours.policy.network, state.params),
        "episode curve": (ours.metrics["episodes"], _by_point(record, ended)),
        "return curve": (ours.metrics["episode_return"], _means(record, returns, ended)),
        "length curve": (ours.metrics["episode_length"], _means(record, lengths, ended)),
    }
    if config["NORMALIZE_ENV"]:
        _, seen, earned, _ = env_state
        for quantity, our, their in (
            ("observation moments", ours.policy.normalizer.moments[0], seen),
            ("return moments", ours.state.reward_normalizer.moments, earned),
        ):
            assert our is not None
            pairs[quantity] = ((our.mean, our.variance), (their.mean, their.var))
    return pairs


def _follow_dqn(name: str, record: Record) -> Pairs:
    config, ours = CASES[name].config, record.result
    steps = dqn.num_vector_steps(config)
    exploration, rows = (
        jnp.reshape(drawn, (SEEDS, steps, *drawn.shape[3:]))
        for drawn in (record.drawn["exploration"], record.drawn["replay indices"])
    )
    random_action = (exploration[..., 1] * VectorEnv(config).action_space.n).astype(np.int32)
    draws = dqn.Draws(exploration[..., 0], random_action, _env_keys(record, steps), rows)
    (state, *_), metrics = _run(name, record, draws)
    returns, episodes = metrics["return_sum"], metrics["episodes"]
    target = ours.state.target_network.unpack()
    pairs = {
        "weight changes": _changes(record, ours.policy.network, state.params),
        "target changes": _changes(record, target, state.target_params),
        "episode curve": (ours.metrics["episodes"], _by_point(record, episodes)),
        "return curve": (ours.metrics["episode_return"], _means(record, returns, episodes)),
    }
    updates = np.diff(metrics["updates"], prepend=0)
    if updates.max() == 1:  # of several updates in a step, the reference logs only the last
        pairs["loss curve"] = (ours.metrics["loss"], _means(record, metrics["loss"], updates))
    return pairs


def _changes(record: Record, network: Any, their_params: PyTree) -> tuple[PyTree, PyTree]:
    start = record.initial_params
    return change(linen_params(network), start), change(their_params, start)


def _by_point(record: Record, values: np.ndarray) -> Float[np.ndarray, "seed point"]:
    """Totals by log point. In runs this short, each iteration is one."""
    return values.reshape(SEEDS, len(record.result.steps), -1).sum(axis=-1, dtype=float)


def _means(record: Record, sums: np.ndarray, counts: np.ndarray) -> Float[np.ndarray, "seed point"]:
    return _by_point(record, sums) / _by_point(record, counts)
