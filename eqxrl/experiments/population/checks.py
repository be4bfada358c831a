"""What a request must be like for its configs to form populations."""

import math
from typing import Any

import jax
import numpy as np
from jaxtyping import Int

from eqxrl.agent import AbstractAgent
from eqxrl.errors import InputError
from eqxrl.experiments.footprint import check_fits, device_bytes
from eqxrl.experiments.plan import Plan
from eqxrl.experiments.request import Request
from eqxrl.settings import settings_of, show
from eqxrl.training import loop
from eqxrl.training.curves import point_ends
from eqxrl.trees import Packed, for_jit, inputs_read, traced_values


def checked_plan(request: Request) -> Plan:
    """Every block is held from the first round to the last, so they must all fit at once."""
    _check_request(request)
    plan = Plan(request)
    group = plan.group_of[0]
    if len(group.configs) < len(request.variants) or group.footprint is None:
        raise InputError("pbt_rounds: the configs must share one compiled program, and do not.")
    read = _read_after_the_start(request.variants[0].agent)
    if unread := [name for name in tuned_settings(request) if name not in read]:
        raise InputError(
            f"pbt_rounds: {unread[0]} is read only at the start, if at all, so a member's new "
            "value would have no effect. Fix it, or tune it in a search without pbt_rounds."
        )
    blocks, devices = len(plan.blocks()), len(set(plan.workers()))
    on_one = blocks if jax.default_backend() == "cpu" else math.ceil(blocks / devices)
    needed = on_one * plan.widths[0] * group.footprint.state
    check_fits(
        "With pbt_rounds, keeping every run", needed, device_bytes(), "Lower trials or seeds."
    )
    return plan


def tuned_settings(request: Request) -> list[str]:
    """Those in which the configs differ."""
    configs = [variant.config for variant in request.variants]
    names = dict.fromkeys(name for config in configs for name in config)
    return [name for name in names if len({show(config.get(name)) for config in configs}) > 1]


def round_points(request: Request) -> Int[np.ndarray, " round"]:
    """How many points the curves have after each round. With `eval_points`, the last is scored."""
    options = request.options
    points = min(request.variants[0].agent.iterations, options.log_points)
    marks = point_ends(points, options.eval_points or points)
    if options.pbt_rounds > len(marks):
        scored = " that are evaluated" if options.eval_points else ""
        raise InputError(
            f"pbt_rounds={options.pbt_rounds}: a round ends on a point of the curves, and they "
            f"have only {len(marks)}{scored}. Lower it, or raise total_timesteps, log_points or "
            "eval_points."
        )
    return marks[point_ends(len(marks), options.pbt_rounds) - 1]


def _read_after_the_start(agent: AbstractAgent) -> set[str]:
    """The traced values that still matter once the state is given, as it is to a copy."""

    def start(packed: Packed[AbstractAgent], iteration: Any) -> Any:
        return loop.initial_state(packed.unpack(), jax.random.key(iteration))

    def go_on(packed: Packed[AbstractAgent], state: Any, iteration: Any) -> Any:
        agent = packed.unpack()
        state, _ = loop.step(agent, state, iteration, jax.random.key(iteration))
        return state, loop.policy_of(agent, state)

    packed, iteration = for_jit(agent), np.int32(0)
    reads = inputs_read(go_on, packed, jax.eval_shape(start, packed, iteration), iteration)
    return {name for name, read in zip(traced_values(agent), reads, strict=False) if read}


def _check_request(request: Request) -> None:
    asked = f"pbt_rounds={request.options.pbt_rounds}"
    if jax.process_count() > 1:
        raise InputError(
            f"{asked}: a population cannot span several processes. Use one, with all of a "
            "machine's devices, or give each process a seed and a folder of its own."
        )
    if request.options.winner_seeds:
        raise InputError(
            f"{asked}: winner_seeds would train a config again, but a member's settings change on "
            "the way. More seeds give more populations."
        )
    if not (names := tuned_settings(request)):
        raise InputError(
            f"{asked}: needs a population, as from trials=16 and lr=loguniform(1e-5,1e-2)."
        )
    for name in names:
        values = [variant.settings.get(name) for variant in request.variants]
        if name not in settings_of(request.agent) or not all(type(x) is float for x in values):
            raise InputError(
                f"{asked}: the members of a population may differ only in float settings of the "
                f"agent, and these differ in {name}."
            )
    round_points(request)
