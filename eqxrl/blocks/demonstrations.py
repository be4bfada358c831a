"""Recorded transitions to learn from, given as arrays or as a Minari dataset.

They belong to an agent and not to its state, so all seeds share one copy, no checkpoint holds
them, and no new experience overwrites them.
"""

import functools
import re
from collections.abc import Mapping
from typing import Annotated, Any, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, PyTree, Shaped

from eqxrl.blocks.collectives import device_count, own_part
from eqxrl.blocks.frames import pushed, stacked_space
from eqxrl.blocks.replay import ReplayBatch, n_step_batch
from eqxrl.envs.base import AbstractEnv
from eqxrl.envs.spaces import (
    Box,
    Part,
    Space,
    describe_space,
    is_category,
    is_mask,
    map_spaces,
    spaces_by_path,
    start_of,
)
from eqxrl.errors import InputError, import_extra, unknown_name
from eqxrl.settings import Kind, show
from eqxrl.trees import leaves_by_path, shape_mismatch

_NEEDED = ("obs", "action", "reward", "next_obs", "terminated")
_ROUNDING = 1e-5  # of a box's width, by which an action may lie outside it

ByPath = Mapping[str, Shaped[Array | np.ndarray, "step ..."]]


class Demonstrations(eqx.Module):
    """Transitions with the env's own observations, actions and rewards.

    ```python
    demonstrations = blocks.Demonstrations.read("mujoco/hopper/expert-v0")
    batch = demonstrations.sample(env, key, 256, gamma=0.99)
    ```

    Attributes:
        earlier_steps: How many steps of its episode come before each; `later_steps` follow it.
        label: The id that they were read by, or else their number, as in `<500 steps>`.
    """

    obs: ByPath
    action: ByPath
    reward: Float[Array | np.ndarray, " step"]
    next_obs: ByPath
    terminated: Bool[ArrayLike, " step"]
    truncated: Bool[ArrayLike, " step"]
    earlier_steps: Int[ArrayLike, " step"]
    later_steps: Int[ArrayLike, " step"]
    label: str = eqx.field(static=True)

    @staticmethod
    def read(source: Any) -> "Demonstrations":
        """From a Minari dataset or its id, or from a dict of arrays with a row for each step.

        The dict has `obs`, `action`, `reward`, `next_obs`, `terminated` and perhaps `truncated`.
        """
        if isinstance(source, Demonstrations):
            return source
        if isinstance(source, str):
            return _from_minari(source)
        if hasattr(source, "iterate_episodes"):
            return _from_arrays(_arrays_of(source))
        if not isinstance(source, Mapping):
            raise InputError(f"demonstrations={show(source)[:60]}: must be {_ALLOWED}.")
        return _from_arrays(source)

    def as_setting(self) -> str:
        return self.label

    def sample(
        self,
        env: AbstractEnv,
        key: PRNGKeyArray,
        batch_size: int,
        *,
        gamma: Float[ArrayLike, ""] = 1.0,
        n_step: int = 1,
        frame_stack: int = 1,
    ) -> ReplayBatch:
        """A batch at random, as replay gives it: continuous actions span [-1, 1], for example."""
        data = jax.tree.map(jnp.asarray, self)
        first = jax.random.randint(key, (batch_size,), 0, len(data.reward), jnp.int32)

        def step_at(ahead: Int[ArrayLike, "..."]) -> ReplayBatch:
            rows = first + ahead
            obs, next_obs = data._observations(rows, env.observation_space, frame_stack)
            action = _joined({path: leaf[rows] for path, leaf in data.action.items()}, env)
            action = map_spaces(_as_chosen, env.action_space, action)
            flags = data.terminated[rows], data.truncated[rows]
            return ReplayBatch(obs, action, data.reward[rows], next_obs, *flags, discount=gamma)

        return n_step_batch(step_at, data.later_steps[first], n_step, gamma)

    def _observations(
        self, rows: Int[Array, " sample"], space: PyTree[Space], depth: int
    ) -> tuple[PyTree[Array], PyTree[Array]]:
        back = jnp.minimum(jnp.arange(depth)[::-1], jnp.asarray(self.earlier_steps)[rows, None])
        obs, next_obs = [], []
        for path, stacked in spaces_by_path(stacked_space(space, depth)).items():
            seen, reached = (jnp.asarray(each[path]) for each in (self.obs, self.next_obs))
            if depth == 1 or is_mask(path):
                seen, reached = seen[rows], reached[rows]
            else:
                seen = seen[rows[:, None] - back].reshape(len(rows), *stacked.shape)
                reached = jax.vmap(pushed)(seen, reached[rows])
            obs.append(seen.astype(stacked.dtype))
            next_obs.append(reached.astype(stacked.dtype))
        structure = jax.tree.structure(space, lambda node: isinstance(node, Space))
        return structure.unflatten(obs), structure.unflatten(next_obs)

    def check(self, env: AbstractEnv) -> None:
        """Refuse data that does not fit the env's spaces."""
        spaces, action_space = spaces_by_path(env.observation_space), env.action_space
        for name, expected in (("obs", spaces), ("action", _action_parts(self.action, env))):
            if mismatch := shape_mismatch(_one_step(getattr(self, name)), expected):
                raise InputError(f"demonstrations: {name} does not fit {env.name}: {mismatch}.")
        if any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves((self, action_space))):
            return
        data, action_space = jax.tree.map(np.asarray, (self, action_space))
        for path, space in spaces.items():
            _check_in_space(_entry("obs", path), data.obs[path], space)
            # Nothing reads a terminal observation, so its categories may be any.
            _check_in_space(_entry("next_obs", path), data.next_obs[path], space, data.terminated)
        actions = leaves_by_path(_joined(data.action, env))
        for path, space in spaces_by_path(action_space).items():
            name, action = _entry("action", path), actions[path]
            _check_in_space(name, action, space)
            if isinstance(space, Box):
                slack = _ROUNDING * np.nan_to_num(np.subtract(space.high, space.low), posinf=0)
                inside = (space.low - slack <= action) & (action <= space.high + slack)
                _refuse_unless(inside, name, action, f"in {describe_space(space)}")


