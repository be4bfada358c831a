"""Warm starts: begin a run with the networks and statistics that another has learned.

`read_sources` turns a `start_from` into sources, `StateLayout.take` picks the leaves of the agent's
state that a source fills, and `warm_start` puts them into a fresh state.
"""

import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, Bool, PyTree

from eqxrl.agent import AbstractAgent
from eqxrl.blocks.apply import unfrozen
from eqxrl.blocks.learner import Learner
from eqxrl.blocks.normalizers import ObservationNormalizer, RunningMoments
from eqxrl.blocks.rollout import EnvBatch
from eqxrl.envs.spaces import describe_space, spaces_by_path
from eqxrl.errors import InputError
from eqxrl.nn.base import is_default
from eqxrl.policy import Policy, check_single
from eqxrl.ranking import best_of_each_seed, best_run, rank
from eqxrl.results import Run, Runs, TrainResult
from eqxrl.settings import show
from eqxrl.storage.loading import load_runs
from eqxrl.storage.migrations import without_wrappers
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

StartLike = Policy | TrainResult | Run | Runs | str | os.PathLike[str]
Arrays = dict[str, Any]
"""Leaves of an agent's state, by path."""


class Source(NamedTuple):
    """What a run starts from.

    Attributes:
        name: What messages call it.
        state: Those leaves of its agent's state that were saved, if any were.
        origin: A checksum of the weights that its own run began with, if that was a warm start too.
    """

    name: str
    policy: Policy
    state: Arrays
    origin: int | None = None


def read_sources(
    start: StartLike, agent: AbstractAgent, layout: "StateLayout", seeds: int | None
) -> list[Source]:
    """A source for each of `seeds` new seeds, or one for all. With `None` there is always one."""
    name = name_of(start)
    if isinstance(start, str | os.PathLike):
        path = Path(name)
        if not path.exists():
            raise InputError(f"start_from={name}: there is no such file or folder.")
        start = load_runs(path, like=agent) if path.is_dir() else load_policy(path, like=agent)
    if isinstance(start, Run):
        sources = [_source_of_run(name, start, layout)]
    elif isinstance(start, Runs):
        runs = _choose_runs(name, start.winner or start, seeds)
        sources = [_source_of_run(name, run, layout) for run in runs]
    elif isinstance(start, TrainResult):
        saved = {x: leaf for x, leaf in leaves_by_path(start.state).items() if layout.holds(x)}
        sources = list(_unbatched(Source(name, start.policy, saved), seeds))
    else:
        sources = list(_unbatched(Source(name, start, {}), seeds))
    for source in sources:
        leaves = [x for x in jax.tree.leaves(source.policy._network) if not isinstance(x, Tracer)]
        if not all(np.isfinite(leaf).all() for leaf in leaves):
            raise InputError(f"start_from={source.name}: its weights are not finite.")
    return sources


def name_of(start: StartLike) -> str:
    """What messages and run folders call a `start_from`."""
    if isinstance(start, str | os.PathLike):
        return str(Path(start).expanduser().absolute())
    if not isinstance(start, Policy | TrainResult | Run | Runs):
        raise InputError(
            f"start_from={show(start)[:60]}: must be a Policy, a TrainResult, a Run, Runs, a "
            "policy file or a run folder."
        )
    return f"<{type(start).__name__}>"


def _choose_runs(name: str, runs: Runs, seeds: int | None) -> list[Run]:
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


def _source_of_run(name: str, run: Run, layout: "StateLayout") -> Source:
    name = f"{name} (config {run.config}, seed {run.seed})"
    if run.status != "finished":
        raise InputError(f"start_from={name}: its status is {run.status}.")
    state = run._get_state(layout.holds) if run._get_state else {}
    return Source(name, run.policy, without_wrappers(state, layout.state), run._origin)


def _unbatched(source: Source, seeds: int | None) -> Iterator[Source]:
    """Split the result of a vmapped `train` into a source per seed, if the numbers match."""
    if seeds is None or source.policy.exploration.shape != (seeds,):
        yield source
        return
    for index in range(seeds):
        policy, state = jax.tree.map(lambda leaf, at=index: leaf[at], (source.policy, source.state))
        yield Source(f"{source.name} (entry {index})", policy, state)


