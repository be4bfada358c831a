"""Hash what `eqxrl.run` or a command would train, without training it."""

from typing import Any
from unittest import mock

import jax

import eqxrl
from algorithms.parity.digests import digest
from eqxrl.experiments.plan import Plan
from eqxrl.experiments.request import Request


def run_digest(agent: eqxrl.AbstractAgent, **options: Any) -> str:
    with mock.patch("eqxrl.experiments.run.Job") as job:
        eqxrl.run(agent, **options)
    return request_digest(*job.call_args.args)


def request_digest(request: Request) -> str:
    """Of one config's programs, their arguments, its blocks, and the threads that train them."""
    plan = Plan(request)
    blocks, workers = plan.blocks(), plan.workers()
    inputs = plan.inputs(blocks[0].runs, workers[0])
    programs = [stage.lower() for stage in plan.trace(inputs)]
    # Rates and the like are arguments, so the programs' text does not hold them.
    arguments = jax.tree.leaves(inputs)
    runs = [block.runs for block in blocks]
    return digest(programs, arguments, runs, request.options.seed_list, len(workers))
