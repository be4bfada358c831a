"""Which entries of a dict observation an actor or a critic reads."""

import itertools
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from eqxrl.envs.spaces import Space, spaces_by_path
from eqxrl.errors import InputError, unknown_name
from eqxrl.settings import show
from eqxrl.trees import leaves_by_path

ALL, STATE, PRIVILEGED, MASK = "all", "state", "privileged_state", "action_mask"

Entries = tuple[str, ...] | str | None
"""Names of entries of an observation, one such name, or `all`. A nested one is `outer/inner`."""


def resolve(setting: str, entries: Any, space: PyTree[Space]) -> tuple[str, ...] | None:
    """The entries that `actor_obs` or `critic_obs` comes to, or `None` if that is all of them."""
    paths = list(spaces_by_path(space))
    outermost = list(dict.fromkeys(path.partition("/")[0] for path in paths))
    if entries is None:
        entries = outermost if setting == "critic_obs" else _unprivileged(paths)
    names = (entries,) if isinstance(entries, str) else tuple(entries)
    if names == (ALL,) and ALL not in outermost:
        return None
    if paths and not names:
        raise InputError(f"{setting}: leaves nothing to read. The entries are {show(outermost)}.")
    for name in names:
        if paths == [""] and name:
            raise InputError(
                f"{setting}={show(entries)}: the observation is one array, not a dict."
            )
        if not any(is_among(path, [name]) for path in paths):
            raise unknown_name(f"{setting} entry", name, dict.fromkeys(outermost + paths))
    return None if all(is_among(path, names) for path in paths) else names


def _unprivileged(paths: Sequence[str]) -> list[str]:
    """The fewest entries that hold every leaf but the privileged ones.

    Those are in a `privileged_state` at any depth, or in a `critic` that stands beside an `actor`.
    """
    hidden = [path for path in paths if PRIVILEGED in path.split("/")]
    if any(is_among(path, ["actor"]) for path in paths):
        hidden += [path for path in paths if is_among(path, ["critic"])]
    entries = []
    for path in paths:
        for entry in itertools.accumulate(path.split("/"), "{}/{}".format):
            if not any(is_among(each, [entry]) for each in hidden):
                entries.append(entry)
                break
    return list(dict.fromkeys(entries))


def is_among(path: str, entries: Sequence[str] | None) -> bool:
    """Whether the leaf at `path` belongs to one of these entries. `None` has them all."""
    return entries is None or any(f"{path}/".startswith(f"{name}/") for name in entries)


def is_needed(path: str, entries: Sequence[str] | None) -> bool:
    """Whether acting on these entries needs the leaf at `path`. A mask always binds."""
    return path == MASK or is_among(path, entries)


def needed_spaces(space: PyTree[Space], entries: Sequence[str] | None) -> dict[str, Space]:
    return OrderedDict(x for x in spaces_by_path(space).items() if is_needed(x[0], entries))


def blanked(obs: PyTree[Array], entries: Sequence[str] | None) -> PyTree[Array]:
    """An observation with zeros in place of all but these entries."""
    leaves = [
        leaf if is_needed(path, entries) else jnp.zeros_like(leaf)
        for path, leaf in leaves_by_path(obs).items()
    ]
    return jax.tree.unflatten(jax.tree.structure(obs), leaves)
