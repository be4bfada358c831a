"""Begin a run from what another has learned: its networks and its statistics."""

import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, Bool, PyTree

from eqxrl.agent import AbstractAgent
from eqxrl.blocks.apply import unfrozen_paths
from eqxrl.blocks.learner import Learner
from eqxrl.blocks.normalizers import RunningMoments
from eqxrl.envs.spaces import describe_space, spaces_by_path
from eqxrl.errors import InputError
from eqxrl.policy import Policy, check_single
from eqxrl.ranking import best_of_each_seed, best_run, rank
from eqxrl.results import Run, Runs, TrainResult
from eqxrl.settings import show
from eqxrl.storage.loading import load_runs
from eqxrl.storage.policies import load_policy
from eqxrl.training import loop
from eqxrl.trees import (
    Packed,
    cast_like,
    for_jit,
    leaves_by_path,
    nodes_by_path,
    select,
    shape_mismatch,
)

Arrays = dict[str, Any]
"""Leaves of an agent's state, by path."""


class Source(NamedTuple):
    """What a run starts from.

    Attributes:
        name: What messages call it.
        state: Those leaves of its agent's state that were saved, if any were.
        origin: What its own run went back to, if that was a warm start too.
    """

    name: str
    policy: Policy
    state: Arrays
    origin: int | None = None


class StateLayout:
    """Where an agent's state keeps what it learns. Nothing is compiled to find that out.

    Attributes:
        parts: The path of each network, each set of running moments, and what else is learned.
    """

    def __init__(self, agent: AbstractAgent) -> None:
        self._agent_name = type(agent).__name__
        self._in_state: dict[str, str | None] = {}

        def trace(packed: Packed[AbstractAgent]) -> tuple[PyTree, Policy]:
            agent = packed.unpack()
            state = loop.initial_state(agent, jax.random.key(0))
            policy = loop.policy_of(agent, state)
            # A policy that takes an array as it is holds the very tracer that the state does.
            paths = {id(leaf): path for path, leaf in leaves_by_path(state).items()}
            self._in_state |= {name: paths.get(id(x)) for name, x in _learned(policy).items()}
            return state, policy

        state, self._policy = jax.eval_shape(trace, for_jit(agent))
        self._shapes = leaves_by_path(state)
        self.parts = list(nodes_by_path(state, (Packed, RunningMoments)))
        self.parts += [name for name in agent._learned_fields if name in self._shapes]
        self._check_learners(list(nodes_by_path(state, Learner)))

    def holds(self, path: str) -> bool:
        return any(_is_within(path, part) for part in self.parts)

    def take(self, source: Source) -> Arrays:
        """The leaves that come from `source`. What does not fit is refused."""
        check_single(source.policy)
        if fault := _fault(source.policy, self._policy):
            raise InputError(f"start_from={source.name} does not fit {self._agent_name}: {fault}.")
        taken: Arrays = {}
        for part in self.parts:
            saved = {path: x for path, x in source.state.items() if _is_within(path, part)}
            wanted = {path: x for path, x in self._shapes.items() if _is_within(path, part)}
            if saved and (fault := shape_mismatch(saved, wanted)):
                raise InputError(
                    f"start_from={source.name} does not fit {self._agent_name}: {fault}. Start "
                    "from its policy alone to leave that part behind."
                )
            taken |= saved
        return taken | {str(self._in_state[x]): leaf for x, leaf in _learned(source.policy).items()}

    def _check_learners(self, learners: list[str]) -> None:
        for name, path in self._in_state.items():
            is_weight = name.startswith("network")
            if path is None or (is_weight and not any(_is_within(path, x) for x in learners)):
                where = f"is {path!r} in its state" if path else "is not in its state as it is"
                raise InputError(
                    f"start_from cannot be used with {self._agent_name}: its policy's {name!r} "
                    f"{where}. Give Policy the network of an eqxrl.blocks.Learner, and the "
                    "normalizer, that the state holds."
                )


def warmed(fresh: PyTree, taken: Arrays) -> PyTree:
    """A fresh state with these leaves. What began as a copy of a network is a copy again."""
    leaves = leaves_by_path(fresh) | taken
    state = cast_like(jax.tree.unflatten(jax.tree.structure(fresh), leaves.values()), fresh)
    learners = (nodes_by_path(each, Learner).values() for each in (fresh, state))
    for before, after in zip(*learners, strict=True):
        state = _with_copies(fresh, state, before.network, after.network)
    return state


def _with_copies(fresh: PyTree, state: PyTree, before: Packed, after: Packed) -> PyTree:
    """Only its values tell a target network from another of its shape, such as a random one."""

    def is_alike(node: Any) -> bool:
        bare = not jax.tree_util.all_leaves([node]) and _are_alike(node, before.arrays)
        return bare or _are_alike(node, before)

    def follow(was: Any, now: Any) -> Any:
        if not is_alike(was):
            return now
        copy = jax.tree.unflatten(jax.tree.structure(now), jax.tree.leaves(after))
        return select(_are_equal(was, before), copy, now)

    return jax.tree.map(
        follow, fresh, state, is_leaf=lambda node: isinstance(node, Learner) or is_alike(node)
    )


def _are_alike(one: PyTree, other: PyTree) -> bool:
    shapes = [[leaf.shape for leaf in jax.tree.leaves(each)] for each in (one, other)]
    return jax.tree.structure(one) == jax.tree.structure(other) and shapes[0] == shapes[1]


