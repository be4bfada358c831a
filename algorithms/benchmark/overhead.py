"""Time small pieces of training in each stack, unjitted, jitted per call and inside one scan."""

import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from algorithms.benchmark.stacks import STACKS, Stack
from algorithms.rounds import alternate

NUM_ENVS, BATCH = 4, 128
# For each mode: the calls in one timed run, and the seeds side by side.
MODES = {
    "unjitted": (5, 1),
    "jit per call": (500, 1),
    "one scan": (2000, 1),
    "one scan, 16 seeds": (200, 16),
}


class Carry(NamedTuple):
    model: Any
    batch: Array
    envs: Any
    key: PRNGKeyArray


@functools.cache
def _cartpole() -> Any:
    return gymnax.make("CartPole-v1")[0]


def forward_pass(stack: Stack, carry: Carry) -> Carry:
    # The output feeds the next input, so that a loop cannot hoist the work.
    return carry._replace(batch=carry.batch + 1e-6 * stack.forward(carry.model)(carry.batch)[:, :1])


def collection(stack: Stack, carry: Carry) -> Carry:
    key, action_key, env_key = jax.random.split(carry.key, 3)
    obs, state = carry.envs
    action = jax.random.categorical(action_key, stack.forward(carry.model)(obs))
    envs = jax.vmap(_cartpole().step)(jax.random.split(env_key, NUM_ENVS), state, action)[:2]
    return carry._replace(envs=envs, key=key)


def update(stack: Stack, carry: Carry) -> Carry:
    def loss(forward: Any) -> Array:
        outputs = forward(carry.batch)
        return jnp.mean((outputs - carry.batch[:, : outputs.shape[1]]) ** 2)

    return carry._replace(model=stack.descend(carry.model, loss))


def full_step(stack: Stack, carry: Carry) -> Carry:
    carry = collection(stack, carry)
    batch = jnp.concatenate([carry.envs[0], carry.batch[:-NUM_ENVS]])
    return update(stack, carry._replace(batch=batch))


def sgd_step(stack: Stack, carry: Carry) -> Carry:
    return update(stack, carry._replace(batch=jnp.roll(carry.batch, 1, axis=1)))


class Workload(NamedTuple):
    step: Callable[[Stack, Carry], Carry]
    sizes: tuple[int, ...] = (4, 64, 64, 2)
    optimizer: Any = optax.adam
    batch: int = BATCH


WORKLOADS = {
    "forward pass": Workload(forward_pass),
    "collection": Workload(collection),
    "update": Workload(update),
    "full step": Workload(full_step),
    "per-sample SGD": Workload(sgd_step, (10, 100, 1), optax.sgd, 1),
}


def time_workload(workload: Workload, mode: str, runs: int) -> dict[str, float]:
    """The median microseconds per call in each stack."""
    return {name: float(np.median(x)) for name, x in time_rounds(workload, mode, runs).items()}


def time_rounds(
    workload: Workload, mode: str, rounds: int
) -> dict[str, Float[np.ndarray, " round"]]:
    """The microseconds per call in each stack, in alternating rounds."""
    runners = {name: _runner(workload, build, mode) for name, build in STACKS.items()}
    alternate(runners, 1)  # the first run compiles
    calls = MODES[mode][0]
    return {name: 1e6 * seconds / calls for name, seconds in alternate(runners, rounds).items()}


def _runner(workload: Workload, build: Any, mode: str) -> Callable[[], float]:
    calls, seeds = MODES[mode]
    stack = build(workload.sizes, workload.optimizer, 1e-3)
    step = functools.partial(workload.step, stack)

    def start(key: PRNGKeyArray) -> Carry:
        batch = jax.random.normal(key, (workload.batch, workload.sizes[0]))
        envs = jax.vmap(_cartpole().reset)(jax.random.split(key, NUM_ENVS))
        uses_envs = workload.step in (collection, full_step)
        return Carry(stack.init(key), batch, envs if uses_envs else None, key)

    def scan(carry: Carry) -> Carry:
        return jax.lax.scan(lambda carry, _: (step(carry), None), carry, length=calls)[0]

    starts = [start(jax.random.key(0))] * seeds
    first = jax.tree.map(lambda *x: jnp.stack(x), *starts) if seeds > 1 else starts[0]
    if mode.startswith("one scan"):
        call, repeats = jax.jit(jax.vmap(scan) if seeds > 1 else scan), 1
    else:
        call, repeats = step if mode == "unjitted" else stack.jit(lambda carry: step(carry)), calls

    def run() -> float:
        began, carry = time.perf_counter(), first
        for _ in range(repeats):
            carry = call(carry)
        jax.block_until_ready(carry)
        return time.perf_counter() - began

    return run