_ALLOWED = "a Minari dataset's id or, in Python, a dict of arrays"

DemonstrationsLike: TypeAlias = Annotated[Any, Kind(_ALLOWED, Demonstrations.read, traced=True)]
"""The annotation of a setting that takes whatever `Demonstrations.read` does."""


def with_demonstrations(
    batch: ReplayBatch, demonstrated: ReplayBatch, share: Float[ArrayLike, ""]
) -> ReplayBatch:
    """A batch from replay whose last samples, this share of all, are demonstrations instead."""
    size = len(batch.reward)
    is_demonstration = jnp.arange(size) >= size - own_part(
        jnp.round(share * (size * device_count()))
    )
    structure = jax.tree.structure(batch.obs)
    demonstrated = demonstrated._replace(
        obs=structure.unflatten(jax.tree.leaves(demonstrated.obs)),
        next_obs=structure.unflatten(jax.tree.leaves(demonstrated.next_obs)),
        invalid=jnp.zeros(size, bool),
        extras=jax.tree.map(jnp.zeros_like, batch.extras),
        weight=jax.tree.map(jnp.ones_like, batch.weight),
        slots=batch.slots,
    )
    mixed = batch.where(is_demonstration, demonstrated)
    return mixed._replace(is_demonstration=is_demonstration)


# Actions


def _action_parts(action: ByPath, env: AbstractEnv) -> dict[str, Any]:
    """What an action must consist of: the env's own parts, unless it is joined already."""
    layout, whole = env._action_layout, spaces_by_path(env.action_space)
    if layout is None or layout.choices or not shape_mismatch(_one_step(action), whole):
        return whole
    parts = layout.structure.unflatten(layout.parts)
    return leaves_by_path(parts, lambda node: isinstance(node, Part))


def _joined(action: ByPath, env: AbstractEnv) -> Any:
    parts: Any = [action[path] for path in _action_parts(action, env)]
    count, xp = len(parts[0]), parts[0].__array_namespace__()
    if not isinstance(space := env.action_space, Space):  # mixed actions stay apart
        apart = jax.tree.structure(space, lambda node: isinstance(node, Space)).unflatten(parts)
        return map_spaces(lambda own, part: part.reshape(count, *own.shape), space, apart)
    joined = xp.concatenate([part.reshape(count, -1) for part in parts], axis=1)
    return joined.reshape(count, *space.shape)


