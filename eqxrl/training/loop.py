"""The one inner loop. `train` calls it once, and `run` for a few iterations at a time."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Int, PRNGKeyArray, PyTree

from eqxrl.agent import AbstractAgent, Report
from eqxrl.annealing import annealed, ends_of
from eqxrl.errors import InputError
from eqxrl.policy import Policy, for_env
from eqxrl.settings import ANNEAL
from eqxrl.training.metrics import Curves, point_ends
from eqxrl.trees import Packed, cast_like, for_jit, inputs_read, is_key, leaves_by_path, widened


class Keys(NamedTuple):
    """A run's separate streams of randomness."""

    init: PRNGKeyArray
    train: PRNGKeyArray
    evaluate: PRNGKeyArray

    @staticmethod
    def of(key: PRNGKeyArray) -> "Keys":
        if not is_key(key):
            key = jax.random.wrap_key_data(key)
        return Keys(*jax.random.split(key, 3))


class Carry(NamedTuple):
    """Everything that changes during training."""

    state: PyTree
    curves: Curves


def initial_state(agent: AbstractAgent, key: PRNGKeyArray) -> PyTree:
    """`agent.init(key)`, in dtypes that can hold what `agent.step` gives."""
    packed = for_jit(agent)
    state = _initial_state(packed, key)
    state = widened(state, lambda state: _step.eval_shape(packed, state, jnp.int32(0), key)[0])
    if ends_of(agent):
        _refuse_unread_ends(agent, state, key)
    return state


# This and `_step` are jitted so that all their callers share one trace.
@jax.jit
def _initial_state(packed: Packed[AbstractAgent], key: PRNGKeyArray) -> PyTree:
    agent = packed.unpack()
    state = agent.init(key)
    for leaf in jax.tree.leaves(state):
        if not eqx.is_array_like(leaf):
            raise InputError(
                f"{type(agent).__name__}.init must return a pytree of arrays, but one leaf is "
                f"{leaf!r}. Keep networks in an eqxrl.blocks.Learner."
            )
    return cast_like(state, state)


def start(agent: AbstractAgent, state: PyTree, key: PRNGKeyArray, log_points: int) -> Carry:
    """`state`, with empty curves for the metrics that the agent reports."""
    _, report = _step.eval_shape(for_jit(agent), state, jnp.int32(0), key)
    return Carry(state, Curves.empty(agent.iterations, log_points, report))


def step(
    agent: AbstractAgent, state: PyTree, iteration: Int[Array, ""], key: PRNGKeyArray
) -> tuple[PyTree, Report]:
    """One iteration, with a key of its own that is folded in from the run's `key`."""
    new_state, report = _step(for_jit(agent), state, iteration, key)
    return cast_like(new_state, state), report


def advance(
    agent: AbstractAgent,
    carry: Carry,
    key: PRNGKeyArray,
    first: Any,
    last: Any,
    *,
    ends: Any = None,
    offset: Int[Array, ""] | None = None,
    step: Callable[..., tuple[PyTree, Report]] = step,
) -> Carry:
    """Run the iterations from `first` up to `last`. How a run is cut up changes no result.

    A piece of a run counts its iterations from `offset`, and gives the `ends` of its log points.
    """
    if ends is None:
        ends = jnp.asarray(point_ends(agent.iterations, len(carry.curves.means)), jnp.int32)

    def iterate(iteration: Int[Array, ""], at: tuple[Carry, Int[Array, ""]]) -> Any:
        (state, curves), point = at
        iteration = jax.lax.convert_element_type(iteration, jnp.int32)
        state, report = step(agent, state, iteration if offset is None else offset + iteration, key)
        return Carry(state, curves.add(point, report)), point + (iteration + 1 >= ends[point])

    return jax.lax.fori_loop(first, last, iterate, (carry, jnp.sum(first >= ends)))[0]


@jax.jit
def _step(
    packed: Packed[AbstractAgent], state: PyTree, iteration: Int[Array, ""], key: PRNGKeyArray
) -> tuple[PyTree, Report]:
    agent = annealed(packed.unpack(), iteration)
    new_state, report = agent.step(state, iteration, jax.random.fold_in(key, iteration))
    _check_report(agent, report)
    return new_state, report


def policy_of(
    agent: AbstractAgent, state: PyTree, iteration: Int[ArrayLike, ""] | None = None
) -> Policy:
    """The policy after so many iterations, or by default at the end of the run."""
    agent = annealed(agent, iteration)
    if not isinstance(policy := agent.policy(state), Policy):
        raise InputError(
            f"{type(agent).__name__}.policy must return eqxrl.Policy(network, observation_space, "
            "action_space)."
        )
    return for_env(policy, agent.env)


def _refuse_unread_ends(agent: AbstractAgent, state: PyTree, key: PRNGKeyArray) -> None:
    """A value that only `init` reads, such as `initial_std`, would stay where it began."""

    def step_and_policy(packed: Packed[AbstractAgent], state: PyTree, key: PRNGKeyArray) -> Any:
        return _step(packed, state, jnp.int32(0), key), policy_of(packed.unpack(), state)

    packed = for_jit(agent)
    reads = inputs_read(step_and_policy, packed, state, key)
    is_read = dict(zip(leaves_by_path(packed.arrays), reads, strict=False))
    for name in ends_of(agent):
        if not is_read[f"anneal/{name}"]:
            raise InputError(
                f"{ANNEAL}{name}: would have no effect, as with these settings {name} is read only "
                "at the start, if at all."
            )


def _check_report(agent: AbstractAgent, report: Any) -> None:
    name = type(agent).__name__
    if not isinstance(report, Report) or not all(map(eqx.is_array_like, report.metrics.values())):
        raise InputError(
            f"{name}.step must return (state, eqxrl.Report(episodes, metrics)), where the metrics "
            "are a flat dict of arrays."
        )
    if (steps := report.episodes.ended.size) not in (0, agent.steps_per_iteration):
        raise InputError(
            f"{name}.steps_per_iteration is {agent.steps_per_iteration}, but step reports {steps} "
            "env steps, summed over envs."
        )
