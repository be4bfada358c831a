"""A policy as the file shows it: a function from named arrays to named arrays."""

import functools
from typing import Any

import distrax
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from eqxrl.blocks.actions import parts_of, scores_of
from eqxrl.envs.spaces import Space, spaces_by_path, zeros_of
from eqxrl.errors import InputError
from eqxrl.policy import Policy, flat_action, network_output
from eqxrl.trees import is_key, select

_OBS, _ACTION, _MEMORY, _RAW = "obs", "action", "memory", "network_output"


class ExportError(InputError):
    def __init__(self, cause: str, error: Exception | None = None) -> None:
        first_line = f"{error}".strip().partition("\n")[0]
        detail = f" ({type(error).__name__}: {first_line})" if error else ""
        super().__init__(f"The policy was not exported: {cause}{detail}.")


class Interface:
    """The names, shapes and meaning of a file's inputs and outputs.

    The inputs are the observation's leaves and then the memory's, which are zeros at an episode's
    start. The outputs are the action's leaves and then the next memory's.

    Args:
        policy: One policy.
        observation_space: A whole observation's, in the classes that the network is to be given.
        raw: Give the numbers that the action is chosen by, in its place.
    """

    def __init__(self, policy: Policy, observation_space: PyTree[Space], raw: bool = False) -> None:
        self.policy, self._whole_space = policy, observation_space
        self._step = _raw_step if raw else functools.partial(flat_action, key=None)
        self.spaces = spaces_by_path(policy.observation_space)
        first = jax.tree.leaves(policy.initial_memory())
        for leaf in first:
            if is_key(leaf) or jnp.iscomplexobj(leaf):
                raise ExportError(f"its memory holds {leaf.dtype}, which ONNX Runtime cannot take")
        # A flag that is false at first stands in for any other start, so no deployer needs to know.
        self._has_flag = any(np.any(leaf) for leaf in first)
        first += [np.False_] * self._has_flag
        self.first_memory = [np.zeros(leaf.shape, narrow(leaf.dtype)) for leaf in first]

        memories = [_MEMORY] if len(first) == 1 else [f"{_MEMORY}_{i}" for i in range(len(first))]
        action = _RAW if raw else _ACTION
        parts = spaces_by_path(policy.action_space)
        self.action_names = [f"{action}/{path}" if path else action for path in parts]
        self.output_names = [*self.action_names, *(f"next_{name}" for name in memories)]
        names = [path or _OBS for path in self.spaces]
        if set(names) & {*memories, *self.output_names}:
            names = [f"{_OBS}/{name}" for name in names]
        self.input_names = names + memories

    def input_shapes(self, batch: Any) -> list[jax.ShapeDtypeStruct]:
        rows = [*self.spaces.values(), *self.first_memory]
        return [jax.ShapeDtypeStruct((batch, *row.shape), narrow(row.dtype)) for row in rows]

    def act(self, policy: Policy, *inputs: Array) -> list[Array]:
        """A batch's outputs, from this policy or from one with other weights."""
        return jax.vmap(lambda *row: self._act_once(policy, *row))(*inputs)

    def _act_once(self, policy: Policy, *inputs: Array) -> list[Array]:
        given, memory = dict(zip(self.spaces, inputs, strict=False)), inputs[len(self.spaces) :]
        whole = spaces_by_path(self._whole_space)
        leaves = [given[path] if path in given else zeros_of(whole[path]) for path in whole]
        structure = jax.tree.structure(self._whole_space, lambda node: isinstance(node, Space))

        first, memory_structure = jax.tree.flatten(policy.initial_memory())
        if self._has_flag:
            memory = select(memory[-1], list(memory[:-1]), first)
        obs, memory = structure.unflatten(leaves), memory_structure.unflatten(memory)
        action, memory = self._step(policy, obs, memory)
        return [*jax.tree.leaves((action, memory)), *[jnp.bool(True)] * self._has_flag]


@jax.jit
def _raw_step(policy: Policy, obs: PyTree[Array], memory: PyTree) -> tuple[Any, PyTree]:
    output, memory = network_output(policy, obs, memory, None)
    output = output[0] if isinstance(output, tuple) else output
    if isinstance(output, distrax.Distribution):
        output = list(map(_scores_or_mode, parts_of(output)))
    return output, memory


def _scores_or_mode(distribution: Any) -> Array:
    while isinstance(distribution, distrax.Independent):
        distribution = distribution.distribution
    is_categorical = isinstance(distribution, distrax.Categorical)
    return scores_of(distribution) if is_categorical else distribution.mode()


def narrow(dtype: np.dtype) -> np.dtype:
    """The file's dtype for this one. It has at most 32 bits, whatever `jax_enable_x64` is."""
    with jax.enable_x64(False):
        return jax.dtypes.canonicalize_dtype(dtype)


def narrowed(policy: Policy) -> Policy:
    return jax.tree.map(lambda x: x if is_key(x) else np.asarray(x, narrow(x.dtype)), policy)