def _as_chosen(space: Space, action: Shaped[Array, "sample ..."]) -> Shaped[Array, "sample ..."]:
    """The inverse of `to_env_action`, for an agent that squashes wherever there are bounds."""
    if not isinstance(space, Box):
        return action.astype(space.dtype) - start_of(space)
    if not space.is_bounded:
        return (action - space.midpoint).astype(space.dtype)
    half_width = jnp.asarray(space.high / 2 - space.low / 2)
    scaled = (action - space.midpoint) / jnp.where(half_width > 0, half_width, 1)
    return jnp.clip(scaled, -1, 1).astype(space.dtype)


# Reading and checking


def _from_minari(dataset_id: str) -> Demonstrations:
    if dataset_id.startswith("<"):
        raise InputError(
            f"demonstrations={dataset_id}: is the label of an object, which only Python can supply."
        )
    # Minari would follow a path too, and a dataset's files may name code to import.
    if not re.fullmatch(r"([\w-][\w/-]*[\w-]/)?[\w-]+-v\d+", dataset_id):
        raise InputError(
            f"demonstrations={dataset_id}: must be {_ALLOWED}. An id looks like "
            "mujoco/hopper/expert-v0."
        )
    minari = import_extra("minari", "minari", "A Minari dataset")
    try:
        dataset = minari.load_dataset(dataset_id)
    except FileNotFoundError:
        raise InputError(
            f"demonstrations={dataset_id}: Minari has no such dataset on this machine. To fetch a "
            f"public one, run: minari download {dataset_id}"
        ) from None
    folder = dataset.storage.data_path
    written = max(path.stat().st_mtime_ns for path in folder.rglob("*"))
    return _read_dataset(minari, dataset_id, folder, written)


@functools.lru_cache(maxsize=2)
def _read_dataset(minari: Any, dataset_id: str, *_version: Any) -> Demonstrations:
    """Cached until the files change, since each config of a sweep asks for its dataset."""
    return _from_arrays(_arrays_of(minari.load_dataset(dataset_id)), dataset_id)


def _arrays_of(dataset: Any) -> dict[str, Any]:
    episodes = []
    for episode in dataset.iterate_episodes():
        seen = episode.observations  # Minari gives text as lists
        steps = {
            "obs": jax.tree.map(lambda leaf: leaf[:-1], seen, is_leaf=_is_list),
            "action": episode.actions,
            "reward": episode.rewards,
            "next_obs": jax.tree.map(lambda leaf: leaf[1:], seen, is_leaf=_is_list),
            "terminated": episode.terminations,
            "truncated": episode.truncations,
        }
        episodes.append(steps)
    if not episodes:
        raise InputError(f"demonstrations={dataset.id}: the dataset has no episodes.")
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *episodes, is_leaf=_is_list)


def _from_arrays(given: Mapping[str, Any], dataset_id: str | None = None) -> Demonstrations:
    for name in given:
        if name not in (known := (*_NEEDED, "truncated")):
            raise unknown_name("entry of demonstrations", str(name), known)
    if missing := [name for name in _NEEDED if name not in given]:
        raise InputError(f"demonstrations: {missing[0]} is missing. They need {show(_NEEDED)}.")

    data = {name: _numbers(name, given[name]) for name in given}
    for name in data.keys() & {"reward", "terminated", "truncated"}:
        if list(data[name]) != [""] or data[name][""].ndim != 1:
            raise InputError(f"demonstrations: {name} must be an array with one number per step.")
    reward = data["reward"][""].astype(np.float32)
    if not len(reward):
        raise InputError("demonstrations: reward is empty, so there is no step to learn from.")
    for name, leaves in data.items():
        for path, leaf in leaves.items():
            if leaf.shape[:1] != reward.shape:
                raise InputError(
                    f"demonstrations: {_entry(name, path)} has shape {leaf.shape}, but must have a "
                    f"row for each of the {len(reward)} rewards."
                )
    obs, next_obs = data["obs"], data["next_obs"]
    if mismatch := shape_mismatch(next_obs, obs):
        raise InputError(f"demonstrations: next_obs must be like obs, but {mismatch}.")

    terminated = _flags("terminated", data["terminated"][""])
    truncated = _flags("truncated", data.get("truncated", {"": np.zeros_like(reward)})[""])
    earlier, later = _places_in_episodes(obs, next_obs, terminated | truncated)
    label = dataset_id or f"<{len(reward)} steps>"
    return Demonstrations(
        obs, data["action"], reward, next_obs, terminated, truncated, earlier, later, label
    )


