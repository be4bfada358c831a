"""Time what the compiler's counts cannot settle: XLA's options for loops, and eqxrl's own loops."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

import eqxrl
from algorithms.benchmark.whole_runs import compared, traced
from eqxrl import blocks
from eqxrl.blocks import returns


class Workload(NamedTuple):
    """An agent on CartPole, for so many iterations."""

    agent_class: Any
    settings: dict[str, Any]
    iterations: int
    seeds: tuple[int, ...]


WORKLOADS = {
    "ppo": Workload(eqxrl.PPO, {}, 200, (1, 1024)),
    "ppo-gru": Workload(eqxrl.PPO, {"memory": "gru"}, 50, (16,)),
    "pqn": Workload(eqxrl.PQN, {}, 100, (16,)),
    "dqn": Workload(eqxrl.DQN, {}, 200, (1, 1024)),
}
_REHEARSAL = {"iterations": 2, "seeds": (2,)}

# Only `XLA_FLAGS` understands `+WHILE`. An option replaces the list, so this is jax 0.11's default.
_USUALLY_IN_GRAPHS = "CONDITIONAL,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,DYNAMIC_SLICE_FUSION,FUSION"
_IN_GRAPHS = {"xla_gpu_enable_command_buffer": f"{_USUALLY_IN_GRAPHS},WHILE"}
COMPILER_OPTIONS: dict[str, dict[str, Any]] = {
    "as it is": {},
    "loops inside CUDA graphs": _IN_GRAPHS,
    "the same, unrolled": _IN_GRAPHS | {"xla_gpu_command_buffer_unroll_loops": True},
}


@contextlib.contextmanager
def with_plain_scans() -> Iterator[None]:
    """`jax.lax.scan` in place of `blocks.scan`, in every module that has imported it."""
    modules = [module for name, module in sys.modules.items() if name.startswith("eqxrl.")]
    users = [module for module in modules if vars(module).get("scan") is blocks.scan]
    with contextlib.ExitStack() as stack:
        for module in users:
            stack.enter_context(mock.patch.object(module, "scan", jax.lax.scan))
        yield


def with_backward_gae() -> contextlib.AbstractContextManager[Any]:
    return mock.patch.object(returns, "discounted_sums", _backward_sums)


def _backward_sums(
    terms: Float[Array, "step *env"], decays: Float[Array, "step *env"], unroll: bool
) -> Float[Array, "step *env"]:
    def step(later: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        total = row[0] + row[1] * later
        return total, total

    last = jnp.zeros_like(terms[0])
    return jax.lax.scan(step, last, (terms, decays), reverse=True, unroll=unroll)[1]


def forms(agent: eqxrl.AbstractAgent, seeds: int) -> dict[str, jax.stages.Traced]:
    """The agent's program as it is, and without each trick that it uses."""
    changes = {"as it is": contextlib.nullcontext, "`lax.scan` for `blocks.scan`": with_plain_scans}
    if isinstance(agent, eqxrl.PPO | eqxrl.PQN):
        changes["GAE by a backward scan"] = with_backward_gae
    programs = {}
    for name, change in changes.items():
        jax.clear_caches()  # or `train` would give the form that it traced last
        with change():
            programs[name] = traced(agent, seeds)
    jax.clear_caches()
    return programs


def rows(name: str, rounds: int) -> list[list[str]]:
    workload = WORKLOADS[name]
    if jax.default_backend() == "cpu":
        workload = workload._replace(**_REHEARSAL)
    agent_class, settings, iterations, widths = workload
    steps = iterations * agent_class("CartPole-v1", **settings).steps_per_iteration
    agent, table = agent_class("CartPole-v1", total_timesteps=steps, **settings), []
    for seeds in widths:
        lowered = {form: program.lower() for form, program in forms(agent, seeds).items()}
        usual = lowered.pop("as it is")
        programs = {form: usual.compile(options) for form, options in COMPILER_OPTIONS.items()}
        programs |= {form: program.compile() for form, program in lowered.items()}
        timed = compared(programs, seeds, steps, rounds)
        table += [[name, str(seeds), str(rounds), *row] for row in timed]
    return table