class StateLayout:
    """Where an agent's state keeps what it learns. Nothing is compiled to find that out.

    Attributes:
        state: The shapes of the agent's state.
        parts: The path of each network, each set of running moments, and what else is learned.
    """

    def __init__(self, agent: AbstractAgent) -> None:
        self._agent_name = type(agent).__name__
        self._path_in_state: dict[str, str | None] = {}  # for each array of the policy

        def trace(packed: Packed[AbstractAgent]) -> tuple[PyTree, Policy]:
            agent = packed.unpack()
            state = loop.initial_state(agent, jax.random.key(0))
            policy = loop.policy_of(agent, state)
            # A policy that takes an array as it is holds the very tracer that the state does.
            paths = {id(leaf): path for path, leaf in leaves_by_path(state).items()}
            for name, leaf in _learned_arrays(policy).items():
                self._path_in_state[name] = paths.get(id(leaf))
            return state, policy

        state, self._policy = jax.eval_shape(trace, for_jit(agent))
        self.state, self._shapes = state, leaves_by_path(state)
        self.parts = _learned_parts(state)
        self.parts += [name for name in agent._learned_fields if name in self._shapes]
        self._check_learners(list(nodes_by_path(state, Learner)))

    def holds(self, path: str) -> bool:
        return any(_is_within(path, part) for part in self.parts)

    def take(self, source: Source) -> Arrays:
        """The leaves that come from `source`. What does not fit is refused."""
        check_single(source.policy)
        refusal = f"start_from={source.name} does not fit {self._agent_name}"
        if mismatch := _mismatch(source.policy, self._policy):
            raise InputError(f"{refusal}: {mismatch}.")
        taken: Arrays = {}
        for part in self.parts:
            saved = {path: x for path, x in source.state.items() if _is_within(path, part)}
            wanted = {path: x for path, x in self._shapes.items() if _is_within(path, part)}
            if saved and (mismatch := shape_mismatch(saved, wanted)):
                raise InputError(
                    f"{refusal}: {mismatch}. Start from its policy alone to skip that part."
                )
            taken |= saved
        for name, leaf in _learned_arrays(source.policy).items():
            taken[str(self._path_in_state[name])] = leaf
        return taken

    def _check_learners(self, learners: list[str]) -> None:
        for name, path in self._path_in_state.items():
            is_weight = name.startswith("network")
            if path is None or (is_weight and not any(_is_within(path, x) for x in learners)):
                where = f"is {path!r} in its state" if path else "is not in its state as it is"
                raise InputError(
                    f"start_from cannot be used with {self._agent_name}: its policy's {name!r} "
                    f"{where}. Give Policy the network of an eqxrl.blocks.Learner, and the "
                    "normalizer, that the state holds."
                )


def _is_within(path: str, part: str) -> bool:
    return not part or f"{path}/".startswith(f"{part}/")


def _learned_arrays(policy: Policy) -> dict[str, Any]:
    parts = {"network": policy._network.arrays, "moments": policy.normalizer.moments}
    return leaves_by_path(unfrozen(parts))


def _mismatch(given: Policy, own: Policy) -> str | None:
    """Words for the first reason why the weights of one policy would not serve in the other."""
    traits = _traits(own)
    for name, found in _traits(given).items():
        if traits.get(name, found) != found:
            return f"it has {name}={found}, and the agent has {name}={traits[name]}"
    return shape_mismatch(_learned_arrays(given), _learned_arrays(own))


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
    if is_default(policy.network):
        architecture = dict(policy.network.architecture)
        names = ("hidden_sizes", "critic_hidden_sizes", "activation", "channels_first")
        traits |= {name: show(architecture[name]) for name in names if name in architecture}
    return traits


def _learned_parts(state: PyTree) -> list[str]:
    """The paths of all running moments, and of all networks, in a `Learner` or not."""

    def is_learned(node: Any) -> bool:
        is_network = isinstance(node, eqx.Module) and callable(node)
        return isinstance(node, RunningMoments) or (
            is_network and not isinstance(node, ObservationNormalizer)
        )

    def without_envs_and_optimizers(node: Any) -> Any:
        if isinstance(node, Learner):
            return {"network": node.network}
        return None if isinstance(node, EnvBatch) else node

    state = jax.tree.map(
        without_envs_and_optimizers, state, is_leaf=lambda x: isinstance(x, Learner | EnvBatch)
    )
    return [path for path, node in leaves_by_path(state, is_learned).items() if is_learned(node)]


def warm_start(fresh: PyTree, taken: Arrays) -> PyTree:
    """A fresh state with the `taken` leaves, and with its target networks synced to them."""
    leaves = leaves_by_path(fresh) | taken
    state = cast_like(jax.tree.unflatten(jax.tree.structure(fresh), leaves.values()), fresh)
    learners = (nodes_by_path(each, Learner).values() for each in (fresh, state))
    for before, after in zip(*learners, strict=True):
        state = _sync_targets(fresh, state, before.network, after.network)
    return state


def _sync_targets(fresh: PyTree, state: PyTree, before: Packed, after: Packed) -> PyTree:
    """Put `after` wherever `fresh` holds a copy of `before` outside a learner.

    A user's agent may make its target network in any way, so only the values tell one from another
    network of the same shape, such as RND's random one.
    """

    def is_network(node: Any) -> bool:
        is_leaf = jax.tree_util.all_leaves([node])
        return _same_shapes(node, before) or (not is_leaf and _same_shapes(node, before.arrays))

    def sync(old: Any, new: Any) -> Any:
        if not is_network(old):
            return new
        copy = jax.tree.unflatten(jax.tree.structure(new), jax.tree.leaves(after))
        return select(_same_values(old, before), copy, new)

    return jax.tree.map(
        sync, fresh, state, is_leaf=lambda node: isinstance(node, Learner) or is_network(node)
    )


def _same_shapes(one: PyTree, other: PyTree) -> bool:
    shapes = [[leaf.shape for leaf in jax.tree.leaves(each)] for each in (one, other)]
    return jax.tree.structure(one) == jax.tree.structure(other) and shapes[0] == shapes[1]


def _same_values(one: PyTree, other: PyTree) -> Bool[Array, ""]:
    pairs = zip(jax.tree.leaves(one), jax.tree.leaves(other), strict=True)
    return jnp.array([jnp.all(x == y) for x, y in pairs]).all()
