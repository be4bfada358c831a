"""The compiled program that trains a block: several runs, side by side."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from eqxrl.agent import AbstractAgent
from eqxrl.annealing import annealed
from eqxrl.envs.base import AbstractEnv
from eqxrl.policy import Policy
from eqxrl.training import data_parallel, loop
from eqxrl.training.evaluate import EvaluationFaults, EvaluationOptions, checked_env, play
from eqxrl.training.sharded_state import shardings_of
from eqxrl.trees import Packed, all_finite, for_jit, is_key


class BlockInputs(eqx.Module):
    """The agents and seeds of a block, as arguments, so that one compilation serves them all.

    Attributes:
        packed_agent: Its `swept` leaves have an axis of runs. The others are shared, for speed.
        mesh: The devices that share each run, if there are several.
    """

    packed_agent: Packed[AbstractAgent]
    seeds: Int[ArrayLike, " run"]
    packed_eval_env: Packed[AbstractEnv | None]
    swept: tuple[bool, ...] = eqx.field(static=True)
    mesh: Mesh | None = eqx.field(static=True, default=None)

    @staticmethod
    def of(
        agents: Sequence[AbstractAgent],
        choices: Int[np.ndarray, " run"],
        seeds: Int[np.ndarray, " run"],
        eval_env: AbstractEnv | None,
        swept: tuple[bool, ...],
        mesh: Mesh | None = None,
    ) -> "BlockInputs":
        """Run `i` trains `agents[choices[i]]` from `seeds[i]`."""
        packed = [for_jit(agent) for agent in agents]
        columns = zip(*map(jax.tree.leaves, packed), strict=True)
        leaves = [
            (jnp if is_key(column[0]) else np).stack(column)[choices] if own else column[0]
            for column, own in zip(columns, swept, strict=True)
        ]
        agent = jax.tree.unflatten(jax.tree.structure(packed[0]), leaves)
        return BlockInputs(agent, np.array(seeds, np.int32), for_jit(eval_env), swept, mesh)

    @property
    def agent(self) -> AbstractAgent:
        return self.packed_agent.unpack()

    def eval_env(self, agent: AbstractAgent) -> AbstractEnv:
        """An annealed env is played as it ends, so that all of a run's scores compare."""
        return self.packed_eval_env.unpack() or annealed(agent).env

    def map(self, function: Callable[..., Any], *batched: Any) -> Any:
        """Map `function(agent, keys, ...)`. A lone run skips `vmap`, which would slow it."""
        is_own = jax.tree.unflatten(jax.tree.structure(self.packed_agent), self.swept)
        own, shared = eqx.partition(self.packed_agent, is_own)

        def one(own: Any, seed: Any, *args: Any) -> Any:
            return function(
                eqx.combine(own, shared).unpack(), loop.Keys.of(jax.random.key(seed)), *args
            )

        if np.size(self.seeds) > 1:
            result = jax.vmap(one)(own, self.seeds, *batched)
        else:
            result = one(*jax.tree.map(lambda leaf: leaf[0], (own, self.seeds, *batched)))
            result = jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], result)
        if self.mesh is None:
            return result
        return jax.lax.with_sharding_constraint(result, shardings_of(result, self.mesh))


class Evaluation(NamedTuple):
    policy: Policy
    finite: Bool[Array, "*run"]
    eval_return: Float[Array, "*run"]
    info: dict[str, Float[Array, "*run"]]
    faults: EvaluationFaults | None = None


class Program(NamedTuple):
    """The three stages of a block, for the device that its inputs are on. Each takes them first."""

    start: Any
    advance: Any
    score: Any

    @staticmethod
    def trace(inputs: BlockInputs, log_points: int, eval_episodes: int, greedy: bool) -> "Program":
        carry, iteration = _start.eval_shape(inputs, log_points), np.int32(0)
        if inputs.mesh is not None:
            carry = jax.tree.map(_placed, carry, shardings_of(carry, inputs.mesh))
        elif isinstance(inputs.seeds, jax.Array) and jax.device_count() > 1:
            # Or a stage that reads none of the inputs would be compiled for the first device.
            place = inputs.seeds.sharding
            carry = jax.tree.map(lambda like: _placed(like, place), carry)
        return Program(
            _start.trace(inputs, log_points),
            _advance.trace(inputs, carry, iteration, iteration),
            _score.trace(inputs, carry, iteration, eval_episodes, greedy),
        )

    def compile(self) -> "Program":
        # One at a time: the compiler sets a short run's peak memory.
        start, advance = self.start.lower().compile(), self.advance.lower().compile()
        return Program(start, advance, _CompiledMeanwhile(self.score))


def _placed(like: jax.ShapeDtypeStruct, sharding: jax.sharding.Sharding) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=sharding)


@functools.partial(jax.jit, static_argnames="log_points")
def _start(inputs: BlockInputs, log_points: int) -> loop.Carry:
    def start(agent: AbstractAgent, keys: loop.Keys) -> loop.Carry:
        state = loop.initial_state(agent, keys.init)
        return data_parallel.start(agent, state, keys.train, log_points, inputs.mesh)

    return inputs.map(start)


@functools.partial(jax.jit, donate_argnames="carry")
def _advance(
    inputs: BlockInputs, carry: loop.Carry, first: Int[Array, ""], last: Int[Array, ""]
) -> loop.Carry:
    def advance(agent: AbstractAgent, keys: loop.Keys, carry: loop.Carry) -> loop.Carry:
        return data_parallel.advance(agent, carry, keys.train, first, last)

    return inputs.map(advance, carry)


@functools.partial(jax.jit, static_argnames=("episodes", "greedy"))
def _score(
    inputs: BlockInputs, carry: loop.Carry, iteration: Int[Array, ""], episodes: int, greedy: bool
) -> Evaluation:
    def score(agent: AbstractAgent, keys: loop.Keys, state: Any) -> Evaluation:
        policy = loop.policy_of(agent, data_parallel.whole(state), iteration)
        finite = all_finite((policy._network, policy.normalizer))
        if not episodes:
            return Evaluation(policy, finite, jnp.float32(jnp.nan), {})
        env = checked_env(policy, inputs.eval_env(agent), keys.evaluate)
        limit = EvaluationOptions().max_steps
        played = play(policy, for_jit(env), keys.evaluate, episodes, greedy, limit, with_info=True)
        means = played.returns.mean(), played.info
        eval_return, info = jax.tree.map(lambda mean: jnp.where(finite, mean, jnp.nan), means)
        return Evaluation(policy, finite, eval_return, info, played.faults)

    return inputs.map(score, carry.state)


@jax.jit
def policies_of(inputs: BlockInputs, state: Any, iteration: Int[Array, ""]) -> Policy:
    """For snapshots and checkpoints, which need no evaluation."""

    def policy(agent: AbstractAgent, _: loop.Keys, state: Any) -> Policy:
        return loop.policy_of(agent, data_parallel.whole(state), iteration)

    return inputs.map(policy, state)


class _CompiledMeanwhile:
    """A stage that compiles in a thread, so that training need not wait for it."""

    def __init__(self, traced: Any) -> None:
        self.out_info = traced.out_info
        compiler = ThreadPoolExecutor(1)
        self._compiled = compiler.submit(lambda: traced.lower().compile())
        compiler.shutdown(wait=False)

    def __call__(self, *arguments: Any) -> Any:
        return self._compiled.result()(*arguments)
