"""Refuse an agent that would train wrongly on several devices. Its step is only traced."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.extend.core
from jax.custom_batching import custom_vmap
from jax.extend.source_info_util import summarize
from jaxtyping import Array, PyTree

from eqxrl._compat import eval_jaxpr
from eqxrl.agent import AbstractAgent
from eqxrl.blocks.collectives import DEVICES, has_collective
from eqxrl.blocks.rollout import EnvBatch
from eqxrl.envs.host.base import AbstractHostedEnv
from eqxrl.errors import InputError
from eqxrl.settings import settings_of
from eqxrl.training.sharded_state import ShardedState
from eqxrl.trees import equations, leaves_by_path, nodes_by_path

_TOTALS = ("num_envs", "batch_size", "buffer_size")
_SAME_SLOPE = {"broadcast_in_dim", "convert_element_type", "reshape", "squeeze"}
_NESTING = {"closed_call", "cond", "jit", "scan"}


def shares_of(agent: AbstractAgent, devices: int) -> dict[str, int]:
    """What each device gets of the settings that are totals."""
    return {x: getattr(agent, x) // devices for x in _TOTALS if x in settings_of(agent)}


@contextlib.contextmanager
def refusing(agent: AbstractAgent, devices: int) -> Iterator[None]:
    """The whole agent has been traced by now, so any error comes from splitting it."""
    refusal = f"{type(agent).__name__} cannot be split over {devices} devices"
    try:
        yield
    except InputError as error:
        raise InputError(f"{refusal}: {error}") from error
    except (AssertionError, TypeError, ValueError) as error:
        shares = " ".join(f"{name}={share}" for name, share in shares_of(agent, devices).items())
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"{refusal}: with {shares} on each, it raises: {cause}") from error


def check_totals(agent: AbstractAgent, state: PyTree, devices: int) -> None:
    if isinstance(agent.env, AbstractHostedEnv):
        raise InputError(f"{agent.env.name} runs in Python, and only envs in JAX can be split.")
    totals = shares_of(agent, 1)
    for name, total in totals.items():
        if total % devices:
            raise InputError(f"{name}={total} is their total, and must be a multiple of {devices}.")
    if not totals or ("num_envs" not in totals and nodes_by_path(state, EnvBatch)):
        raise InputError(
            "it needs the setting num_envs, or if it steps no envs batch_size, of which each "
            "device gets a share."
        )


def check_replicas(own_step: Any, sharded: ShardedState) -> None:
    """With `vmap` standing in for the devices, what gains their axis is what differs among them.

    `own_step` is one device's jaxpr. It takes the state's arrays and the iteration, and gives the
    new arrays first.
    """
    devices, differs = sharded.mesh.size, []

    @custom_vmap
    def note(arrays: list[Array]) -> list[Array]:
        return arrays

    @note.def_vmap
    def note_batched(_size: int, batched: Any, arrays: list[Array]) -> Any:
        differs[:] = batched[0]
        return arrays, batched[0]

    def step(*inputs: Array) -> list[Array]:
        return note(eval_jaxpr(own_step.jaxpr, own_step.consts, *inputs))

    in_axes = [None if axis is None else 0 for axis in (*sharded.axes, None)]
    inputs = [
        jax.ShapeDtypeStruct(own.shape if axis is None else (devices, *own.shape), own.dtype)
        for own, axis in zip(own_step.in_avals, in_axes, strict=True)
    ]
    on_all = jax.make_jaxpr(jax.vmap(step, in_axes, axis_name=DEVICES, axis_size=devices))(*inputs)
    paths = leaves_by_path(sharded.structure.unflatten(sharded.arrays))
    for path, axis, is_different in zip(paths, sharded.axes, differs, strict=False):
        if is_different and axis is None:
            raise InputError(
                f"its state's {path!r} would differ between them. Take gradient steps with "
                "blocks.Learner, pool your own statistics with blocks.mean_over_devices, and draw "
                "noise for weights from blocks.same_on_all_devices(key)."
            )
    _check_branches(own_step.jaxpr, on_all.jaxpr)


def _check_branches(own_step: Any, on_all: Any) -> None:
    """Under `vmap`, a branch or a loop keeps its one condition only if all devices agree on it."""

    def place(equation: Any) -> str:
        return summarize(equation.source_info, num_frames=8)

    agreed = set()
    for equation in equations(on_all):
        name = equation.primitive.name
        if name == "cond" or (
            name == "while" and not equation.params["cond_jaxpr"].out_avals[0].ndim
        ):
            agreed.add(place(equation))
    for equation in equations(own_step):
        if equation.primitive.name not in ("cond", "while") or place(equation) in agreed:
            continue
        if any(map(has_collective, jax.extend.core.jaxprs_in_params(equation.params))):
            raise InputError(
                f"the branch or loop at {summarize(equation.source_info)} pools over them, and "
                "they may not all take it. Use jnp.where or blocks.when."
            )


def check_schedules(own_step: Any, whole_step: Any) -> None:
    """A count of env steps that is worked out from a device's `num_envs` would run slow.

    Each jaxpr takes the iteration last.
    """
    own, whole = (dict(_uses(x.jaxpr, {x.jaxpr.invars[-1]: 1.0})) for x in (own_step, whole_step))
    if changed := [source for use, source in own.items() if use not in whole]:
        raise InputError(
            f"a schedule at {summarize(changed[0])} would change, since in step num_envs and "
            "steps_per_iteration are one device's. Use iteration / self.iterations, or count env "
            "steps with blocks.Clock."
        )


def _uses(jaxpr: Any, slopes: dict[Any, float]) -> Iterator[tuple[Any, Any]]:
    """Follow the values that grow in a straight line with the iteration, to where they are used.

    A use is told by their slopes and by any number that they meet there, and comes with its source.
    """
    sources = {}
    for equation in jaxpr.eqns:
        name, inputs = equation.primitive.name, equation.invars
        numbers = [float(x.val) for x in inputs if isinstance(x, jax.extend.core.Literal)]
        given = [
            0.0 if isinstance(x, jax.extend.core.Literal) else slopes.get(x, 0.0) for x in inputs
        ]
        if not any(given):
            continue
        if name in _SAME_SLOPE or name in ("add", "sub"):
            slope = given[0] - given[1] if name == "sub" else sum(given)
        elif numbers and numbers[0] and (name == "mul" or (name == "div" and given[0])):
            slope = sum(given) * (numbers[0] if name == "mul" else 1 / numbers[0])
        else:
            met = numbers if len(inputs) <= 2 else []
            yield (name, *(f"{x:.6g}" for x in (*filter(None, given), *met))), equation.source_info
            for inner in (
                jax.extend.core.jaxprs_in_params(equation.params) if name in _NESTING else ()
            ):
                yield from _uses(inner, dict(zip(inner.invars[::-1], given[::-1], strict=False)))
            continue
        slopes[equation.outvars[0]], sources[equation.outvars[0]] = slope, equation.source_info
    for result in jaxpr.outvars:
        if not isinstance(result, jax.extend.core.Literal) and result in sources:
            yield ("result", f"{slopes[result]:.6g}"), sources[result]
