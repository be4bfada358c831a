"""Read an env's own observation into the containers, order and dtypes that training had."""

from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, ArrayLike, PyTree, Shaped

from eqxrl.envs.masks import discrete_parts, like_logits, module_for, whole_mask
from eqxrl.envs.spaces import (
    MASK,
    Box,
    Discrete,
    MultiDiscrete,
    Space,
    describe_entry,
    describe_space,
    is_category,
    is_needed,
    logits_shape,
    spaces_by_path,
    start_of,
)
from eqxrl.errors import InputError
from eqxrl.settings import show
from eqxrl.trees import loses_values

_ABSENT: Any = object()


def conformed(
    obs: Any,
    spaces: Space | dict[str, Any],
    action_space: PyTree[Space],
    entries: Sequence[str] | None,
    *,
    hosted: bool,
) -> PyTree[ArrayLike]:
    """An observation as a network was given it. The caller checks for its entries and shapes.

    Args:
        obs: As the env gave it.
        spaces: Those of training, in nested dicts whose keys are text.
        action_space: What a mask is for.
        entries: Those that are read. Any other is zeros, whether or not it is given.
        hosted: Training was on a Python env, so it had the declared entries and dtypes only.
    """

    def read(given: Any, space: Any, *keys: str) -> Any:
        path = "/".join(keys)
        if path == MASK and given is not _ABSENT:
            given = _mask(given, action_space, space, hosted)
        if not isinstance(space, Space):
            return _container(
                given, space, lambda x, name: read(x, space[name], *keys, name), hosted
            )
        if not is_needed(path, entries):
            return np.full(space.shape, start_of(space), space.dtype)
        if given is _ABSENT:
            return None
        return _array(path, given, space, hosted)

    return read(obs, spaces)


def _container(
    given: Any, spaces: dict[str, Any], read: Callable[[Any, str], Any], hosted: bool
) -> Any:
    """It keeps its class if it has the right entries, since a network may rely on that."""
    if given is _ABSENT:
        given = {}
    elif isinstance(given, Mapping) and (hosted or jax.tree_util.all_leaves([given])):
        given = OrderedDict((key, given[key]) for key in given if not hosted or str(key) in spaces)
    elif isinstance(given, Sequence | np.ndarray | jax.Array) and all(map(str.isdigit, spaces)):
        given = tuple(given) if np.iterable(given) else given
    if jax.tree_util.all_leaves([given]):
        return given

    keyed, structure = jax.tree.flatten_with_path(given, lambda node: node is not given)
    children = {jax.tree_util.keystr(key, simple=True): child for key, child in keyed}
    found = {
        name: read(child, name) if name in spaces else child for name, child in children.items()
    }
    is_complete = [name for name in found if name in spaces] == list(spaces)
    if is_complete and not (hosted and isinstance(given, Mapping)):
        return structure.unflatten(found.values())

    keys = {str(key): key for key in given} if isinstance(given, Mapping) else {}
    rebuilt = OrderedDict(
        (keys.get(name, name), found[name] if name in found else read(_ABSENT, name))
        for name in {**spaces, **found}
    )
    # JAX sorts the keys of a plain dict.
    return dict(rebuilt) if list(rebuilt) == sorted(rebuilt, key=str) else rebuilt


def _mask(given: Any, actions: PyTree[Space], space: Any, hosted: bool) -> Any:
    """A mask in the form that training had, if that was not the env's own."""
    shapes = {path: part.shape for path, part in spaces_by_path(space).items()}
    if shapes != {path: logits_shape(part) for path, part in discrete_parts(actions).items()}:
        return given
    if isinstance(actions, Discrete | MultiDiscrete):
        return like_logits(given, actions)
    # A Python env's mask on the side became a dict by path. One in its observation stays as it is.
    is_own = list(space) != list(shapes) or (isinstance(given, tuple) and len(given) == len(space))
    return whole_mask(given, actions) if hosted and not is_own else given


def _array(path: str, given: Any, space: Space, hosted: bool) -> Shaped[ArrayLike, "..."]:
    name = describe_entry(path)
    try:
        array = module_for(given).asarray(given)
    except (TypeError, ValueError):
        array = None
    if array is None or array.dtype.kind in "OSU":
        raise InputError(
            f"{name} does not suit the policy: it must be an array of numbers, not "
            f"{show(given)[:80]}."
        )
    if not isinstance(array, Tracer) and array.shape == space.shape:
        _check_values(name, array, space, hosted)
    return array.astype(jax.dtypes.canonicalize_dtype(space.dtype)) if hosted else array


def _check_values(name: str, array: Array, space: Space, hosted: bool) -> None:
    if not isinstance(space, Box):
        fits = np.all(is_category(space, np.asarray(array)))
    elif hosted and loses_values(array.dtype, space.dtype):
        with np.errstate(invalid="ignore"):
            fits = np.array_equal(np.asarray(array).astype(space.dtype), array)
    else:
        return
    if not fits:
        space_name = describe_space(space, bounds=False)
        raise InputError(f"{name} is {show(array)[:80]}, which is not in {space_name}.")