def _places_in_episodes(
    obs: ByPath, next_obs: ByPath, ended: Bool[np.ndarray, " step"]
) -> tuple[Int[np.ndarray, " step"], Int[np.ndarray, " step"]]:
    """How many steps of its episode come before each row, and how many after."""
    # An episode goes on only where the next row begins with what this one reached.
    goes_on = ~ended[:-1]
    for path, leaf in obs.items():
        goes_on &= (next_obs[path][:-1] == leaf[1:]).all(axis=tuple(range(1, leaf.ndim)))
    episode, rows = np.cumsum(np.r_[False, ~goes_on]), np.arange(len(ended))
    first, end = (np.searchsorted(episode, episode, side) for side in ("left", "right"))
    return (rows - first).astype(np.int32), (end - 1 - rows).astype(np.int32)


def _is_list(node: Any) -> bool:
    return isinstance(node, list)


def _by_entry(rows: Any) -> Any:
    """A list of dicts as a dict of lists."""
    if not (_is_list(rows) and rows and all(isinstance(row, Mapping) for row in rows)):
        return rows
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: _by_entry([row.get(name) for row in rows]) for name in names}


def _numbers(name: str, tree: Any) -> dict[str, np.ndarray]:
    """The arrays by path, in the dtypes that JAX will hold them in. A list is an array's rows."""
    arrays = {}
    for path, leaf in leaves_by_path(_by_entry(tree), _is_list).items():
        entry = _entry(name, path)
        try:
            given = np.asarray(leaf)
        except jax.errors.TracerArrayConversionError:
            raise InputError(
                f"demonstrations: {entry} is traced, and so cannot be checked. Outside of jit or "
                "vmap, call blocks.Demonstrations.read, and pass in what that gives."
            ) from None
        except (TypeError, ValueError):
            given = np.asarray(None)
        if given.dtype.kind not in "biuf" or not given.ndim:
            raise InputError(
                f"demonstrations: {entry} must be an array of numbers, with a row for each step."
            )
        with np.errstate(over="ignore"):
            array = arrays[path] = given.astype(jax.dtypes.canonicalize_dtype(given.dtype))
        if given.dtype.kind == "f":
            _refuse_unless(np.isfinite(array), entry, given, "finite")
        else:
            _refuse_unless(array == given, entry, given, "within 32 bits")
    return arrays


def _flags(name: str, values: np.ndarray) -> Bool[np.ndarray, " step"]:
    _refuse_unless((values == 0) | (values == 1), name, values, "true or false")
    return values.astype(bool)


def _check_in_space(entry: str, values: np.ndarray, space: Space, unless: Any = False) -> None:
    """The bounds of a box of floats are left unchecked, since many envs overstep their own."""
    if not isinstance(space, Box):
        fits = is_category(space, values.astype(float))
    elif space.dtype.kind != "f" and values.dtype != space.dtype:
        with np.errstate(invalid="ignore"):
            fits = values.astype(space.dtype) == values
    else:
        return
    fits = np.reshape(fits, (len(values), -1)).all(axis=1) | unless
    _refuse_unless(fits, entry, values, f"in {describe_space(space, bounds=False)}")


def _refuse_unless(is_right: Any, entry: str, values: Any, what: str) -> None:
    if not np.all(is_right):
        row = np.argwhere(~is_right)[0, 0]
        raise InputError(
            f"demonstrations: {entry}[{row}] is {show(values[row])[:80]}, which is not {what}."
        )


def _one_step(arrays: ByPath) -> dict[str, jax.ShapeDtypeStruct]:
    return {path: jax.ShapeDtypeStruct(np.shape(x)[1:], float) for path, x in arrays.items()}


def _entry(name: str, path: str) -> str:
    return f"{name}/{path}" if path else name