def _are_equal(one: PyTree, other: PyTree) -> Bool[Array, ""]:
    pairs = zip(jax.tree.leaves(one), jax.tree.leaves(other), strict=True)
    return jnp.array([jnp.all(x == y) for x, y in pairs]).all()


def _is_within(path: str, part: str) -> bool:
    return not part or f"{path}/".startswith(f"{part}/")


def _learned(policy: Policy) -> dict[str, Any]:
    parts = {"network": policy._network.arrays, "moments": policy.normalizer.moments}
    return unfrozen_paths(leaves_by_path(parts))


def _fault(given: Policy, own: Policy) -> str | None:
    """Words for the first reason why the weights of one policy would not serve in the other."""
    traits = _traits(own)
    for name, found in _traits(given).items():
        if traits.get(name, found) != found:
            return f"it has {name}={found}, and the agent has {name}={traits[name]}"
    return shape_mismatch(_learned(given), _learned(own))


def _traits(policy: Policy) -> dict[str, str]:
    """What decides the meaning of a network's weights, beside their shapes."""
    seen = {path: space.shape for path, space in spaces_by_path(policy.observation_space).items()}
    traits = {
        "observations": str(seen.get("", dict(seen))),
        "actions": describe_space(policy.action_space, bounds=False),
        "normalize_obs": show(any(x is not None for x in policy.normalizer.moments)),
        "squashed": show(policy.squashed),
        "categorical": show(policy.categorical),
        "frame_stack": show(policy.frame_stack),
    }
    if type(policy.network).__module__.startswith("eqxrl.nn."):
        architecture = dict(getattr(policy.network, "architecture", ()))
        names = ("hidden_sizes", "critic_hidden_sizes", "activation", "channels_first")
        traits |= {name: show(architecture[name]) for name in names if name in architecture}
    return traits


# MERGED
# What `start_from` may be, and which of its runs each seed starts from.

StartLike = Policy | TrainResult | Run | Runs | str | os.PathLike[str]


def name_of(start: StartLike) -> str:
    """As a run folder records it."""
    if isinstance(start, str | os.PathLike):
        return str(Path(start).expanduser().absolute())
    if not isinstance(start, Policy | TrainResult | Run | Runs):
        raise InputError(
            f"start_from={show(start)[:60]}: must be a Policy, a TrainResult, a Run, Runs, a "
            "policy file or a run folder."
        )
    return f"<{type(start).__name__}>"


def sources_of(
    start: StartLike, agent: AbstractAgent, places: StateLayout, seeds: int | None
) -> list[Source]:
    """One for each of so many seeds, or one for all. With `None` it is always one."""
    name = name_of(start)
    if isinstance(start, str | os.PathLike):
        path = Path(name)
        if not path.exists():
            raise InputError(f"start_from={name}: there is no such file or folder.")
        start = load_runs(path, like=agent) if path.is_dir() else load_policy(path, like=agent)
    if isinstance(start, Run | Runs):
        runs = [start] if isinstance(start, Run) else _chosen(name, start.winner or start, seeds)
        sources = [_of_run(name, run, places) for run in runs]
    elif isinstance(start, TrainResult):
        saved = {x: leaf for x, leaf in leaves_by_path(start.state).items() if places.holds(x)}
        sources = list(_unbatched(Source(name, start.policy, saved), seeds))
    else:
        sources = list(_unbatched(Source(name, start, {}), seeds))
    for source in sources:
        leaves = [x for x in jax.tree.leaves(source.policy._network) if not isinstance(x, Tracer)]
        if not all(np.isfinite(leaf).all() for leaf in leaves):
            raise InputError(f"start_from={source.name}: its weights are not finite.")
    return sources


def _chosen(name: str, runs: Runs, seeds: int | None) -> list[Run]:
    if any(run.status == "unfinished" for run in runs):
        raise InputError(
            f"start_from={name}: it has not finished. Resume it first, or name a policy file."
        )
    if len(rank(runs)) > 1:
        raise InputError(
            f"start_from={name}: its runs are on several envs or env_params, so none is the best. "
            "Name one of its policy files."
        )
    if not any(run.status == "finished" for run in runs):
        raise InputError(f"start_from={name}: every seed diverged or failed.")
    best = best_run(runs)
    if len(runs.seeds) == seeds:
        return best_of_each_seed(runs)
    if seeds and len(runs.seeds) > 1:
        logging.getLogger("eqxrl").warning(
            f"start_from={name} has {len(runs.seeds)} seeds, and this run has {seeds}. So each "
            f"starts from the best, which is config {best.config}, seed {best.seed}."
        )
    return [best]


def _of_run(name: str, run: Run, places: StateLayout) -> Source:
    name = f"{name} (config {run.config}, seed {run.seed})"
    if run.status != "finished":
        raise InputError(f"start_from={name}: its status is {run.status}.")
    state = run._get_state(places.holds) if run._get_state else {}
    return Source(name, run.policy, state, run._origin)


def _unbatched(source: Source, seeds: int | None) -> Iterator[Source]:
    """What a vmapped `train` gave goes seed by seed too."""
    if seeds is None or source.policy.exploration.shape != (seeds,):
        yield source
        return
    for index in range(seeds):
        policy, state = jax.tree.map(lambda leaf, at=index: leaf[at], (source.policy, source.state))
        yield Source(f"{source.name} (entry {index})", policy, state)
